import pytest
import torch

from coteach3d.core.ops.backends import get_backend, is_reference_backend, set_default_backend
from coteach3d.core.ops.devices import choose_device
from coteach3d.core.verification import report


@pytest.fixture
def device(monkeypatch):
    """Yield the GPU if there is one; otherwise the CPU, with verification enabled for it."""
    device = choose_device("auto")
    if device.type == "cpu":
        monkeypatch.setattr(
            report, "requires_verification", lambda _: not is_reference_backend("cpu")
        )
    else:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield device
    set_default_backend(device.type, "cpu" if device.type == "cpu" else "gpu")


@pytest.fixture
def corrupt_operator(device, monkeypatch):
    """Return a function that passes a fast operator's results through `corrupt_result`."""

    def inject_fault(operator_name, corrupt_result):
        backend = get_backend(device.type)
        operator = getattr(backend, operator_name)
        monkeypatch.setattr(
            backend, operator_name, lambda *arguments: corrupt_result(operator(*arguments))
        )

    return inject_fault
