"""Keyset pagination, which neither skips nor repeats rows under concurrent inserts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Select
from sqlalchemy.orm import InstrumentedAttribute, Session

DEFAULT_PAGE_LIMIT = 100
MAX_PAGE_LIMIT = 1000


@dataclass(frozen=True, slots=True)
class Page[Row]:
    rows: Sequence[Row]
    next_cursor: Any  # None on the last page


def fetch_page[Row](
    db: Session,
    query: Select[Row],
    sort_column: InstrumentedAttribute[Any],
    limit: int = DEFAULT_PAGE_LIMIT,
    cursor: Any = None,
    descending: bool = False,
) -> Page[Row]:
    """Return up to `limit` rows of `query` past `cursor`, ordered by the unique `sort_column`."""
    if cursor is not None:
        query = query.where(sort_column < cursor if descending else sort_column > cursor)
    query = query.order_by(sort_column.desc() if descending else sort_column)
    rows = db.scalars(query.limit(limit + 1)).all()
    next_cursor = getattr(rows[limit - 1], sort_column.key) if len(rows) > limit else None
    return Page(rows[:limit], next_cursor)
