"""Verification detects faults injected into the fast path, and falls back to the plain path."""

import json

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient

from coteach3d.api.app import create_app
from coteach3d.core.errors import UnavailableError
from coteach3d.core.inference import engine as engine_module
from coteach3d.core.inference.engine import Engine
from coteach3d.core.inference.pipeline import detect_objects
from coteach3d.core.io.scans.load import load_scan
from coteach3d.core.model.serialization import load_model
from coteach3d.core.ops.backends import get_backend, is_reference_backend, use_backend
from coteach3d.core.ops.cuda_graphs import CudaGraphRunner
from coteach3d.core.registry import jobs
from coteach3d.core.registry.registry import Registry
from coteach3d.core.settings import Settings
from coteach3d.core.starter import read_starter_file
from coteach3d.core.training import trainer as trainer_module
from coteach3d.core.training.config import TrainingConfig
from coteach3d.core.verification.detection import create_verified_engine
from coteach3d.core.verification.training import verify_training
from coteach3d.worker.attempt import run_attempt
from support.models import make_class_infos


def raise_launch_failure(_):
    raise RuntimeError("out of resources: shared memory\nsecond line")


@pytest.fixture
def model(device):
    return load_model(read_starter_file(), device)


def assert_plain_fallback(model, scan_path, expected_reason):
    engine, reason = create_verified_engine(model)
    assert expected_reason in reason
    with use_backend("reference"):
        expected = detect_objects(Engine(model), load_scan(scan_path))
    assert "bed" in [box.label for box in expected.boxes]
    assert detect_objects(engine, load_scan(scan_path)) == expected
    return reason


def test_correct_kernels_pass_verification(model):
    assert create_verified_engine(model)[1] is None
    report = verify_training(model, make_class_infos("new"), TrainingConfig(method="sdcot++"))
    assert report.describe_failures() is None
    assert report.replay.passed


@pytest.mark.parametrize(
    ("operator_name", "corrupt_result", "expected_cause"),
    [
        ("farthest_point_sample", lambda indices: indices // 2, "error"),
        ("farthest_point_sample", lambda indices: indices + 10**6, "raised IndexError"),
        ("ball_query", lambda indices: indices.flip(-1), "error"),
        ("fused_set_abstraction", lambda features: features * 1.1, "error 0.1,"),
        ("fused_set_abstraction", lambda features: features * torch.nan, "error inf"),
        ("fused_set_abstraction", raise_launch_failure, "raised RuntimeError: out of resources"),
        ("nms", torch.ones_like, "error"),
    ],
)
def test_engine_falls_back_and_names_faulty_operator(
    model, bedroom_scan, corrupt_operator, caplog, operator_name, corrupt_result, expected_cause
):
    corrupt_operator(operator_name, corrupt_result)
    reason = assert_plain_fallback(
        model, bedroom_scan, f"(operator {operator_name}: {expected_cause}"
    )
    assert reason.count("operator") == 1
    assert reason in caplog.text


class StaleGraphRunner(CudaGraphRunner):
    """With `use_graphs`, reuses the first inputs of each shape, to simulate stale addresses."""

    def __init__(self, function, device, use_graphs=True):
        super().__init__(function, device, use_graphs)
        self.inputs_by_shape = {} if use_graphs else None

    def __call__(self, *inputs, **options):
        if self.inputs_by_shape is not None:
            inputs = self.inputs_by_shape.setdefault(inputs[0].shape, inputs)
        return super().__call__(*inputs, **options)


def test_engine_falls_back_on_stale_graph(model, bedroom_scan, monkeypatch):
    monkeypatch.setattr(
        engine_module, "supports_cuda_graphs", lambda device: not is_reference_backend(device.type)
    )
    monkeypatch.setattr(engine_module, "CudaGraphRunner", StaleGraphRunner)
    assert_plain_fallback(model, bedroom_scan, "(graph replay: error")


def test_engine_falls_back_on_graph_capture_error(model, bedroom_scan, monkeypatch):
    def synchronize_during_capture(model, points, point_counts):
        if points.is_cuda:
            points.sum().item()  # a real capture error: synchronisation is illegal in a graph
        elif len(points) > 1:
            raise RuntimeError("operation not permitted when stream is capturing")
        return predict_boxes(model, points, point_counts)

    predict_boxes = engine_module.predict_boxes
    monkeypatch.setattr(engine_module, "predict_boxes", synchronize_during_capture)
    assert_plain_fallback(model, bedroom_scan, "(graph replay: raised")


def test_stale_training_graph_fails_verification(model, monkeypatch):
    monkeypatch.setattr(trainer_module, "CudaGraphRunner", StaleGraphRunner)
    report = verify_training(model, make_class_infos("new"), TrainingConfig(method="finetune"))
    assert "(graph replay: error" in report.describe_failures()


def test_verification_propagates_out_of_memory_error(model, corrupt_operator):
    def raise_out_of_memory(_):
        raise torch.OutOfMemoryError

    corrupt_operator("ball_query", raise_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        create_verified_engine(model)


def test_verification_reports_accelerator_error_with_remedy(model, monkeypatch):
    def raise_accelerator_error(*_):
        raise torch.AcceleratorError("an illegal memory access was encountered")

    monkeypatch.setattr(engine_module, "predict_boxes", raise_accelerator_error)
    with pytest.raises(UnavailableError, match=r"illegal memory access.*COTEACH3D_KERNELS=plain"):
        create_verified_engine(model)


def test_readyz_reports_fallback_and_detect_matches_reference(
    model, tmp_path, bedroom_scan, corrupt_operator
):
    corrupt_operator("box_iou", torch.zeros_like)
    with TestClient(create_app(Settings(data_dir=tmp_path)), "http://127.0.0.1") as http_client:
        readiness = http_client.get("/readyz").raise_for_status().json()
        response = http_client.post("/detect?format=npy", content=bedroom_scan.read_bytes())
        boxes = response.json()["boxes"]
    assert "operator box_iou: error 1," in readiness["fallback"]
    assert readiness["kernels"] == f"plain, since {readiness['fallback']}"
    with use_backend("reference"):
        expected = detect_objects(Engine(model), load_scan(bedroom_scan))
    assert boxes == expected.model_dump(mode="json")["boxes"] != []


def test_job_falls_back_to_plain_path_on_faulty_gradient(
    device, tmp_path, train_dataset, monkeypatch
):
    def return_nan_gradients(*arguments):
        return tuple(gradient * np.nan for gradient in compute_pool_gradients(*arguments))

    feature_kernels = get_backend(device.type).features
    compute_pool_gradients = feature_kernels.compute_pool_gradients
    monkeypatch.setattr(feature_kernels, "compute_pool_gradients", return_nan_gradients)
    settings = Settings(data_dir=tmp_path, lease_seconds=3600)
    options = {"classes": "plant", "steps": 2, "settings": json.dumps({"batch_size": 2})}
    with TestClient(create_app(settings), "http://127.0.0.1") as http_client:
        http_client.delete("/models/1/check-set").raise_for_status()  # the gate's plain run is slow
        job_id = http_client.post(
            "/classes", files={"file": train_dataset.read_bytes()}, data=options
        ).json()["id"]
        registry = Registry(settings)
        with registry.write_transaction() as db:
            lease = jobs.claim_job(db, settings)
        run_attempt(registry, lease, settings)
        job = http_client.get(f"/jobs/{job_id}").json()
        assert http_client.get("/readyz").json()["fallback"] is None  # detection needs no gradients
    assert job["status"] == "succeeded", job["error"]
    assert any(
        "plain path" in warning and "operator linear_max_pool" in warning
        for warning in job["warnings"]
    )
