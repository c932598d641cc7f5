"""Merging of a request's named values, with checks for unknown and conflicting names."""

from collections.abc import Collection, Iterable
from typing import Any

from fastapi import Request
from fastapi.routing import APIRoute

from coteach3d.core.errors import BadInputError
from coteach3d.core.schemas.option_names import check_option_names, describe_valid_names


class RepeatedValues(list[Any]):
    """The values of a list option that a request sets several times."""


def merge_fields(
    items: Iterable[tuple[str, Any]], valid_names: Collection[str], list_names: Collection[str] = ()
) -> dict[str, Any]:
    """Return `items` as a dict. Only the options in `list_names` may have different values."""
    fields: dict[str, Any] = {}
    for name, value in items:
        check_option_names([name], valid_names)
        if name not in fields or fields[name] == value:
            fields[name] = value
        elif name in list_names:
            if not isinstance(fields[name], RepeatedValues):
                fields[name] = RepeatedValues([fields[name]])
            fields[name].append(value)
        else:
            raise BadInputError(
                f"the option `{name}` is set twice, to {fields[name]!r:.100} and to {value!r:.100}",
                remedy=f"Set `{name}` once. {describe_valid_names(valid_names)}.",
            )
    return fields


async def check_query_parameters(request: Request) -> None:
    """Reject query parameters that the route does not declare, or that have several values.

    FastAPI ignores the former, and takes the last value of the latter. A route with
    `openapi_extra` parses its own options, and the console's static files take any query.
    """
    route: APIRoute = request.scope["route"]
    if route.include_in_schema and not route.openapi_extra:
        valid_names = [parameter.alias for parameter in route.dependant.query_params]
        merge_fields(request.query_params.multi_items(), valid_names)
