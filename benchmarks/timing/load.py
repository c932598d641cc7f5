"""A minimal loopback-only HTTP client, so that the server dominates the measured time."""

import asyncio
import re
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle

MULTIPART_BOUNDARY = "scan-boundary-7f3a"
CONTENT_LENGTH_PATTERN = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


def build_detect_request(body: bytes, as_form: bool = False, format: str = "npy") -> bytes:
    request_target = f"/detect?format={format}"
    content_type = "application/octet-stream"
    if as_form:
        part_header = (
            f"--{MULTIPART_BOUNDARY}\r\n"
            f'Content-Disposition: form-data; name="file"; filename="a.{format}"\r\n\r\n'
        )
        body = part_header.encode() + body + f"\r\n--{MULTIPART_BOUNDARY}--\r\n".encode()
        request_target = "/detect"
        content_type = f"multipart/form-data; boundary={MULTIPART_BOUNDARY}"
    header = (
        f"POST {request_target} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: {content_type}\r\n"
    )
    return f"{header}Content-Length: {len(body)}\r\n\r\n".encode() + body


@contextmanager
def open_http_connection(port: int) -> Iterator[Callable[[bytes], bytes]]:
    """Yield a function that sends a request on one connection and returns the response body."""
    with (
        socket.create_connection(("127.0.0.1", port), 60) as connection,
        connection.makefile("rb") as response_stream,
    ):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def send_request(request: bytes) -> bytes:
            connection.sendall(request)
            header = b" ".join(iter(lambda: response_stream.readline().strip(), b""))
            if header[9:12] != b"200":
                raise ConnectionError(header)
            return response_stream.read(int(CONTENT_LENGTH_PATTERN.findall(header)[0]))

        yield send_request


def run_concurrent_clients(
    port: int,
    requests: Sequence[bytes],
    client_count: int,
    should_continue: Callable[[float], bool],
) -> tuple[Counter[int], float]:
    """Run `client_count` closed-loop clients while `should_continue(elapsed_seconds)`.

    Return the count of each status code, and the elapsed seconds.
    """
    status_code_counts = Counter[int]()
    request_cycle = cycle(requests)
    start_time = time.perf_counter()

    async def run_client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while should_continue(time.perf_counter() - start_time):
            writer.write(next(request_cycle))
            header = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(CONTENT_LENGTH_PATTERN.findall(header)[0]))
            status_code_counts[int(header[9:12])] += 1
        writer.close()

    async def run_all_clients() -> None:
        await asyncio.gather(*(run_client() for _ in range(client_count)))

    asyncio.run(run_all_clients())
    return status_code_counts, time.perf_counter() - start_time
