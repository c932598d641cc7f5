"""Pretrain the starter's box refiner in simulation, and fine-tune it for each base model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from coteach3d.core.data.scene_builder import SceneBuilder
from coteach3d.core.data.scenes import Scene, SceneSet
from coteach3d.core.detectors.box_refiner import BoxRefiner
from coteach3d.core.geometry.cameras import Camera
from coteach3d.core.model.model import Model
from coteach3d.core.model.serialization import load_model
from coteach3d.core.preprocessing.clouds import PreprocessingConfig
from coteach3d.core.simulation import random_shapes, scanner
from coteach3d.core.simulation.rgbd_frames import simulate_rgbd_frame
from coteach3d.core.starter import read_starter_file
from coteach3d.core.training.config import TrainingConfig
from coteach3d.core.training.trainer import global_rng_lock
from coteach3d.core.weak_labels.refiner.dataset import RefinerDataset, build_refiner_dataset
from coteach3d.core.weak_labels.refiner.train import train_refiner

CPU = torch.device("cpu")
# Absent from pretraining, so that the shipped refiner is benchmarked on unseen classes.
EXCLUDED_CLASSES = ("dresser", "night_stand", "sofa", "table", "toilet")
MAX_PRETRAIN_SCANS = 1200
PRETRAIN_SEED = 1_000_003
MAX_PRETRAIN_STEPS = 3000
PRETRAIN_LEARNING_RATE = 6e-3

MAX_FINETUNE_SCANS = 400
MAX_FINETUNE_STEPS = 300
FINETUNE_LEARNING_RATE = 1.5e-3
DETECTOR_STEPS_PER_REFINER_STEP = 5
# Interpolates from the initial to the fine-tuned weights. At 1, boxes overfit the base's classes.
FINETUNE_BLEND_WEIGHT = 0.3


def _simulate_refiner_dataset(
    class_names: Sequence[str], preprocessing: PreprocessingConfig, scan_count: int
) -> RefinerDataset:
    """Simulate RGB-D frames with cameras; every fifth sample is a scan with a virtual camera."""
    furniture_names = [name for name in class_names if name not in EXCLUDED_CLASSES]
    all_names = [*furniture_names, *random_shapes.CLASSES]
    builder = SceneBuilder(all_names, preprocessing, training=True)

    def simulate_view(index: int) -> tuple[Scene, Camera | None]:
        target_classes = furniture_names if furniture_names and index % 4 else random_shapes.CLASSES
        arguments = (
            target_classes[index // 4 % len(target_classes)],
            all_names,
            PRETRAIN_SEED,
            index,
        )
        if index % 5 == 0:
            return builder.build_scene(scanner.simulate_scan(*arguments)), None
        rgbd_frame = simulate_rgbd_frame(*arguments)
        return builder.build_scene(rgbd_frame.labelled_scan), rgbd_frame.camera

    views = map(simulate_view, range(scan_count))
    voxel_size = preprocessing.voxel_mm / 1000
    dataset = build_refiner_dataset(views, voxel_size, fully_labelled=True, seed=0)
    assert dataset
    return dataset


def pretrain_refiner(model: Model, steps: int) -> Model:
    """Return `model` with a refiner trained from scratch for min(`steps`, MAX_PRETRAIN_STEPS)."""
    steps = min(steps, MAX_PRETRAIN_STEPS)
    with global_rng_lock:
        torch.default_generator.manual_seed(0)
        refiner = BoxRefiner()
    scan_count = min(MAX_PRETRAIN_SCANS, 4 * steps)
    dataset = _simulate_refiner_dataset(model.class_names, model.preprocessing, scan_count)
    train_refiner(refiner, dataset, steps, PRETRAIN_LEARNING_RATE, seed=0)
    return replace(model, refiner=refiner.state_dict())


def load_refiner(model: Model) -> BoxRefiner:
    """Return the refiner of `model`, or the starter's if `model` has none."""
    return BoxRefiner.from_state_dict(model.refiner or load_model(read_starter_file(), CPU).refiner)


def finetune_refiner(
    base_model: Model,
    initial_model: Model,
    train_set: SceneSet,
    config: TrainingConfig,
    cameras_by_scan: Mapping[str, Sequence[Camera]],
) -> Model:
    """Return `base_model` with the refiner of `initial_model`, fine-tuned on `train_set`.

    A scene that is absent from `cameras_by_scan`, such as a tile, gets a virtual camera.
    """
    refiner = load_refiner(initial_model)
    initial_state = load_refiner(initial_model).state_dict()
    if steps := min(MAX_FINETUNE_STEPS, (config.steps or 0) // DETECTOR_STEPS_PER_REFINER_STEP):
        rng = np.random.default_rng([config.seed, 5])
        scenes = [scene for scene in train_set.scenes if len(scene.labels)]
        view_count = MAX_FINETUNE_SCANS * steps // MAX_FINETUNE_STEPS
        views = []
        for index in np.resize(rng.permutation(len(scenes)), view_count):
            cameras = cameras_by_scan.get(scenes[index].name)
            camera = cameras[int(rng.integers(len(cameras)))] if cameras else None
            views.append((scenes[index], camera))
        voxel_size = base_model.preprocessing.voxel_mm / 1000
        dataset = build_refiner_dataset(views, voxel_size, fully_labelled=False, seed=config.seed)
        if dataset:
            train_refiner(refiner, dataset, steps, FINETUNE_LEARNING_RATE, config.seed)
    blended_state = {
        weight_name: initial_state[weight_name].lerp(tensor, FINETUNE_BLEND_WEIGHT)
        for weight_name, tensor in refiner.state_dict().items()
    }
    return replace(base_model, refiner=blended_state)
