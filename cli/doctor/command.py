"""Running every check, and printing the results."""

import json
import platform
from collections.abc import Iterator
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

import torch

from coteach3d.cli.doctor.compute import check_compute
from coteach3d.cli.doctor.results import CheckResult, make_failure
from coteach3d.cli.doctor.storage import check_broker, check_registry
from coteach3d.cli.errors import escape_nonprintable
from coteach3d.cli.processes import load_settings, require_keys_unless_loopback
from coteach3d.core.errors import ProblemError
from coteach3d.core.io.scans.decoders import DECODERS_BY_MODULE
from coteach3d.core.runtime.logs import configure_logging, redact_secrets

NAME_WIDTH, STATUS_WIDTH = 24, 8


def _check_packages() -> CheckResult:
    version_text = f"Python {platform.python_version()}, torch {torch.__version__}"
    missing_decoders = [
        decoder
        for module_name, decoder in DECODERS_BY_MODULE.items()
        if find_spec(module_name) is None
    ]
    if not missing_decoders:
        return CheckResult("packages", "ok", version_text)
    format_names = " or ".join(decoder.format_name for decoder in missing_decoders)
    package_names = " and ".join(
        f"{decoder.package} ({decoder.supported_platforms})" for decoder in missing_decoders
    )
    return CheckResult(
        "packages",
        "warning",
        f"{version_text}; cannot read {format_names}",
        f"Install {package_names}.",
    )


def run_checks(data_dir: Path | None) -> Iterator[CheckResult]:
    """Yield each result as its check completes. `data_dir` overrides the setting of that name."""
    yield _check_packages()
    try:
        settings = load_settings(data_dir=data_dir)
        require_keys_unless_loopback(settings)
    except ProblemError as error:
        yield make_failure("settings", error, "Check the COTEACH3D_* variables.")
        return
    configure_logging(settings)
    yield CheckResult("settings", "ok", "valid")
    for result in (*check_registry(settings), check_broker(settings)):
        yield replace(result, detail=redact_secrets(result.detail, settings.get_secrets()))
    yield from check_compute(settings)


def _print_row(result: CheckResult) -> None:
    row = f"{result.name:{NAME_WIDTH}} {result.status:{STATUS_WIDTH}} {result.detail}"
    print(escape_nonprintable(f"{row}. {result.remedy}" if result.remedy else row), flush=True)


def run_doctor(data_dir: Path | None, as_json: bool) -> bool:
    """Print one row per check, or one JSON document. Return whether no check failed."""
    results = []
    for result in run_checks(data_dir):
        results.append(result)
        if not as_json:
            _print_row(result)
    all_passed = all(result.status != "failed" for result in results)
    if as_json:
        print(json.dumps({"ok": all_passed, "checks": [asdict(result) for result in results]}))
    return all_passed
