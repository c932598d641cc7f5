"""Retry delays and deadlines, with a mock HTTP transport and a fake clock."""

import random
import time
from types import SimpleNamespace

import httpx
import pytest

from coteach3d.client import Client, UnavailableError, UnreachableError

SUCCESS_RESPONSE = httpx.Response(200, json={"active": 7})
CONNECT_ERROR = httpx.ConnectError("connection refused")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0, delays=[])

    def advance_clock(delay):
        clock.delays.append(delay)
        clock.seconds += delay

    monkeypatch.setattr(time, "monotonic", lambda: clock.seconds)
    monkeypatch.setattr(time, "sleep", advance_clock)
    monkeypatch.setattr(random, "uniform", min)
    return clock


@pytest.fixture
def make_client(monkeypatch, clock):
    def make_mock_client(outcomes, retry_seconds=30, request_seconds=()):
        """Return a client whose requests take `request_seconds` and end in `outcomes`, in order."""
        outcomes = iter(outcomes)
        request_seconds = iter(request_seconds)

        def handle_request(transport, request):
            clock.seconds += next(request_seconds, 0)
            if isinstance(outcome := next(outcomes), Exception):
                raise outcome
            return httpx.Response(
                outcome.status_code, headers=outcome.headers, content=outcome.content
            )

        monkeypatch.setattr(httpx.HTTPTransport, "handle_request", handle_request)
        return Client("127.0.0.1", key="", retry_seconds=retry_seconds)

    return make_mock_client


def test_backoff_doubles_to_maximum_and_stops_before_deadline(make_client, clock):
    with pytest.raises(UnavailableError, match="answered 502"):
        make_client([httpx.Response(502)] * 20, retry_seconds=20).active()
    assert clock.delays == [0.25, 0.5, 1, 2, 4, 5, 5]


def test_backoff_honours_retry_after_and_adds_jitter(make_client, clock, monkeypatch):
    monkeypatch.setattr(random, "uniform", max)
    overload_response = httpx.Response(429, headers={"Retry-After": "2"})
    assert make_client([overload_response, httpx.Response(504), SUCCESS_RESPONSE]).active() == 7
    assert clock.delays == [2 * 1.25, 0.5 * 1.25]


def test_deadline_counts_from_first_failure(make_client):
    client = make_client([httpx.ReadError("reset"), SUCCESS_RESPONSE], request_seconds=[100])
    assert client.active() == 7


def test_zero_retry_seconds_disables_retries(make_client, clock):
    with pytest.raises(UnavailableError):
        make_client([httpx.Response(502), SUCCESS_RESPONSE], retry_seconds=0).active()
    assert clock.delays == []


def test_connect_error_is_retried_only_after_first_response(make_client, clock):
    client = make_client([CONNECT_ERROR, SUCCESS_RESPONSE, CONNECT_ERROR, SUCCESS_RESPONSE])
    with pytest.raises(UnreachableError):
        client.active()
    assert client.active() == 7
    assert client.rollback(expected_active=8) == 7
    assert clock.delays == [0.25]


def test_non_idempotent_request_is_retried_only_with_retry_after(make_client, clock):
    overload_response = httpx.Response(503, headers={"Retry-After": "1"})
    with pytest.raises(UnavailableError, match="answered 502"):
        make_client([overload_response, httpx.Response(502), SUCCESS_RESPONSE]).rollback(
            expected_active=8
        )
    assert clock.delays == [1]


def test_service_error_without_retry_after_is_not_retried(make_client, clock):
    response = httpx.Response(
        503,
        json={"cause": "the model file is corrupt", "file": None, "remedy": None},
        headers={"Content-Type": "application/problem+json"},
    )
    with pytest.raises(UnavailableError, match="corrupt"):
        make_client([response, SUCCESS_RESPONSE]).active()
    assert clock.delays == []
