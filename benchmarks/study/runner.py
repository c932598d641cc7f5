"""Training runs as the worker does them, cached on disk so that an interrupted study resumes."""

import json
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from coteach3d.core.data.scenes import SceneSet
from coteach3d.core.data.split import HoldOutSplit, split_scenes
from coteach3d.core.evaluation.evaluate import evaluate_model
from coteach3d.core.evaluation.gate import Ancestor, run_gate
from coteach3d.core.model.factory import PRESETS, create_untrained_model
from coteach3d.core.model.model import Model
from coteach3d.core.model.serialization import dump_model, load_model, read_manifest
from coteach3d.core.preprocessing.clouds import PreprocessingConfig
from coteach3d.core.schemas.choices import DetectorName, Preset
from coteach3d.core.training.base_config import configure_base_model
from coteach3d.core.training.config import TrainingConfig
from coteach3d.core.training.trainer import Trainer, global_rng_lock
from timing.hardware import describe_hardware

Result = dict[str, Any]
# (dataset name, preprocessing) -> (train set, test set)
SceneLoader = Callable[[str, PreprocessingConfig], tuple[SceneSet, SceneSet]]


@dataclass(frozen=True)
class Run:
    classes: tuple[str, ...]
    seed: int = 0
    parent: "Run | None" = None
    pretrained: bool = True  # applies to a base run only
    detector: DetectorName = "votenet"
    preset: Preset = "small"
    dataset: str = "real"
    max_scans: int | None = None
    replay: bool = False
    variant: str = ""  # identifies `settings` in the run name
    settings: dict[str, Any] = field(default_factory=dict, compare=False)

    def add_increment(self, classes: Sequence[str], **overrides: Any) -> "Run":
        inherited_fields = {
            field_name: getattr(self, field_name)
            for field_name in ("seed", "detector", "preset", "dataset")
        }
        return Run(tuple(classes), parent=self, **inherited_fields | overrides)

    @property
    def lineage(self) -> list["Run"]:
        return [self, *(self.parent.lineage if self.parent else ())]

    @property
    def name(self) -> str:
        prefix = (
            self.parent.name if self.parent else f"{self.dataset}-{self.detector}-{self.preset}"
        )
        class_range = self.classes[0] + (f"..{self.classes[-1]}" if self.classes[1:] else "")
        tags = [
            "" if self.pretrained else "scratch",
            f"{self.max_scans} scans" if self.max_scans else "",
            "replay" if self.replay else "",
            self.variant,
        ]
        return f"{prefix}+{','.join(filter(None, [class_range, *tags]))}@{self.seed}"


class ExperimentRunner:
    def __init__(
        self,
        work_directory: Path,
        scene_loader: SceneLoader,
        load_pretrained: Callable[[], Model],
        device: torch.device,
        hardware_note: str,
    ) -> None:
        """`hardware_note` is appended to the hardware description in each result."""
        self._work_directory = work_directory
        self._load_scenes = scene_loader
        self._load_pretrained = load_pretrained
        self._device = device
        self._hardware = describe_hardware(device) + hardware_note
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        work_directory.mkdir(parents=True, exist_ok=True)

    def _get_preprocessing(self, run: Run) -> PreprocessingConfig:
        return PRESETS[run.detector, run.preset][1]

    def _get_scene_sets(self, run: Run) -> tuple[SceneSet, SceneSet]:
        return self._load_scenes(run.dataset, self._get_preprocessing(run))

    def _split_scenes(self, run: Run) -> HoldOutSplit:
        """Split the scans with any of `run.classes`, with only those labels (the paper's rule)."""
        scene_set = self._get_scene_sets(run)[0].select_classes(run.classes)
        scenes = [scene for scene in scene_set.scenes if len(scene.labels)]
        indices = np.sort(np.random.default_rng(run.seed).permutation(len(scenes))[: run.max_scans])
        return split_scenes(
            SceneSet(run.classes, [scenes[index] for index in indices]), run.classes, run.seed
        )

    def _load_initial_weights(self, base_run: Run) -> Model:
        if base_run.pretrained:
            return self._load_pretrained()
        with global_rng_lock:
            torch.default_generator.manual_seed(base_run.seed)
            start_model = create_untrained_model(base_run.detector, base_run.preset)
        start_model.detector.to(self._device)
        return start_model

    def _load_start_model(self, run: Run, train_set: SceneSet) -> Model:
        if run.parent:
            return self.get_model(run.parent)
        start_model = self._load_initial_weights(run)
        with global_rng_lock:
            return configure_base_model(train_set.compute_class_infos(), start_model)

    def _train_model(self, run: Run) -> bytes:
        split = self._split_scenes(run)
        ancestors = run.lineage[1:]
        scan_count = len(split.train_set.scenes) + len(split.excluded_scan_names)
        initial_weights = "parent" if ancestors else "trained" if run.pretrained else "scratch"
        config = TrainingConfig(seed=run.seed, **run.settings).resolve_defaults(
            scan_count, initial_weights
        )
        replay_sets = [
            self._split_scenes(ancestor).train_set for ancestor in ancestors if run.replay
        ]
        start_model = self._load_start_model(run, split.train_set)
        start_time = time.monotonic()
        start_cpu_time = time.process_time()
        trainer = Trainer(
            start_model, split.train_set.compute_class_infos(), split.train_set, config, replay_sets
        )
        for _ in trainer.run_steps():
            pass
        minutes = (time.monotonic() - start_time) / 60
        print(f"{run.name}: {minutes:.1f} min", flush=True)
        cost_metrics = {
            "scans": scan_count,
            "steps": trainer.total_steps,
            "minutes": minutes,
            "core_minutes": (time.process_time() - start_cpu_time) / 60,  # includes concurrent runs
            "hardware": self._hardware,
        }
        return dump_model(trainer.model, config.model_dump(mode="json"), cost_metrics)

    def _evaluate_run(self, run: Run) -> bytes:
        model = self.get_model(run)
        split = self._split_scenes(run)
        lineage = []
        for version_number, ancestor in enumerate(run.lineage[:0:-1], 1):
            load_ancestor = partial(self.get_model, ancestor)
            lineage.insert(
                0,
                Ancestor(
                    version_number,
                    load_ancestor().class_names,
                    load_ancestor,
                    [self._split_scenes(ancestor).check_set],
                ),
            )
        test_set = self._get_scene_sets(run)[1].select_classes(model.class_names)
        result = {
            "classes": evaluate_model(model, test_set).model_dump()["classes"],
            "gate": run_gate(model, split.train_set, [split.check_set], lineage).reasons,
        }
        return json.dumps(result | read_manifest(self._get_model_file(run)).metrics).encode()

    def _get_or_create_file(self, file_name: str, create_content: Callable[[], bytes]) -> bytes:
        path = self._work_directory / file_name
        with self._locks[file_name]:
            if not path.exists():
                (temporary_path := self._work_directory / f"{file_name}.draft").write_bytes(
                    create_content()
                )
                temporary_path.replace(path)
        return path.read_bytes()

    def _get_model_file(self, run: Run) -> bytes:
        return self._get_or_create_file(f"{run.name}.safetensors", partial(self._train_model, run))

    def get_model(self, run: Run) -> Model:
        content = self._get_model_file(run)
        with global_rng_lock:  # weight initialisation draws from the RNG that other runs use
            return load_model(content, self._device)

    def is_finished(self, run: Run) -> bool:
        return any(
            (self._work_directory / f"{run.name}.{extension}").exists()
            for extension in ("json", "safetensors")
        )

    def get_result(self, run: Run) -> Result:
        return json.loads(
            self._get_or_create_file(f"{run.name}.json", partial(self._evaluate_run, run))
        )
