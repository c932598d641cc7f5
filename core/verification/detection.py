"""Verification of a model's detection, and the fallback to the plain path."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from coteach3d.core.errors import UnavailableError, describe_exception
from coteach3d.core.inference.engine import Engine
from coteach3d.core.inference.pipeline import Prediction, predict_clouds
from coteach3d.core.model.model import Model
from coteach3d.core.ops.backends import get_backend, use_backend
from coteach3d.core.preprocessing.clouds import PreprocessedCloud
from coteach3d.core.verification import report
from coteach3d.core.verification.operators import ComparingBackend, compare_safely, compute_error

log = logging.getLogger(__name__)

REPLAY_TOLERANCE = 1e-3  # relative L2 error of the boxes and scores


def _pack_prediction(prediction: Prediction) -> torch.Tensor:
    """Return the boxes, in metres and radians, and the class scores as [M, 7 + C]."""
    detections = prediction.merge_tiles()
    return torch.from_numpy(np.hstack([detections.boxes, detections.scores]))


def _measure_replay_error(engine: Engine, cloud: PreprocessedCloud) -> float:
    """Capture the graphs of `engine` on random points; return their maximum error on `cloud`."""
    engine.warm_up()
    eager_engine = Engine(engine.model, engine.max_batch_size, use_graphs=False)
    errors = []
    for batch_size in {1, engine.max_batch_size}:
        clouds = [
            replace(cloud, points=np.roll(cloud.points, -index, axis=0))
            for index in range(batch_size)
        ]
        for replayed_prediction, eager_prediction in zip(
            predict_clouds(engine, clouds), predict_clouds(eager_engine, clouds), strict=True
        ):
            errors.append(
                compute_error(
                    _pack_prediction(replayed_prediction), _pack_prediction(eager_prediction)
                )
            )
    return max(errors)


def verify_detection(engine: Engine) -> report.VerificationReport:
    """Compare the operators that `engine` runs with the reference, and its graphs with eager runs.

    The operators are those of the current backend.
    """
    model = engine.model
    sample = report.simulate_sample()
    cloud = model.preprocess_scan(sample.scan, sample.frame).network_inputs[0]
    comparing_backend = ComparingBackend(get_backend(model.device.type))
    with use_backend(comparing_backend):
        predict_clouds(Engine(model), [cloud])
    replay_comparison = None
    if comparing_backend.passed and model.detector.has_fixed_shapes:
        replay_comparison = compare_safely(
            partial(_measure_replay_error, engine, cloud), REPLAY_TOLERANCE
        )
    return report.VerificationReport(comparing_backend.comparisons, replay_comparison)


def create_verified_engine(model: Model) -> tuple[Engine, str | None]:
    """Return a warmed-up engine for `model`, and the reason if it fell back to the plain path."""
    engine = Engine(model)
    if not report.requires_verification(model.device):
        return engine.warm_up(), None
    try:
        fallback_reason = verify_detection(engine).describe_failures()
        if fallback_reason is None:
            return engine.warm_up(), None
        log.warning("using the plain path, which is much slower: %s", fallback_reason)
        with use_backend("reference"):
            return Engine(model).warm_up(), fallback_reason
    except torch.AcceleratorError as error:  # e.g. an illegal address; the CUDA context is lost
        raise UnavailableError(
            f"{model.device} failed while the model was verified: {describe_exception(error)}",
            remedy="Restart with COTEACH3D_KERNELS=plain, and run `coteach3d doctor`.",
        ) from error
