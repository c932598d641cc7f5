"""The data sources of a training run: the training set, replay sets and rehearsal rooms.

Training scans are selected because they contain the new classes, which inflates those classes'
prior. Simulated rehearsal rooms supply negative examples for a new head.
"""

from collections.abc import Sequence
from functools import lru_cache

from coteach3d.core.data.scene_builder import SceneBuilder
from coteach3d.core.data.scenes import SceneSet
from coteach3d.core.detectors.protocol import ClassInfo
from coteach3d.core.io.labels.schema import get_class_key
from coteach3d.core.model.model import Model
from coteach3d.core.preprocessing.clouds import PreprocessingConfig
from coteach3d.core.simulation import furniture, random_shapes, scanner
from coteach3d.core.training.config import TrainingConfig
from coteach3d.core.training.sampler import DataSource

MAX_REHEARSAL_ROOMS = 192
REHEARSAL_SEED = 1_000_002
BACKGROUND_WEIGHT = 2


@lru_cache(4)
def _simulate_rooms(
    class_names: tuple[str, ...], preprocessing: PreprocessingConfig, room_count: int
) -> SceneSet:
    builder = SceneBuilder(class_names, preprocessing, training=True)
    scan_target_classes = [*class_names, *class_names, *class_names, *random_shapes.CLASSES[1::3]]
    scans = scanner.simulate_scans(
        room_count, REHEARSAL_SEED, [*class_names, *random_shapes.CLASSES], scan_target_classes
    )
    return SceneSet(class_names, [builder.build_scene(scan) for scan in scans])


def build_rehearsal_set(
    parent: Model, target_classes: Sequence[ClassInfo], max_room_count: int
) -> SceneSet:
    """Simulate rooms of random shapes and of `parent`'s furniture, without `target_classes`."""
    target_names = [class_info.name for class_info in target_classes]
    old_keys = set(map(get_class_key, parent.class_names)) - set(map(get_class_key, target_names))
    old_names = tuple(name for name in furniture.CLASSES if name in old_keys)
    room_count = min(MAX_REHEARSAL_ROOMS, max_room_count)
    rooms = _simulate_rooms(old_names, parent.preprocessing, room_count)
    return SceneSet([*old_names, *target_names], rooms.scenes)


def build_data_mixture(
    parent: Model,
    target_classes: Sequence[ClassInfo],
    train_set: SceneSet,
    replay_sets: Sequence[SceneSet],
    config: TrainingConfig,
) -> tuple[list[DataSource], float]:
    """Return the sampler's data sources and the prior odds ratio.

    The ratio is the frequency of `target_classes` in `train_set` over `config.prevalence`.
    """
    sources = [
        DataSource([train_set], 1, background_weight=1),
        DataSource(replay_sets, config.replay_share, background_weight=0),
    ]
    if config.method != "branch" or not parent.classes:
        return sources, 1
    scenes = train_set.relabel_scenes([class_info.name for class_info in target_classes])
    occurrence_count = sum(len(set(scene.labels.tolist())) for scene in scenes)
    class_frequency = occurrence_count / (len(scenes) * len(target_classes))
    prior_odds_ratio = max(1, class_frequency / config.prevalence)
    rehearsal_fraction = config.rehearsal_share * (1 - 1 / prior_odds_ratio)
    sample_count = round(rehearsal_fraction * config.batch_size) * (config.steps or 0)
    # Indoor rooms are not useful negatives for a model of outdoor sweeps, which has a range.
    if sample_count and not parent.preprocessing.range:
        rehearsal_set = build_rehearsal_set(parent, target_classes, sample_count)
        sources.append(DataSource([rehearsal_set], rehearsal_fraction, BACKGROUND_WEIGHT))
    return sources, prior_odds_ratio
