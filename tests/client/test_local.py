"""In-process detection."""

import numpy as np
import pytest
import torch

from coteach3d.client import BadInputError
from coteach3d.core.local import Detector


def get_torch_state():
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
    return [backend.fp32_precision for backend in backends], torch.get_rng_state().tolist()


def test_local_detector_matches_service(client, second_version, bedroom_scan, tmp_path):
    initial_state = get_torch_state()
    detector = Detector(client.export(tmp_path / "model.safetensors", second_version))
    expected_detection = client.detect(
        bedroom_scan, version=second_version, min_score=0.2
    ).as_json()
    for scan in (bedroom_scan, np.load(bedroom_scan), torch.from_numpy(np.load(bedroom_scan))):
        detection = detector.detect(scan, min_score=0.2).model_dump(mode="json")
        assert detection.keys() == expected_detection.keys() - {"version"}
        assert len(detection["boxes"]) > 0
        for box, expected_box in zip(detection["boxes"], expected_detection["boxes"], strict=True):
            assert box == {
                key: pytest.approx(value, abs=0.02) for key, value in expected_box.items()
            }
    assert detector.classes == client.version(second_version).classes
    assert get_torch_state() == initial_state, "the detector changed PyTorch's global state"


def test_local_detector_rejects_bad_input(bedroom_scan):
    with pytest.raises(BadInputError, match=r"bedroom\.npy"):
        Detector(bedroom_scan)
    with pytest.raises(BadInputError, match="device"):
        Detector(device="gpu")
    detector = Detector()
    for scan, options in (
        (bedroom_scan, {"minscore": 0.1}),
        (bedroom_scan, {"up": "w"}),
        ([[1], []], {}),
    ):
        with pytest.raises(BadInputError):
            detector.detect(scan, **options)
