"""Increments from weak labels as the worker trains them, cached on disk like other runs."""

import hashlib
import io
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np
import safetensors.torch
import torch
from PIL.Image import Image

from coteach3d.core.data.scene_builder import load_scenes
from coteach3d.core.data.split import split_scenes
from coteach3d.core.detectors.box_refiner import BoxRefiner
from coteach3d.core.evaluation.evaluate import evaluate_model
from coteach3d.core.evaluation.gate import Ancestor, run_gate
from coteach3d.core.io.archives import list_directory_members
from coteach3d.core.io.datasets.reader import read_dataset
from coteach3d.core.io.types import LabelledScan
from coteach3d.core.model.model import Model
from coteach3d.core.model.serialization import dump_model
from coteach3d.core.settings import Settings
from coteach3d.core.starter.refiner import EXCLUDED_CLASSES, finetune_refiner
from coteach3d.core.training.config import WEAK_DISTILLATION, TrainingConfig, WeakSupervisionConfig
from coteach3d.core.training.trainer import Trainer
from coteach3d.core.validation.views import get_usable_cameras
from coteach3d.core.weak_labels import train_set
from coteach3d.core.weak_labels.detector_2d import Teacher2D
from coteach3d.core.weak_labels.filtering import filter_pseudo_labels
from coteach3d.core.weak_labels.image_model import ImageModel, ImageRegions
from coteach3d.core.weak_labels.labels import WeakLabels, dump_weak_labels, load_weak_labels
from coteach3d.core.weak_labels.lifting import lift_boxes_to_3d
from study.plan import ALL_CLASSES, BASE_CLASSES, NEW_CLASSES
from study.runner import ExperimentRunner, Result, Run, SceneLoader

BASE_RUN = Run(BASE_CLASSES)
assert set(NEW_CLASSES) <= set(EXCLUDED_CLASSES), "the refiner must never have seen the new classes"


class _CachedImageModel:
    """An `ImageModel` that caches each image's regions on disk."""

    def __init__(self, get_or_create_file: Callable[..., bytes], device: torch.device) -> None:
        self._get_or_create_file = get_or_create_file
        self._device = device

    @cached_property
    def _model(self) -> ImageModel:
        return ImageModel(Settings().image_model, self._device)

    def embed_class_names(self, class_names: list[str]) -> np.ndarray:
        return self._model.embed_class_names(class_names)

    def detect_regions(self, image: Image) -> ImageRegions:
        def run_image_model() -> bytes:
            np.savez(buffer := io.BytesIO(), *self._model.detect_regions(image))
            return buffer.getvalue()

        file_name = f"regions-{hashlib.sha256(image.tobytes()).hexdigest()}.npz"
        return ImageRegions(
            *np.load(io.BytesIO(self._get_or_create_file(file_name, run_image_model))).values()
        )


class WeakLabelRunner(ExperimentRunner):
    def __init__(
        self,
        work_directory: Path,
        dataset_directory: Path,
        scene_loader: SceneLoader,
        load_pretrained: Callable[[], Model],
        device: torch.device,
        is_tuning: bool,
    ) -> None:
        """`scene_loader` must read the scans in `dataset_directory`."""
        super().__init__(
            work_directory / ("tuning" if is_tuning else "val"),
            scene_loader,
            load_pretrained,
            device,
            "",
        )
        self.dataset_directory = dataset_directory
        self._is_tuning = is_tuning

    @cached_property
    def base_model(self) -> Model:
        """The base model, with the refiner that its job would have fine-tuned."""
        base_model = replace(self.get_model(BASE_RUN), refiner={})

        def train_refiner() -> bytes:
            config = TrainingConfig(steps=self.get_result(BASE_RUN)["steps"])
            cameras = get_usable_cameras(self.read_scans("train"))
            refined_model = finetune_refiner(
                base_model, base_model, self._split_scenes(BASE_RUN).train_set, config, cameras
            )
            return safetensors.torch.save(dict(refined_model.refiner))

        weights = self._get_or_create_file(f"{BASE_RUN.name}.refiner", train_refiner)
        return replace(base_model, refiner=safetensors.torch.load(weights))

    def read_scans(self, *splits: str) -> Iterator[LabelledScan]:
        """Read the scans of `splits`, with their views and without 3D boxes."""
        members = (list_directory_members(self.dataset_directory / split) for split in splits)
        return chain.from_iterable(
            read_dataset(split_members, with_views=True) for split_members in members
        )

    def get_lifted_labels(self, split: str, image_model_mode: Any) -> WeakLabels:
        def create_content() -> bytes:
            image_model = cast(
                ImageModel, _CachedImageModel(self._get_or_create_file, self._device)
            )
            teacher = Teacher2D(
                NEW_CLASSES,
                BASE_CLASSES,
                WeakSupervisionConfig(image_model=image_model_mode),
                lambda: image_model,
            )
            refiner = BoxRefiner.from_state_dict(self.base_model.refiner)
            preprocessing = self.base_model.preprocessing
            scans = {
                sample.name: lift_boxes_to_3d(sample, teacher, refiner, preprocessing)
                for sample in self.read_scans(split)
            }
            return dump_weak_labels(WeakLabels(NEW_CLASSES, scans, finished=False))

        return load_weak_labels(
            self._get_or_create_file(f"{split},{image_model_mode}.labels", create_content)
        )

    def _train_from_images(self, run_name: str, settings: dict[str, Any]) -> bytes:
        config = TrainingConfig(**{"distillation": WEAK_DISTILLATION} | settings)
        base_model = self.base_model
        test_set = self._get_scene_sets(BASE_RUN)[1].select_classes(ALL_CLASSES)
        excluded_scan_names = (
            {scene.name for scene in test_set.scenes} if self._is_tuning else set()
        )
        split_labels = (
            self.get_lifted_labels(split, config.weak.image_model) for split in ("train", "weak")
        )
        lifted_scans = {
            scan_name: scan_labels
            for weak_labels in split_labels
            for scan_name, scan_labels in weak_labels.scans.items()
            if scan_name not in excluded_scan_names
        }
        labels = filter_pseudo_labels(
            WeakLabels(NEW_CLASSES, lifted_scans, finished=False), config.weak
        )
        scans = (scan for scan in self.read_scans("train", "weak") if scan.name in lifted_scans)
        scenes, summary = load_scenes(
            train_set.filter_trainable_scans(labels, scans), NEW_CLASSES, base_model.preprocessing
        )
        split = split_scenes(scenes, NEW_CLASSES, config.seed)
        start_cpu_time = time.process_time()
        config = config.resolve_defaults(train_set.count_scenes_with_boxes(scenes), "parent")
        regions = train_set.build_region_table(labels, split.train_set, config.weak)
        trainer = Trainer(
            base_model,
            summary.classes,
            split.train_set,
            config,
            has_weak_labels=True,
            region_table=regions,
        )
        for _ in trainer.run_steps():
            pass
        minutes = (time.process_time() - start_cpu_time) / 60
        print(f"{run_name}: {minutes:.1f} min", flush=True)
        (self._work_directory / f"2d,{run_name}.safetensors").write_bytes(
            dump_model(trainer.model, settings, {})
        )
        parent = Ancestor(
            1, BASE_CLASSES, lambda: base_model, [self._split_scenes(BASE_RUN).check_set]
        )
        check_sets = [train_set.build_2d_check_set(labels, split.check_set)]
        result = {
            "classes": evaluate_model(trainer.model, test_set).model_dump()["classes"],
            "gate": run_gate(trainer.model, split.train_set, check_sets, [parent]).reasons,
            "labels": labels.count_boxes_per_class(),
            "steps": trainer.total_steps,
            "minutes": minutes,
        }
        return json.dumps(result).encode()

    def _train_from_3d_boxes(self) -> bytes:
        """Train on ground-truth 3D boxes, including scans with no new class, as a 2D run does."""
        labelled_set, test_set = self._get_scene_sets(BASE_RUN)
        split = split_scenes(labelled_set.select_classes(NEW_CLASSES), NEW_CLASSES, seed=0)
        start_cpu_time = time.process_time()
        trainer = Trainer(
            self.base_model,
            split.train_set.compute_class_infos(),
            split.train_set,
            TrainingConfig(steps=1650),
        )
        for _ in trainer.run_steps():
            pass
        cost_metrics = {
            "steps": trainer.total_steps,
            "minutes": (time.process_time() - start_cpu_time) / 60,
            "gate": None,
        }
        return json.dumps(
            evaluate_model(trainer.model, test_set).model_dump() | cost_metrics
        ).encode()

    def get_weak_result(
        self, run_name: str, settings: dict[str, Any] | None, train: bool
    ) -> Result | None:
        """Return the cached or, if `train`, new result. `settings=None` trains from 3D boxes."""
        create_content = (
            self._train_from_3d_boxes
            if settings is None
            else partial(self._train_from_images, run_name, settings)
        )
        filename = f"2d,{run_name}.json"
        if train or (self._work_directory / filename).exists():
            return json.loads(self._get_or_create_file(filename, create_content))
        return None
