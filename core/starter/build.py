"""Train the starter model on simulated rooms: `coteach3d train-starter`."""

import multiprocessing
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from coteach3d.core.data.scene_builder import SceneBuilder, load_scenes
from coteach3d.core.data.scenes import Scene, SceneSet, memory_map_scenes
from coteach3d.core.evaluation.evaluate import evaluate_model
from coteach3d.core.io.types import LabelledScan
from coteach3d.core.model.factory import create_untrained_model
from coteach3d.core.model.serialization import dump_model
from coteach3d.core.preprocessing.clouds import PreprocessingConfig
from coteach3d.core.schemas.choices import Preset
from coteach3d.core.simulation import furniture, random_shapes, scanner
from coteach3d.core.starter.refiner import pretrain_refiner
from coteach3d.core.training.config import AugmentationConfig, TrainingConfig
from coteach3d.core.training.trainer import Trainer, global_rng_lock

# Absent from all of the starter's rooms, so that they are unseen classes for incremental training.
HELD_OUT_CLASSES = ("piano", "plant", "kettle")
STARTER_CLASSES = [name for name in furniture.CLASSES if name not in HELD_OUT_CLASSES]
DEFAULT_STEPS = 16_000
BATCH_SIZE = 8
TRAINING_SCAN_COUNT = 6000
CHECK_SCAN_COUNT = 140
# Large seeds, to avoid those of users' simulated datasets.
TRAINING_SEED = 1_000_000
CHECK_SEED = 1_000_001
CHECKPOINT_INTERVAL_STEPS = 500


def simulate_check_scans(class_names: Sequence[str] = STARTER_CLASSES) -> Iterator[LabelledScan]:
    """Return the scans of the starter's check set."""
    return scanner.simulate_scans(CHECK_SCAN_COUNT, CHECK_SEED, class_names)


def _simulate_train_scene(
    class_names: Sequence[str], preprocessing: PreprocessingConfig, index: int
) -> Scene:
    """Simulate scene `index`. Every third is aimed at a random shape, the rest at `class_names`."""
    all_names = [*class_names, *random_shapes.CLASSES]
    target_classes = class_names if index % 3 else random_shapes.CLASSES
    target_class = target_classes[index // 3 % len(target_classes)]
    scan = scanner.simulate_scan(target_class, all_names, TRAINING_SEED, index)
    scene = SceneBuilder(all_names, preprocessing, training=True).build_scene(scan)
    # With thousands of scans, 2 * preprocessing.points per scan is sufficient.
    points = scene.cloud.points[: 2 * preprocessing.points]
    return replace(scene, cloud=replace(scene.cloud, points=points))


def simulate_train_set(
    class_names: Sequence[str], preprocessing: PreprocessingConfig, scan_count: int
) -> SceneSet:
    """Simulate `scan_count` rooms of `class_names` and random shapes, in a process pool."""
    spawn_context = multiprocessing.get_context("spawn")
    process_count = torch.get_num_threads()
    simulate_scene = partial(_simulate_train_scene, class_names, preprocessing)
    with ProcessPoolExecutor(process_count, spawn_context, torch.set_num_threads, (1,)) as pool:
        scenes = pool.map(simulate_scene, range(scan_count), chunksize=16)
        return SceneSet([*class_names, *random_shapes.CLASSES], memory_map_scenes(scenes))


def train_starter(
    output_path: Path,
    device: torch.device,
    steps: int = DEFAULT_STEPS,
    excluded_classes: Collection[str] = (),
    preset: Preset = "small",
) -> Iterator[int]:
    """Train a starter, yielding the count of completed steps, then write it to `output_path`.

    No simulated room contains `excluded_classes`. Resumes from a checkpoint beside `output_path`.
    """
    class_names = [name for name in STARTER_CLASSES if name not in excluded_classes]
    config = TrainingConfig(
        steps=steps,
        batch_size=BATCH_SIZE,
        balance=0,
        augmentation=AugmentationConfig(rotation_degrees=180),
    )
    with global_rng_lock:
        torch.default_generator.manual_seed(config.seed)
        initial_model = create_untrained_model("votenet", preset)
    initial_model.detector.to(device)
    scan_count = min(TRAINING_SCAN_COUNT, steps * BATCH_SIZE)
    train_set = simulate_train_set(class_names, initial_model.preprocessing, scan_count)
    trainer = Trainer(initial_model, train_set.compute_class_infos(), train_set, config)
    checkpoint_path = output_path.with_suffix(".checkpoint")
    if checkpoint_path.exists():
        trainer.load_checkpoint(checkpoint_path.read_bytes())
    for _ in trainer.run_steps():
        if trainer.step % CHECKPOINT_INTERVAL_STEPS == 0:
            temporary_path = output_path.with_suffix(".draft")
            temporary_path.write_bytes(trainer.dump_checkpoint())
            temporary_path.replace(checkpoint_path)
        yield trainer.step
    model = pretrain_refiner(trainer.model.copy_without_classes(random_shapes.CLASSES), steps)
    check_set, _ = load_scenes(
        simulate_check_scans(class_names), class_names, model.preprocessing, training=False
    )
    metrics = {"check_set": evaluate_model(model, check_set).model_dump()}
    output_path.write_bytes(dump_model(model, trainer.config.model_dump(mode="json"), metrics))
    checkpoint_path.unlink(missing_ok=True)
