"""The Python client of the HTTP API. It imports neither torch nor NumPy."""

from coteach3d.client.client import Client
from coteach3d.client.errors import AccessError, UnreachableError
from coteach3d.client.jobs import Job, JobError
from coteach3d.client.responses import Detection, Version
from coteach3d.core.errors import (
    BadInputError,
    ConflictError,
    NotFoundError,
    ProblemError,
    TooLargeError,
    UnavailableError,
)
from coteach3d.core.schemas.detection import Box

__all__ = [
    "AccessError",
    "BadInputError",
    "Box",
    "Client",
    "ConflictError",
    "Detection",
    "Job",
    "JobError",
    "NotFoundError",
    "ProblemError",
    "TooLargeError",
    "UnavailableError",
    "UnreachableError",
    "Version",
]
