"""The base class of the shared response schemas.

A shared schema accepts what a later server may send: it keeps unknown fields, and types an enum as
`str`. A server subclass sets SERVER_CONFIG, and narrows such fields to the values that it sends.
"""

from typing import Any

from pydantic import BaseModel, ConfigDict

# A nested object that the client exposes as a dict, and that a server subclass narrows to a model.
JsonObject = Any

# Drops undeclared input, and builds the validators at import instead of in the first request.
SERVER_CONFIG = ConfigDict(extra="ignore", from_attributes=True, defer_build=False)


def _remove_additional_properties(json_schema: dict[str, Any]) -> None:
    """Keep `extra="allow"` out of the OpenAPI document: the server sends only declared fields."""
    json_schema.pop("additionalProperties", None)


class ResponseModel(BaseModel):
    model_config = ConfigDict(
        extra="allow", defer_build=True, json_schema_extra=_remove_additional_properties
    )

    def as_json(self) -> dict[str, Any]:
        """Return the JSON document that the service sent."""
        return self.model_dump(mode="json", exclude_unset=True)
