"""Diagnosis of an unusable GPU, simulated with mock device files and `torch.cuda` functions."""

import pytest
import torch
from fastapi.testclient import TestClient

from coteach3d.api.app import create_app
from coteach3d.core.errors import UnavailableError
from coteach3d.core.ops import gpu_diagnosis
from coteach3d.core.ops.devices import choose_device, get_cpu_fallback_reason
from coteach3d.core.settings import Settings


@pytest.fixture(autouse=True)
def simulate_host_without_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_diagnosis, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(gpu_diagnosis, "PCI_DIRECTORY", tmp_path)
    monkeypatch.setattr(gpu_diagnosis, "DRIVER_VERSION_FILE", tmp_path / "version")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpu_diagnosis.diagnose_gpu.cache_clear()
    yield
    gpu_diagnosis.diagnose_gpu.cache_clear()


def add_pci_device(directory, class_code):
    (device_directory := directory / "0000:01:00.0").mkdir()
    (device_directory / "vendor").write_text("0x10de\n")
    (device_directory / "class").write_text(f"{class_code}\n")


def assert_cpu_with_reason(caplog, reason):
    assert choose_device("auto").type == "cpu"
    assert reason in caplog.text
    assert reason in str(get_cpu_fallback_reason("auto"))
    assert get_cpu_fallback_reason("cpu") is None
    with pytest.raises(UnavailableError) as exc_info:
        choose_device("cuda")
    assert reason in str(exc_info.value)


def test_choose_device_selects_cpu_silently_without_gpu(tmp_path, caplog):
    add_pci_device(tmp_path, "0x060400")  # a bridge of the same vendor
    assert choose_device("auto").type == "cpu"
    assert get_cpu_fallback_reason("auto") is None
    assert not caplog.text


def test_choose_device_reports_missing_driver(tmp_path, caplog):
    add_pci_device(tmp_path, "0x030200")
    assert_cpu_with_reason(caplog, "no /dev/nvidia0. Install NVIDIA's driver")


def test_choose_device_reports_old_driver(tmp_path, caplog):
    (tmp_path / "nvidia0").touch()
    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.54.03")
    assert_cpu_with_reason(caplog, "needs CUDA 13.0, and the driver version is 535.54.03")


def test_choose_device_reports_cpu_build_of_torch(tmp_path, caplog, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(torch.version, "cuda", None)
    assert_cpu_with_reason(caplog, "is built without CUDA")


def test_choose_device_reports_cuda_visible_devices(tmp_path, caplog, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert_cpu_with_reason(caplog, "CUDA_VISIBLE_DEVICES=''")


def test_choose_device_reports_failed_probe_kernel(caplog, monkeypatch):
    def raise_cuda_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", raise_cuda_error)
    assert_cpu_with_reason(caplog, "no kernel image is available")


def test_readyz_reports_cpu_fallback_reason(tmp_path):
    (tmp_path / "nvidia0").touch()
    with TestClient(create_app(Settings(data_dir=tmp_path / "data")), "http://127.0.0.1") as client:
        readiness = client.get("/readyz").json()
    assert readiness["device"] == "cpu"
    assert "Upgrade the driver" in readiness["fallback"]
