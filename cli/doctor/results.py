"""The result of one check."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from coteach3d.core.errors import OutageError, ProblemError, describe_exception

Status = Literal["ok", "skipped", "warning", "failed"]


@dataclass(frozen=True, slots=True)
class CheckResult:
    name: str
    status: Status
    detail: str
    remedy: str | None = None


def make_failure(check_name: str, error: Exception, remedy: str) -> CheckResult:
    """Describe `error`. A ProblemError's own remedy, if it has one, replaces `remedy`."""
    if not isinstance(error, ProblemError):
        return CheckResult(check_name, "failed", describe_exception(error), remedy)
    detail = f"{error.file}: {error.cause}" if error.file else error.cause
    has_specific_remedy = error.remedy and not isinstance(error, OutageError)
    return CheckResult(
        check_name, "failed", detail, error.remedy if has_specific_remedy else remedy
    )


def run_check(check_name: str, check: Callable[[], str], remedy: str) -> CheckResult:
    """Call `check`, which returns its detail or raises. `remedy` is the default for a failure."""
    try:
        return CheckResult(check_name, "ok", check())
    except Exception as error:
        return make_failure(check_name, error, remedy)
