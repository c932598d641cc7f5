"""Cancellation of a request's work when its client disconnects. The ASGI server does not do it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import Request
from starlette.requests import ClientDisconnect


@contextmanager
def cancel_on_disconnect(request: Request) -> Iterator[None]:
    """Raise ClientDisconnect at the block's current `await`. The body must have been read."""
    request_task = asyncio.current_task()
    assert request_task

    async def wait_for_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        request_task.cancel()

    watcher_task = asyncio.create_task(wait_for_disconnect())
    try:
        yield
    except asyncio.CancelledError:
        if watcher_task.done() and not request_task.uncancel():
            raise ClientDisconnect from None
        raise
    finally:
        watcher_task.cancel()
