"""The inference engine: runs a model on batches of preprocessed clouds."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from coteach3d.core.geometry.frames import Frame
from coteach3d.core.inference.postprocessing import postprocess_proposals
from coteach3d.core.inference.tile_merging import RawDetections
from coteach3d.core.io.types import Scan
from coteach3d.core.model.model import Model
from coteach3d.core.ops.backends import get_backend, use_backend
from coteach3d.core.ops.cuda_graphs import CudaGraphRunner, allocate_pinned, supports_cuda_graphs
from coteach3d.core.preprocessing.clouds import PreprocessedCloud
from coteach3d.core.preprocessing.warm_up import compile_preprocessing

MAX_BATCH_SIZES = {"cpu": 4, "cuda": 32}


@torch.inference_mode()
def predict_boxes(model: Model, points: Tensor, point_counts: Tensor) -> Tensor:
    """Run `model` and NMS on `points` [B, N, 3]; return boxes and class scores [B, K, 7 + C].

    In each cloud, the points after the first `point_counts` [B] are repeats used as padding.
    """
    is_padding = torch.arange(points.shape[1], device=points.device) >= point_counts[:, None]
    proposals = model.detector.decode(model.detector(points))
    detections = postprocess_proposals(proposals, points.masked_fill(is_padding[..., None], 1e9))
    return torch.cat(
        [detections.boxes.pack(), detections.quality[..., None] * detections.class_probability], -1
    )


class Engine:
    """Runs a model with the operator backend that was current at creation.

    On a GPU, it is not thread-safe.
    """

    def __init__(
        self, model: Model, max_batch_size: int | None = None, use_graphs: bool = True
    ) -> None:
        self.model = model
        self.class_names = model.class_names
        self._device = model.device
        self.max_batch_size = max_batch_size or MAX_BATCH_SIZES[self._device.type]
        self._backend = get_backend(self._device.type)
        self._uses_graphs = (
            use_graphs and supports_cuda_graphs(self._device) and model.detector.has_fixed_shapes
        )
        self._runner = CudaGraphRunner(
            partial(predict_boxes, model), self._device, self._uses_graphs
        )

    def warm_up(self) -> "Engine":
        """Compile the kernels and capture the CUDA graphs for every batch size."""
        compile_preprocessing()
        random_scan = Scan(np.random.default_rng(0).uniform(0, 3, (5000, 3)))
        cloud = self.model.preprocess_scan(random_scan, Frame())
        batch_size = self.max_batch_size if self._uses_graphs else 1
        while batch_size:  # largest first, so that smaller graphs reuse its memory pool
            for _ in range(1 + self._uses_graphs):  # a graph's first replay uploads it
                self.predict_batch([cloud] * batch_size)
            batch_size //= 2
        return self

    def predict_batch(self, clouds: Sequence[PreprocessedCloud]) -> list[RawDetections]:
        """Return the detections of each of `clouds`: up to `max_batch_size` network inputs."""
        batch_size = 1 << (len(clouds) - 1).bit_length() if self._uses_graphs else len(clouds)
        points = allocate_pinned(self._device, batch_size, self.model.preprocessing.points, 3)
        point_counts = allocate_pinned(self._device, batch_size, dtype=torch.int64)
        padded_clouds = [*clouds, *clouds[: batch_size - len(clouds)]]
        for cloud, sample in zip(padded_clouds, points.numpy(), strict=True):
            cloud.sample_points_into(sample)
        point_counts.numpy()[:] = [len(cloud.points) for cloud in padded_clouds]
        with use_backend(self._backend):
            outputs = self._runner(points, point_counts).numpy()[: len(clouds)]
        nonzero_outputs = (output[(output[:, 7:] > 0).any(-1)] for output in outputs)
        return [RawDetections(output[:, :7], output[:, 7:]) for output in nonzero_outputs]
