"""The 2D teacher: a view's provided boxes, or else the image model's detections."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from coteach3d.core import ops
from coteach3d.core.data.scenes import map_class_indices
from coteach3d.core.geometry.class_labels import NO_CLASS
from coteach3d.core.geometry.projection import compute_iou_2d
from coteach3d.core.io.labels.views import View
from coteach3d.core.training.config import WeakSupervisionConfig
from coteach3d.core.weak_labels.image_model import ImageModel, ImageRegions
from coteach3d.core.weak_labels.labels import PROVIDED_BOX_SCORE

MIN_REGION_SCORE = 0.02
NMS_IOU = 0.5
MIN_BOX_SIDE_PIXELS = 2


class Boxes2D(NamedTuple):
    xyxy: ndarray  # [S, 4] pixels
    label: ndarray  # [S]
    score: ndarray  # [S]
    features: ndarray  # [S, F]


def _compute_pairwise_iou(first_xyxy: ndarray, second_xyxy: ndarray) -> torch.Tensor:
    """Return the [M, N] IoU of `first_xyxy` [M, 4] and `second_xyxy` [N, 4]."""
    return compute_iou_2d(torch.from_numpy(first_xyxy)[:, None], torch.from_numpy(second_xyxy))


class Teacher2D:
    def __init__(
        self,
        class_names: Sequence[str],
        negative_names: Sequence[str],
        config: WeakSupervisionConfig,
        image_model: Callable[[], ImageModel],
    ) -> None:
        """A region whose best class is among `negative_names`, not `class_names`, is discarded.

        `image_model` loads the model, and is called on first use only.
        """
        self.class_names = class_names
        self._image_model_mode = config.image_model
        self._load_image_model = image_model
        class_indices = map_class_indices(negative_names, class_names)
        self._negative_names = [
            name
            for name, index in zip(negative_names, class_indices, strict=True)
            if index == NO_CLASS
        ]

    @cached_property
    def _image_model(self) -> ImageModel:
        return self._load_image_model()

    @cached_property
    def _text_embeddings(self) -> ndarray:
        return self._image_model.embed_class_names([*self.class_names, *self._negative_names])

    def _classify_regions(self, regions: ImageRegions) -> Boxes2D:
        """Apply the score threshold and class-agnostic NMS, then drop the negative classes."""
        scores = regions.compute_scores(self._text_embeddings)
        indices = np.flatnonzero(scores.max(1) > MIN_REGION_SCORE)
        if len(indices):
            best_scores = torch.from_numpy(scores[indices].max(1))[None]
            xyxy = regions.xyxy[indices]
            overlap_mask = _compute_pairwise_iou(xyxy, xyxy)[None] > NMS_IOU
            indices = indices[ops.nms(overlap_mask, best_scores, best_scores > 0)[0].numpy()]
        indices = indices[scores[indices].argmax(1) < len(self.class_names)]
        scores = scores[indices]
        return Boxes2D(
            regions.xyxy[indices], scores.argmax(1), scores.max(1), regions.features[indices]
        )

    def _get_provided_boxes(self, view: View) -> Boxes2D:
        labels = map_class_indices([box.label for box in view.boxes or ()], self.class_names)
        xyxy = np.array([box.xyxy for box in view.boxes or ()], np.float32).reshape(-1, 4)
        xyxy = xyxy[labels != NO_CLASS].clip(0, view.camera.size * 2)
        labels = labels[labels != NO_CLASS]
        features = np.zeros((len(labels), 0), np.float16)
        if len(labels) and self._image_model_mode == "for_features":
            regions = self._image_model.detect_regions(view.load_image())
            features = regions.features[_compute_pairwise_iou(xyxy, regions.xyxy).argmax(1).numpy()]
        return Boxes2D(xyxy, labels, np.full(len(labels), PROVIDED_BOX_SCORE), features)

    def get_boxes_2d(self, view: View) -> Boxes2D:
        if view.boxes is None or self._image_model_mode == "for_boxes":
            boxes = self._classify_regions(self._image_model.detect_regions(view.load_image()))
        else:
            boxes = self._get_provided_boxes(view)
        valid_mask = (boxes.xyxy[:, 2:] - boxes.xyxy[:, :2] >= MIN_BOX_SIDE_PIXELS).all(1)
        return Boxes2D(*(column[valid_mask] for column in boxes))
