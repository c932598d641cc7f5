"""The runs of each accuracy table, in order of priority."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

from coteach3d.core.model.factory import DETECTOR_CLASSES_BY_NAME
from coteach3d.core.schemas.choices import DetectorName
from study.runner import Run

BASE_CLASSES = ("bathtub", "bed", "bookshelf", "chair", "desk")
NEW_CLASSES = ("dresser", "night_stand", "sofa", "table", "toilet")
ALL_CLASSES = BASE_CLASSES + NEW_CLASSES
SEEDS = (0, 1, 2)

RunTable = dict[str, list[Run]]  # a row's runs are averaged


def build_run_chain(
    stage_sizes: Sequence[int], seed: int = 0, pretrained: bool = True, **increment_fields: Any
) -> Run:
    """Build the last run of `stage_sizes`: (5, 3, 2) is a five-class base and two increments."""
    stage_boundaries = [
        sum(stage_sizes[:stage_count]) for stage_count in range(len(stage_sizes) + 1)
    ]
    base_classes, *increments = (
        ALL_CLASSES[start:end] for start, end in pairwise(stage_boundaries)
    )
    return reduce(
        lambda run, classes: run.add_increment(classes, **increment_fields),
        increments,
        Run(base_classes, seed, pretrained=pretrained),
    )


def _get_method_fields(method_name: str, **settings: Any) -> dict[str, Any]:
    return {"variant": method_name, "settings": {"method": method_name, **settings}}


MAIN_RUNS: RunTable = {
    "9+1": [build_run_chain((9, 1), seed) for seed in SEEDS],
    "5+5": [build_run_chain((5, 5), seed) for seed in SEEDS],
    "joint": [build_run_chain((10,), seed) for seed in SEEDS],
    "7+3": [build_run_chain((7, 3))],
    "5+1+1+1+1+1": [build_run_chain((5, 1, 1, 1, 1, 1))],
    "5+3+2": [build_run_chain((5, 3, 2))],
}
OTHER_RUNS: RunTable = {
    "joint, from scratch": [build_run_chain((10,), pretrained=False)],
    "5+5, from scratch": [build_run_chain((5, 5), pretrained=False)],
    "9+1, from scratch": [build_run_chain((9, 1), pretrained=False)],
    "9+1, sdcot++": [build_run_chain((9, 1), **_get_method_fields("sdcot++"))],
    "5+5, sdcot++": [build_run_chain((5, 5), **_get_method_fields("sdcot++"))],
    "5+5, finetune": [build_run_chain((5, 5), **_get_method_fields("finetune"))],
    "9+1, replay": [build_run_chain((9, 1), replay=True)],
    "5+5, replay": [build_run_chain((5, 5), replay=True)],
}
FEW_SCAN_RUNS: RunTable = {
    f"{scan_count} scans": [
        Run(BASE_CLASSES).add_increment([class_name], max_scans=scan_count)
        for class_name in NEW_CLASSES
    ]
    for scan_count in (5, 10, 20)
}
PAPER_PRESET_RUNS: RunTable = {
    "joint, paper preset, from scratch": [Run(ALL_CLASSES, pretrained=False, preset="paper")]
}


def _build_method_comparison(detector: DetectorName) -> RunTable:
    """Compare methods at equal step counts, from scratch since only VoteNet has a starter."""
    base_run = Run(
        BASE_CLASSES, pretrained=False, detector=detector, variant="3000", settings={"steps": 3000}
    )
    return {
        f"{detector}, {method}": [
            base_run.add_increment(NEW_CLASSES, **_get_method_fields(method, steps=1000))
        ]
        for method in ("branch", "sdcot++", "finetune")
    }


RUN_TABLES_BY_DETECTOR = {
    detector: _build_method_comparison(detector) for detector in DETECTOR_CLASSES_BY_NAME
}

_SETTINGS_BY_ABLATION: dict[str, dict[str, Any]] = {
    "sdcot++": {},
    "no distillation": {"distillation": {"weight": 0}},
    "no consistency": {"consistency": {"weight": 0}},
    **{
        f"{teacher} teacher's labels only": {"pseudo_labels": {"teachers": teacher}}
        for teacher in ("static", "dynamic")
    },
    **{
        f"calibration {calibration}": {"pseudo_labels": {"calibration": calibration}}
        for calibration in ("off", "inverse")
    },
    **{
        f"distil class and {' and '.join(extra_targets)}": {
            "distillation": {"targets": dict.fromkeys(("class", *extra_targets), 1)}
        }
        for extra_targets in (("center",), ("size",), ("center", "size"))
    },
    **{
        f"objectness over {min_objectness}": {"pseudo_labels": {"objectness": min_objectness}}
        for min_objectness in (0.8, 0.85, 0.9)
    },
    "branch": {"method": "branch"},
}
ABLATION_RUNS: RunTable = {
    variant_name: [
        Run(BASE_CLASSES, dataset="simulated").add_increment(
            NEW_CLASSES,
            variant=variant_name,
            settings={"method": "sdcot++", "steps": 400} | settings,
        )
    ]
    for variant_name, settings in _SETTINGS_BY_ABLATION.items()
}

# Each new class twice, from 10 to 40 scans, by the default method and by two that tend to forget.
GATE_RUNS: RunTable = {
    method: [
        Run(BASE_CLASSES).add_increment(
            [NEW_CLASSES[seed % 5]],
            seed=seed + 10,
            max_scans=(10, 20, 30, 40)[seed % 4],
            **_get_method_fields(method, steps=None if method == "branch" else 200),
        )
        for seed in range(10)
    ]
    for method in ("branch", "finetune", "sdcot++")
}
