"""Backends against the protocol at run time. mypy checks the types; see core/ops/protocol.py."""

import inspect

import pytest
import torch

from coteach3d.core.ops.backends import load_backend
from coteach3d.core.ops.protocol import FusingBackend, OperatorBackend
from coteach3d.core.verification.operators import ComparingBackend


def get_operator_names(protocol):
    return {
        member_name
        for member_name, _ in inspect.getmembers(protocol, inspect.isfunction)
        if member_name[0] != "_"
    }


@pytest.mark.parametrize("backend_name", ["reference", "cpu", "gpu"])
def test_backend_has_fused_operator_exactly_if_it_supports_fusion(backend_name):
    if backend_name == "gpu":
        pytest.importorskip("triton")
    backend = load_backend(backend_name)
    supports_fusion = backend.supports_fusion(torch.device("cpu"), 16)
    expected = get_operator_names(FusingBackend if supports_fusion else OperatorBackend)
    assert get_operator_names(FusingBackend) & vars(backend).keys() == expected


def test_comparing_backend_wraps_every_operator():
    comparing_backend = ComparingBackend(load_backend("cpu"))
    assert get_operator_names(FusingBackend) <= vars(comparing_backend).keys()
