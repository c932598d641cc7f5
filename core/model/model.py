"""Model: a detector with its classes, preprocessing config and preset."""

from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace

import torch

from coteach3d.core.detectors.protocol import ClassInfo, Detector
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.io.labels.schema import get_class_key
from coteach3d.core.io.types import Scan
from coteach3d.core.preprocessing.clouds import PreprocessedCloud, PreprocessingConfig
from coteach3d.core.preprocessing.scans import preprocess_for_detection
from coteach3d.core.schemas.choices import Preset


@dataclass(frozen=True, slots=True)
class Model:
    detector: Detector
    classes: tuple[ClassInfo, ...]
    preprocessing: PreprocessingConfig
    preset: Preset
    # The BoxRefiner's weights on the CPU, or empty. Detection does not use them.
    refiner: Mapping[str, torch.Tensor] = field(default_factory=dict)

    @property
    def class_names(self) -> list[str]:
        return [class_info.name for class_info in self.classes]

    @property
    def device(self) -> torch.device:
        return next(self.detector.parameters()).device

    def preprocess_scan(self, scan: Scan, frame: Frame) -> PreprocessedCloud:
        """Preprocess `scan` in `frame` for detection, on the CPU, in time linear in its points."""
        return preprocess_for_detection(scan, frame, self.preprocessing)

    def copy_without_classes(self, class_names: Collection[str]) -> "Model":
        """Return a copy that does not report `class_names`."""
        retired_keys = set(map(get_class_key, class_names))
        detector = deepcopy(self.detector)
        retired_indices = [
            index
            for index, class_name in enumerate(self.class_names)
            if get_class_key(class_name) in retired_keys
        ]
        detector.retire_classes(retired_indices)
        remaining_classes = tuple(
            class_info
            for index, class_info in enumerate(self.classes)
            if index not in retired_indices
        )
        return replace(self, detector=detector, classes=remaining_classes)
