"""The result of a verification, and its simulated input scan."""

from dataclasses import dataclass
from functools import cache

import torch

from coteach3d.core.io.types import LabelledScan
from coteach3d.core.ops.backends import is_reference_backend
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.verification.operators import Comparison

SAMPLE_CLASS = "bed"


@dataclass(frozen=True, slots=True)
class VerificationReport:
    operators: dict[str, Comparison]  # by operator name
    replay: Comparison | None  # None if an operator failed or the detector has dynamic shapes

    def describe_failures(self) -> str | None:
        """Return one sentence that names each failed check, or None if all passed."""
        comparisons = {
            f"operator {operator_name}": comparison
            for operator_name, comparison in self.operators.items()
        }
        if self.replay:
            comparisons["graph replay"] = self.replay
        failures = [
            f"{check_name}: {comparison.format_result()}"
            for check_name, comparison in comparisons.items()
            if not comparison.passed
        ]
        return f"the fast path failed verification ({'; '.join(failures)})" if failures else None


def requires_verification(device: torch.device) -> bool:
    """Return whether `device` is a GPU whose current backend is not the reference backend."""
    return device.type == "cuda" and not is_reference_backend(device.type)


@cache
def simulate_sample() -> LabelledScan:
    """Return a simulated room that contains an object of SAMPLE_CLASS."""
    return next(simulate_scans(1, 0, target_classes=[SAMPLE_CLASS]))
