"""Request body schemas and security requirements for the OpenAPI document.

FastAPI cannot infer them, because routes parse their bodies and middleware checks the keys.
"""

from typing import Any

from pydantic import BaseModel

from coteach3d.api.middleware.auth import get_required_role
from coteach3d.api.request_body import MULTIPART_MEDIA_TYPE
from coteach3d.core.schemas.media_types import JSON_MEDIA_TYPE

# The forms of `pose` that its validator converts to the matrix of its type annotation.
POSE_INPUT_SCHEMAS = [
    {
        "type": "array",
        "items": {"type": "number"},
        "description": "A quaternion x,y,z,w; a translation and a quaternion (7 numbers); "
        "or a matrix row by row (9, 12 or 16)",
    },
    {
        "type": "object",
        "properties": {component: {"type": "number"} for component in "xyzw"},
        "required": [*"xyzw"],
        "description": "A unit quaternion",
    },
    {"type": "string", "description": "Any other form as JSON, or comma-separated numbers"},
]


def _build_inline_schema(model_type: type[BaseModel]) -> dict[str, Any]:
    """Return the JSON schema of `model_type`, with each $ref replaced by its definition."""
    schema = model_type.model_json_schema()
    definitions = schema.pop("$defs", {})
    if pose_schema := schema["properties"].get("pose"):
        pose_schema["anyOf"] += POSE_INPUT_SCHEMAS

    def inline_references(node: Any) -> Any:
        if isinstance(node, dict):
            target = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else node
            return {key: inline_references(value) for key, value in target.items()}
        return [inline_references(item) for item in node] if isinstance(node, list) else node

    return inline_references(schema)


def _build_schema_with_strings(
    model_type: type[BaseModel], descriptions: dict[str, str | None], **schema_keywords: str
) -> dict[str, Any]:
    """Extend the schema with a string property for each description. The first is required."""
    schema = _build_inline_schema(model_type)
    for property_name, description in descriptions.items():
        if description:
            schema["properties"][property_name] = {
                "type": "string",
                "description": description,
                **schema_keywords,
            }
    return schema | {"required": [next(iter(descriptions)), *schema.get("required", [])]}


def build_request_body_schema(
    model_type: type[BaseModel],
    file_description: str | None = None,
    validation_description: str | None = None,
    allow_source: bool = False,
) -> dict[str, Any]:
    """Return the `openapi_extra` of a route that reads `model_type` through `request_body`.

    Each description adds a file part. `allow_source` adds a JSON body that has s3:// URLs.
    """
    if not file_description:
        content = {JSON_MEDIA_TYPE: {"schema": _build_inline_schema(model_type)}}
        return {"requestBody": {"required": False, "content": content}}
    file_fields = {"file": file_description, "validation": validation_description}
    form_schema = _build_schema_with_strings(model_type, file_fields, format="binary")
    content = {MULTIPART_MEDIA_TYPE: {"schema": form_schema}}
    if allow_source:
        url_fields = {
            "source": "s3://BUCKET/PATH of a zip or a directory",
            "validation": validation_description,
        }
        content[JSON_MEDIA_TYPE] = {"schema": _build_schema_with_strings(model_type, url_fields)}
    return {"requestBody": {"required": True, "content": content}}


def add_security_requirements(document: dict[str, Any]) -> None:
    """Add the bearer scheme, and each operation's required role, to `document` in place."""
    scheme = {"type": "http", "scheme": "bearer", "description": "If the service has keys"}
    document["components"]["securitySchemes"] = {"key": scheme}
    for path, operations in document["paths"].items():
        role = get_required_role(path)
        for operation in operations.values():
            operation["security"] = [{"key": [role.name.lower()]}] if role else []
