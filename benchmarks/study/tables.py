"""Result tables of the accuracy study. A row with an unfinished run is omitted."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from study.plan import MAIN_RUNS, RunTable
from study.runner import ExperimentRunner, Run
from timing.clock import print_table

# Retention is the base classes' mAP after an increment, divided by their mAP before it.
FORGETTING_RETENTION = 0.9
MIN_GOOD_RETENTION = 0.97
MIN_GOOD_NEW_AP = 20


def _filter_finished_rows(
    runner: ExperimentRunner, run_table: RunTable
) -> Iterator[tuple[str, list[Run]]]:
    return (
        (row_title, runs)
        for row_title, runs in run_table.items()
        if all(map(runner.is_finished, runs))
    )


def _compute_mean_ap(
    runner: ExperimentRunner, run: Run, class_names: Sequence[str], metric: str = "ap25"
) -> float:
    scores_by_class = runner.get_result(run)["classes"]
    return fmean(
        scores_by_class[class_name][metric]
        for class_name in class_names
        if class_name in scores_by_class
    )


def _get_increment_classes(run: Run) -> list[str]:
    return [class_name for stage in run.lineage[:-1] for class_name in stage.classes]


def _format_precision_recall(
    runner: ExperimentRunner, runs: Sequence[Run], classes_per_run: Sequence[Sequence[str]]
) -> str:
    scores = [
        runner.get_result(run)["classes"][class_name]
        for run, run_classes in zip(runs, classes_per_run, strict=True)
        for class_name in run_classes
    ]
    true_positives, false_positives, gt_count = (
        sum(score[count_key] for score in scores) for count_key in ("found", "false", "boxes")
    )
    if not scores:
        return ""
    precision = 100 * true_positives / max(1, true_positives + false_positives)
    return f"{precision:.0f}/{100 * true_positives / gt_count:.0f}"


def _build_row(
    runner: ExperimentRunner, row_title: str, runs: list[Run], joint_runs: Sequence[Run]
) -> list[object]:
    base_classes = [run.lineage[-1].classes for run in runs]
    new_classes = [_get_increment_classes(run) for run in runs]
    all_classes = [
        [*old_names, *new_names]
        for old_names, new_names in zip(base_classes, new_classes, strict=True)
    ]

    def compute_map(
        classes_per_run: Sequence[Sequence[str]],
        scored_runs: Sequence[Run] = runs,
        metric: str = "ap25",
    ) -> float:
        return fmean(
            _compute_mean_ap(runner, run, run_classes, metric)
            for run, run_classes in zip(scored_runs, classes_per_run, strict=True)
        )

    def format_against_joint(classes_per_run: Sequence[Sequence[str]]) -> str:
        if not (joint_runs and new_classes[0] and runs[0].lineage[-1].pretrained):
            return f"{compute_map(classes_per_run):.1f}"
        joint_map = fmean(
            compute_map(classes_per_run, [joint_run] * len(runs)) for joint_run in joint_runs
        )
        return (
            f"{compute_map(classes_per_run):.1f} ({compute_map(classes_per_run) / joint_map:.0%})"
        )

    base_map = compute_map(base_classes, [run.lineage[-1] for run in runs])
    retained_map = compute_map(base_classes)
    results = [runner.get_result(run) for run in runs]
    sorted_maps = sorted(
        _compute_mean_ap(runner, run, run_classes)
        for run, run_classes in zip(runs, all_classes, strict=True)
    )
    return [
        row_title,
        f"{base_map:.1f} → {retained_map:.1f} ({retained_map / base_map:.0%})"
        if new_classes[0]
        else "",
        format_against_joint(new_classes) if new_classes[0] else "",
        format_against_joint(all_classes),
        f"{sorted_maps[0]:.1f} to {sorted_maps[-1]:.1f}" if runs[1:] else "",
        f"{compute_map(all_classes, metric='ap50'):.1f}",
        " and ".join(
            filter(
                None,
                (
                    _format_precision_recall(runner, runs, base_classes),
                    _format_precision_recall(runner, runs, new_classes),
                ),
            )
        ),
        len(runs),
        " + ".join(f"{runner.get_result(stage)['steps']:,}" for stage in runs[0].lineage[::-1]),
        f"{fmean(result['minutes'] for result in results):.1f}",
        " + ".join(
            f"{runner.get_result(stage)['core_minutes']:.1f}" for stage in runs[0].lineage[::-1]
        ),
    ]


def print_accuracy(
    runner: ExperimentRunner, title: str, run_table: RunTable, against_joint: bool
) -> None:
    joint_runs = (
        dict(_filter_finished_rows(runner, MAIN_RUNS)).get("joint", []) if against_joint else []
    )
    finished_rows = dict(_filter_finished_rows(runner, run_table))
    columns = ["Run", "Old (kept)", "New (of joint)", "All (of joint)", "Range", "All, IoU 0.5"]
    columns += [
        "Precision/recall, old and new",
        "Runs",
        "Steps",
        "Minutes, last stage",
        "Core-minutes",
    ]
    print_table(
        title,
        columns,
        (
            _build_row(runner, row_title, runs, joint_runs)
            for row_title, runs in finished_rows.items()
        ),
    )
    for hardware in {
        runner.get_result(run)["hardware"] for runs in finished_rows.values() for run in runs
    }:
        print(hardware)


def print_gate(runner: ExperimentRunner, run_table: RunTable) -> None:
    """Print the gate's decisions by each run's outcome on the test set, unseen by the gate."""

    def classify_run(run: Run) -> str:
        assert run.parent
        retention = _compute_mean_ap(runner, run, run.parent.classes) / _compute_mean_ap(
            runner, run.parent, run.parent.classes
        )
        if retention < FORGETTING_RETENTION:
            return "forgot"
        return (
            "good"
            if retention >= MIN_GOOD_RETENTION
            and _compute_mean_ap(runner, run, run.classes) >= MIN_GOOD_NEW_AP
            else "neither"
        )

    def build_gate_row(method: str, runs: list[Run]) -> list[object]:
        groups = (
            [run for run in runs if classify_run(run) == outcome]
            for outcome in ("good", "forgot", "neither")
        )
        return [
            method,
            *(
                f"{sum(not runner.get_result(run)['gate'] for run in group)} of {len(group)}"
                for group in groups
            ),
        ]

    columns = ["Method", "Good", "Forgot", "Neither"]
    print_table(
        "Jobs that the gate promoted",
        columns,
        (build_gate_row(method, runs) for method, runs in _filter_finished_rows(runner, run_table)),
    )
