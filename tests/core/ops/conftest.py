import pytest
import torch

from coteach3d.core.ops.backends import use_backend


@pytest.fixture(params=["reference", "cpu", "gpu"])
def device(request):
    """Select each backend in turn, and yield its device. Without a GPU, Triton is interpreted."""
    if request.param == "gpu":
        pytest.importorskip("triton")
    with use_backend(request.param):
        yield "cuda" if request.param == "gpu" and torch.cuda.is_available() else "cpu"
