"""The response schema of the readiness probe."""

from pydantic import Field

from coteach3d.core.schemas.base import ResponseModel


class Readiness(ResponseModel):
    active: int
    device: str
    kernels: str
    fallback: str | None = Field(
        None, description="Why a GPU that is present is not used, or runs the plain path"
    )
    following: bool = Field(
        description="False while the replica cannot read or load the active version"
    )
