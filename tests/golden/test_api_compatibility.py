"""A client written against the OpenAPI document of commit e42b367 still works."""

import json
from copy import deepcopy
from pathlib import Path

import pytest

from coteach3d.api.app import create_app
from coteach3d.core.settings import Settings

RELEASED_DOCUMENT = json.loads((Path(__file__).parent / "e42b367/openapi.json").read_text())
LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems")
UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems")


def inline_references(node, document):
    """Return `node` with each $ref replaced by its target, so that schema names do not matter."""
    if isinstance(node, list):
        return [inline_references(item, document) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        target = document["components"]["schemas"][node["$ref"].rpartition("/")[2]]
        node = target | {key: value for key, value in node.items() if key != "$ref"}
    return {key: inline_references(value, document) for key, value in node.items()}


def get_allowed_values(schema):
    return [schema["const"]] if "const" in schema else schema.get("enum")


def compare_variants(old_schema, new_schema, is_request, path):
    """Yield the breaking changes between two schemas that are not unions."""
    sender, receiver = (old_schema, new_schema) if is_request else (new_schema, old_schema)
    if receiver.get("type") not in (None, sender.get("type")):
        yield f"{path}: type {old_schema.get('type')} became {new_schema.get('type')}"
        return
    sent_values = get_allowed_values(sender)
    accepted_values = get_allowed_values(receiver)
    if accepted_values and not (sent_values and set(sent_values) <= set(accepted_values)):
        yield (
            f"{path}: values {get_allowed_values(old_schema)} "
            f"became {get_allowed_values(new_schema)}"
        )
    for property_name in set(receiver.get("required", ())) - set(sender.get("required", ())):
        yield f"{path}.{property_name}: {'newly' if is_request else 'no longer'} required"
    if is_request:
        for keywords, is_stricter in ((LOWER_BOUNDS, float.__gt__), (UPPER_BOUNDS, float.__lt__)):
            for keyword in set(keywords) & new_schema.keys():
                if keyword not in old_schema or is_stricter(
                    float(new_schema[keyword]), float(old_schema[keyword])
                ):
                    yield f"{path}: {keyword} is tighter"
        if new_schema.get("pattern") not in (None, old_schema.get("pattern")):
            yield f"{path}: pattern changed"
    for property_name, old_property in old_schema.get("properties", {}).items():
        if (new_property := new_schema.get("properties", {}).get(property_name)) is None:
            yield f"{path}.{property_name}: removed"
        else:
            yield from compare_schemas(
                old_property, new_property, is_request, f"{path}.{property_name}"
            )
    for keyword in ("items", "additionalProperties"):
        if isinstance(old_schema.get(keyword), dict) and isinstance(
            new_schema.get(keyword, {}), dict
        ):
            yield from compare_schemas(
                old_schema[keyword], new_schema.get(keyword, {}), is_request, f"{path}[]"
            )


def compare_schemas(old_schema, new_schema, is_request, path):
    """Each old variant of a request, and each new variant of a response, needs a counterpart."""
    default = old_schema.get("default")
    if is_request and not isinstance(default, dict | None) and new_schema.get("default") != default:
        yield f"{path}: default {default} became {new_schema.get('default')}"
    old_variants = old_schema.get("anyOf", [old_schema])
    new_variants = new_schema.get("anyOf", [new_schema])
    for variant in old_variants if is_request else new_variants:
        pairs = (
            [(variant, counterpart) for counterpart in new_variants]
            if is_request
            else [(counterpart, variant) for counterpart in old_variants]
        )
        yield from min((list(compare_variants(*pair, is_request, path)) for pair in pairs), key=len)


def compare_content(old_body, new_body, is_request, path):
    for media_type, old_content in old_body.get("content", {}).items():
        if (new_content := new_body.get("content", {}).get(media_type)) is None:
            yield f"{path}: {media_type} removed"
        else:
            schemas = old_content.get("schema", {}), new_content.get("schema", {})
            yield from compare_schemas(*schemas, is_request, path)


def describe_parameters(operation):
    """Return the parameters as one object schema."""
    parameters = {
        f"{parameter['in']} {parameter['name']}": parameter
        for parameter in operation.get("parameters", ())
    }
    return {
        "properties": {
            parameter_name: parameter["schema"] for parameter_name, parameter in parameters.items()
        },
        "required": [
            parameter_name
            for parameter_name, parameter in parameters.items()
            if parameter.get("required")
        ],
    }


def find_breaking_changes(old_document, new_document):
    new_paths = inline_references(new_document["paths"], new_document)
    for route, operations in inline_references(old_document["paths"], old_document).items():
        for method, old_operation in operations.items():
            path = f"{method.upper()} {route}"
            if (new_operation := new_paths.get(route, {}).get(method)) is None:
                yield f"{path}: removed"
                continue
            if new_operation["security"] and not old_operation["security"]:
                yield f"{path}: newly needs a key"
            yield from compare_schemas(
                describe_parameters(old_operation), describe_parameters(new_operation), True, path
            )
            yield from compare_content(
                old_operation.get("requestBody", {}),
                new_operation.get("requestBody", {}),
                True,
                path,
            )
            for status_code, response in old_operation["responses"].items():
                if status_code not in new_operation["responses"]:
                    yield f"{path}: status {status_code} removed"
                else:
                    yield from compare_content(
                        response, new_operation["responses"][status_code], False, path
                    )


def list_operation_ids(document):
    return {
        (method, route, operation["operationId"])
        for route, operations in document["paths"].items()
        for method, operation in operations.items()
    }


def list_object_titles(node):
    """Yield the title of each object schema under `node`, including the inlined ones."""
    if isinstance(node, dict):
        if "properties" in node and "title" in node:
            yield node["title"]
        node = list(node.values())
    if isinstance(node, list):
        for item in node:
            yield from list_object_titles(item)


@pytest.fixture(scope="module")
def document(tmp_path_factory):
    return create_app(Settings(data_dir=tmp_path_factory.mktemp("data"))).openapi()


def test_api_is_compatible_with_the_released_document(document):
    assert list(find_breaking_changes(RELEASED_DOCUMENT, document)) == []


def test_api_keeps_the_released_operation_ids(document):
    assert list_operation_ids(RELEASED_DOCUMENT) - list_operation_ids(document) == set()


def test_api_keeps_the_released_schema_names(document):
    assert set(list_object_titles(RELEASED_DOCUMENT)) - set(list_object_titles(document)) == set()
    schemas = document["components"]["schemas"]
    for schema_name, released_schema in RELEASED_DOCUMENT["components"]["schemas"].items():
        assert schema_name in schemas, (
            f"map a class to {schema_name} in api/openapi/schema_names.py"
        )
        # Each name must still denote the same schema.
        released_schema = inline_references(released_schema, RELEASED_DOCUMENT)
        schema = inline_references(schemas[schema_name], document)
        assert list(compare_schemas(released_schema, schema, False, schema_name)) == []


def get_detect_form(document):
    content = document["paths"]["/detect"]["post"]["requestBody"]["content"]
    return content["multipart/form-data"]["schema"]


def get_schema(document, schema_name):
    return document["components"]["schemas"][schema_name]


@pytest.mark.parametrize(
    ("mutate_document", "expected_change"),
    [
        (lambda api: api["paths"].pop("/rollback"), "POST /rollback: removed"),
        (lambda api: get_detect_form(api)["properties"].pop("up"), "POST /detect.up: removed"),
        (lambda api: get_detect_form(api)["required"].append("up"), ".up: newly required"),
        (lambda api: get_detect_form(api)["properties"]["up"]["anyOf"][0]["enum"].pop(), ".up: "),
        (
            lambda api: get_detect_form(api)["properties"]["min_score"].update(maximum=0.9),
            "tighter",
        ),
        (lambda api: get_detect_form(api)["properties"]["min_score"].update(default=0), "default"),
        (lambda api: get_schema(api, "ScoredBox")["properties"].pop("yaw"), ".yaw: removed"),
        (lambda api: get_schema(api, "Active")["required"].clear(), "no longer required"),
        (lambda api: get_schema(api, "Status")["enum"].append("paused"), ".status: values"),
        (
            lambda api: get_schema(api, "Active")["properties"]["active"].update(type="string"),
            "type integer became string",
        ),
    ],
)
def test_comparison_finds_a_breaking_change(mutate_document, expected_change):
    mutate_document(document := deepcopy(RELEASED_DOCUMENT))
    assert any(
        expected_change in change for change in find_breaking_changes(RELEASED_DOCUMENT, document)
    )
