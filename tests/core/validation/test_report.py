"""Inspection reports."""

import subprocess
import sys

from coteach3d.core.errors import BadInputError
from coteach3d.core.validation.report import MAX_LISTED_PROBLEMS, InspectionReport


def test_report_module_imports_no_torch():
    script = "import sys, coteach3d.core.validation.report; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_add_problems_does_not_count_listed_problem_as_unlisted():
    errors = [BadInputError(f"cause {index}") for index in range(MAX_LISTED_PROBLEMS + 1)]
    report = InspectionReport()
    report.add_problems([*errors, errors[0]])
    assert len(report.problems) == MAX_LISTED_PROBLEMS
    assert report.warnings == ["1 more problems are not listed"]
