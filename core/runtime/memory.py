"""Declarations of peak memory, which code makes before it expands a user's input.

A server installs a handler that admits or aborts the work. Elsewhere they have no effect.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# A server runs work that needs more than this outside its serving process.
MAX_IN_PROCESS_BYTES = 64 << 20
MIN_TEXT_EXPANSION = 32

_handler: ContextVar[Callable[[int], None] | None] = ContextVar("memory_handler", default=None)


class MemoryNotReserved(BaseException):
    """Aborts work that needs `byte_count` bytes. No reader's `except Exception` catches it."""

    def __init__(self, byte_count: int) -> None:
        super().__init__(byte_count)
        self.byte_count = byte_count


@contextmanager
def handle_memory_requests(handler: Callable[[int], None]) -> Iterator[None]:
    """Pass each declared byte count to `handler`, which may raise MemoryNotReserved."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def require_memory(byte_count: int) -> None:
    """Declare a peak of `byte_count` bytes, beyond those of the enclosing `hold_memory` blocks."""
    if handler := _handler.get():
        handler(byte_count)


def require_text_memory(text_bytes: int, expansion: int) -> None:
    """Declare the parsing of `text_bytes` bytes of text, each of which takes `expansion` bytes.

    Parsers hold the GIL, so a few megabytes exceed MAX_IN_PROCESS_BYTES whatever `expansion` is.
    """
    min_bytes = min(MIN_TEXT_EXPANSION * text_bytes, MAX_IN_PROCESS_BYTES + 1)
    require_memory(max(expansion * text_bytes, min_bytes))


@contextmanager
def hold_memory(held_bytes: int) -> Iterator[None]:
    """Declare `held_bytes` bytes, and add them to each declaration in the block."""
    handler = _handler.get() or (lambda _: None)
    handler(held_bytes)
    with handle_memory_requests(lambda byte_count: handler(held_bytes + byte_count)):
        yield
