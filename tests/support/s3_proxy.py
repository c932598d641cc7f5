"""A loopback HTTP server that records requests, and answers or forwards each of them."""

import http.client
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass(frozen=True)
class Request:
    method: str
    path: str  # with the query
    headers: Message
    body: bytes


def make_error_response(status, error_code):
    body = f"<Error><Code>{error_code}</Code><Message>injected</Message></Error>"
    return status, {"Content-Type": "application/xml"}, body.encode()


class _Handler(BaseHTTPRequestHandler):
    def _handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, body)
        self.server.requests.append(request)
        status, headers, body = self.server.intercept(request) or self.server.forward(request)
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = _handle_request


class Proxy(ThreadingHTTPServer):
    """`intercept` maps a Request to (status, headers, body), or to None to forward it."""

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port = upstream_port
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.intercept = lambda request: None

    def forward(self, request):
        with closing(http.client.HTTPConnection("127.0.0.1", self.upstream_port)) as connection:
            connection.request(request.method, request.path, request.body, dict(request.headers))
            response = connection.getresponse()
            headers = dict(response.headers)
            headers.pop("Transfer-Encoding", None)
            return response.status, headers, response.read()


@contextmanager
def run_proxy(upstream_port=None, tls_context=None):
    with Proxy(upstream_port) as proxy:
        if tls_context:
            proxy.socket = tls_context.wrap_socket(proxy.socket, server_side=True)
            proxy.url = proxy.url.replace("http:", "https:")
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
