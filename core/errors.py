"""Errors that a user can act on, and their stable codes."""

from enum import StrEnum

PROBLEM_TYPE_PREFIX = "urn:coteach3d:error:"  # followed by the code, in a problem document's `type`


class ErrorCode(StrEnum):
    """Programs depend on these values: new codes may be added, but none may change."""

    # One code for each error class.
    ERROR = "error"
    BAD_INPUT = "bad-input"
    TOO_LARGE = "too-large"
    NOT_FOUND = "not-found"
    CONFLICT = "conflict"
    UNAVAILABLE = "unavailable"
    STORAGE_FAILURE = "storage-failure"
    OUTAGE = "outage"
    OVERLOADED = "overloaded"
    # Specific causes.
    INVALID_REQUEST = "invalid-request"
    INVALID_OPTION = "invalid-option"
    AMBIGUOUS_FRAME = "ambiguous-frame"
    INVALID_MODEL_FILE = "invalid-model-file"
    INCOMPATIBLE_INIT = "incompatible-init"
    KEY_REQUIRED = "key-required"
    ADMIN_KEY_REQUIRED = "admin-key-required"
    FOREIGN_ORIGIN = "foreign-origin"
    VERSION_NOT_FOUND = "version-not-found"
    VERSION_DELETED = "version-deleted"
    CHECK_SET_NOT_FOUND = "check-set-not-found"
    JOB_NOT_FOUND = "job-not-found"
    DATASET_NOT_FOUND = "dataset-not-found"
    CLASS_EXISTS = "class-exists"
    NO_CLASS_LEFT = "no-class-left"
    ACTIVE_VERSION_CHANGED = "active-version-changed"
    NO_ROLLBACK_TARGET = "no-rollback-target"
    JOB_FINISHED = "job-finished"
    DISK_FULL = "disk-full"
    INSUFFICIENT_MEMORY = "insufficient-memory"
    REQUEST_TIMEOUT = "request-timeout"
    CORRUPT_DATA = "corrupt-data"


class ProblemError(Exception):
    """An error with a `cause` and, optionally, the `file` concerned and a `remedy`.

    `code` is an ErrorCode value, by default that of the class, or a newer server's code.
    """

    code: str = ErrorCode.ERROR

    def __init__(
        self,
        cause: str,
        *,
        file: str | None = None,
        remedy: str | None = None,
        code: str | None = None,
    ) -> None:
        super().__init__(cause)
        self.code = code or self.code
        self.cause = cause
        self.file = file
        self.remedy = remedy

    def __str__(self) -> str:
        prefix = f"{self.file}: " if self.file else ""
        return f"{prefix}{self.cause}. {self.remedy or ''}".strip()


class BadInputError(ProblemError):
    """A scan, label, dataset or option cannot be used."""

    code: str = ErrorCode.BAD_INPUT


class TooLargeError(ProblemError):
    """Input exceeds a documented limit."""

    code: str = ErrorCode.TOO_LARGE


class NotFoundError(ProblemError):
    """The requested version, job or dataset does not exist."""

    code: str = ErrorCode.NOT_FOUND


class ConflictError(ProblemError):
    """The request conflicts with the registry's current state."""

    code: str = ErrorCode.CONFLICT


class UnavailableError(ProblemError):
    """A resource that the service needs is missing or corrupt."""

    code: str = ErrorCode.UNAVAILABLE


class StorageError(UnavailableError):
    """The database or the store failed; a retry may succeed."""

    code: str = ErrorCode.STORAGE_FAILURE


class OutageError(StorageError):
    """The database or the store is unreachable."""

    code: str = ErrorCode.OUTAGE

    def __init__(self, cause: str) -> None:
        super().__init__(cause, remedy="Retry the request after a short delay.")


class OverloadedError(ProblemError):
    """The number of requests in flight has reached its limit."""

    code: str = ErrorCode.OVERLOADED


class DivergedError(ProblemError):
    """Training reached a non-finite loss."""


def describe_exception(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}".rstrip(":. ")
