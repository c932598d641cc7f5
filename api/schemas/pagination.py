"""Query parameters for cursor pagination."""

from typing import Annotated

from fastapi import Query

from coteach3d.core.registry.db.pagination import MAX_PAGE_LIMIT
from coteach3d.core.registry.db.schema import MAX_INTEGER_ID

CURSOR_DESCRIPTION = "The `next` of the previous page"

PageLimit = Annotated[int, Query(ge=1, le=MAX_PAGE_LIMIT)]
IntegerCursor = Annotated[
    int | None, Query(ge=0, le=MAX_INTEGER_ID, description=CURSOR_DESCRIPTION)
]
HashCursor = Annotated[str | None, Query(pattern="^[0-9a-f]{64}$", description=CURSOR_DESCRIPTION)]
