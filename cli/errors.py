"""Exit codes, and the mapping of client errors to them and to messages on standard error."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import TYPE_CHECKING

import typer

from coteach3d.core.errors import BadInputError, ErrorCode, ProblemError, UnavailableError

if TYPE_CHECKING:
    from coteach3d.client import Client


# By error code, for the errors whose remedy names an HTTP endpoint or option.
CLI_REMEDIES: dict[str, str] = {
    ErrorCode.INVALID_OPTION: "--help describes each flag.",
    ErrorCode.INVALID_MODEL_FILE: "Use a file from `coteach3d export`, unchanged.",
    ErrorCode.INCOMPATIBLE_INIT: "Omit --detector and --preset, or use --init scratch.",
    ErrorCode.KEY_REQUIRED: "Set COTEACH3D_KEY to an API key.",
    ErrorCode.VERSION_NOT_FOUND: "`coteach3d models` lists the versions.",
    ErrorCode.VERSION_DELETED: "`coteach3d models` lists the other versions.",
    ErrorCode.CHECK_SET_NOT_FOUND: "`coteach3d models` lists the versions.",
    ErrorCode.JOB_NOT_FOUND: "`coteach3d jobs` lists the jobs.",
    ErrorCode.DATASET_NOT_FOUND: "`coteach3d datasets` lists the datasets.",
    ErrorCode.CLASS_EXISTS: "Pass only new classes in --classes, or set --existing extend.",
    ErrorCode.NO_CLASS_LEFT: "Train a new base with `coteach3d train`.",
    ErrorCode.ACTIVE_VERSION_CHANGED: "Check the active version with `coteach3d models`.",
    ErrorCode.NO_ROLLBACK_TARGET: "Select a version with `coteach3d activate`.",
    ErrorCode.JOB_FINISHED: "`coteach3d rollback` undoes a version that was activated.",
}


class ExitCode(IntEnum):
    REJECTED = 1
    USAGE = 2
    NOT_PROMOTED = 3
    JOB_FAILED = 4
    ACCESS_DENIED = 5
    UNAVAILABLE = 6
    INTERRUPTED = 130


def escape_nonprintable(text: object) -> str:
    """Return `text` with control characters as escapes, which a terminal does not interpret."""
    return "".join(
        character if character.isprintable() or character == "\xa0" else ascii(character)[1:-1]
        for character in str(text)
    )


def print_stderr(text: object) -> None:
    """Print `text`, escaped, to standard error. Standard output is only for the result."""
    print(escape_nonprintable(text), file=sys.stderr)


def format_error(error: Exception) -> str:
    """Return the message for `error`, with the command line's remedy if its code has one."""
    if isinstance(error, ProblemError) and error.code in CLI_REMEDIES:
        error = ProblemError(error.cause, file=error.file, remedy=CLI_REMEDIES[error.code])
    elif isinstance(error, ProblemError) and error.code == ErrorCode.AMBIGUOUS_FRAME:
        remedy = re.sub(
            r"`(\w+)`", lambda name: f"--{name[1].replace('_', '-')}", error.remedy or ""
        )
        error = ProblemError(error.cause, file=error.file, remedy=remedy)
    return f"error: {error}"


@contextmanager
def open_client(url: str | None, api_key: str | None) -> Iterator["Client"]:
    """Yield a client, and exit with the matching code on a job, access or availability error."""
    from coteach3d.client import AccessError, Client, JobError
    from coteach3d.core.settings import describe_unknown_variables

    # With a misspelt COTEACH3D_URL, the command would run against the default service.
    if cause := describe_unknown_variables():
        raise BadInputError(cause, remedy="Correct or unset that variable.")
    try:
        with Client(url, api_key) as client:
            yield client
    except JobError as error:
        print_stderr(format_error(error))
        raise typer.Exit(ExitCode.JOB_FAILED) from error
    except AccessError as error:
        print_stderr(format_error(error))
        raise typer.Exit(ExitCode.ACCESS_DENIED) from error
    except UnavailableError as error:
        print_stderr(format_error(error))
        raise typer.Exit(ExitCode.UNAVAILABLE) from error
