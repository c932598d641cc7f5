"""The promotion gate's rules: regression limits for old classes, minimum metrics for new ones."""

import math
from collections.abc import Iterator, Mapping, Sequence

from coteach3d.core.schemas.evaluation import ClassGateResult, ClassScore, GateReport

# Scales, tolerances, AP and recall are in percentage points. A metric over n boxes may drop by
# tolerance + noise_factor * NOISE_SCALE / √n, where NOISE_SCALE / √n approximates the sampling
# noise between two equally accurate models.
NOISE_SCALE = 30.0
CLASS_TOLERANCE = 5.0
CLASS_NOISE_FACTOR = 2.0
OVERALL_TOLERANCE = 2.0
OVERALL_NOISE_FACTOR = 1.0

# Limits for a new class.
MIN_NEW_CLASS_AP = 10.0
MIN_BOXES_FOR_CLASS_AP = 12  # classes with fewer boxes can also pass on their mean AP
MIN_TRAIN_RECALL = 20.0  # a small check set cannot show that a class reaches the default score
MAX_GT_BOXES_PER_TRUE_POSITIVE = 8
MAX_FALSE_PER_TRUE_POSITIVE = 3  # applied to the true positive count plus one


def _find_regressions(
    score_pairs: Sequence[tuple[ClassScore, ClassScore]], tolerance: float, noise_factor: float
) -> Iterator[str]:
    """Yield a reason per regressed metric, pooled over (baseline, candidate) `score_pairs`."""
    gt_count = sum(candidate.boxes for _, candidate in score_pairs)
    scores_by_model = list(zip(*score_pairs, strict=True))
    true_positive_counts = [sum(score.found for score in scores) for scores in scores_by_model]
    reported_counts = [
        sum(score.found + score.false for score in scores) for scores in scores_by_model
    ]
    # Metric name -> ([baseline value, candidate value], effective sample size).
    metrics = {
        # The mean AP of several classes has the noise of one class with this many boxes.
        "AP": (
            [sum(score.ap25 for score in scores) / len(scores) for scores in scores_by_model],
            len(score_pairs) ** 2 / sum(1 / candidate.boxes for _, candidate in score_pairs),
        ),
        "recall": ([100 * tp_count / gt_count for tp_count in true_positive_counts], gt_count),
        # Precision is 100 without detections; the recall check covers that case.
        "precision": (
            [
                100 * tp_count / reported_count if reported_count else 100
                for tp_count, reported_count in zip(
                    true_positive_counts, reported_counts, strict=True
                )
            ],
            max(1, min(reported_counts)),
        ),
    }
    for metric_name, ((baseline_value, candidate_value), sample_size) in metrics.items():
        max_drop = tolerance + noise_factor * NOISE_SCALE / math.sqrt(sample_size)
        if baseline_value - candidate_value > max_drop:
            yield f"{metric_name} fell from {baseline_value:.0f} to {candidate_value:.0f}"


def _check_new_class(
    score: ClassScore, train_score: ClassScore, rare_class_map: float
) -> str | None:
    """Return the reason why a new class fails, or None if it passes."""
    if train_score.recall < MIN_TRAIN_RECALL:
        return (
            f"it finds {train_score.found} of {train_score.boxes} boxes even in its training scans"
        )
    if score.ap25 < MIN_NEW_CLASS_AP and (
        score.boxes >= MIN_BOXES_FOR_CLASS_AP or rare_class_map < MIN_NEW_CLASS_AP
    ):
        return f"its AP is {score.ap25:.0f}"
    if score.found < score.boxes // MAX_GT_BOXES_PER_TRUE_POSITIVE:
        return f"it finds {score.found} of {score.boxes} boxes at the default score"
    if score.false > MAX_FALSE_PER_TRUE_POSITIVE * (score.found + 1):
        return f"it gives {score.false} false boxes for {score.found} true at the default score"
    return None


def _evaluate_class(
    score: ClassScore | None,
    baselines: dict[int, ClassScore],
    train_score: ClassScore | None,
    rare_class_map: float,
) -> ClassGateResult:
    """Gate one class: as new if it has a `train_score`, and otherwise against `baselines`."""
    if score is None:
        return ClassGateResult(outcome="no evidence", reason="no check set holds a box of it")
    if train_score:
        reason = _check_new_class(score, train_score, rare_class_map)
        return ClassGateResult(
            outcome="not learnt" if reason else "learnt", reason=reason, candidate=score
        )
    regressions = (
        f"{regression} since version {version}"
        for version, baseline in baselines.items()
        for regression in _find_regressions(
            [(baseline, score)], CLASS_TOLERANCE, CLASS_NOISE_FACTOR
        )
    )
    reason = next(regressions, None)
    return ClassGateResult(
        outcome="forgotten" if reason else "held", reason=reason, candidate=score, before=baselines
    )


def evaluate_gate(
    candidate_scores: Mapping[str, ClassScore | None],
    baseline_scores: Mapping[str, dict[int, ClassScore]],
    train_scores: Mapping[str, ClassScore],
) -> GateReport:
    """Apply the rules to `candidate_scores`, where a class without check boxes has None.

    `baseline_scores` holds the old classes' scores by version, and `train_scores` the new classes'
    scores on their training scans.
    """
    rare_class_aps = [
        score.ap25
        for class_name in train_scores
        if (score := candidate_scores[class_name]) and score.boxes < MIN_BOXES_FOR_CLASS_AP
    ]
    rare_class_map = sum(rare_class_aps) / max(1, len(rare_class_aps))
    results = {
        class_name: _evaluate_class(
            score, baseline_scores.get(class_name, {}), train_scores.get(class_name), rare_class_map
        )
        for class_name, score in candidate_scores.items()
    }
    reasons = [
        f"{class_name}: {result.outcome} ({result.reason})"
        for class_name, result in results.items()
        if result.reason
    ]
    for baseline_name, select_version in (("the parent", max), ("they were learnt", min)):
        score_pairs = [
            (result.before[select_version(result.before)], result.candidate)
            for result in results.values()
            if result.before and result.candidate
        ]
        regressions = _find_regressions(score_pairs, OVERALL_TOLERANCE, OVERALL_NOISE_FACTOR)
        if score_pairs and (regression := next(regressions, None)):
            reasons.insert(0, f"the old classes together: {regression} since {baseline_name}")
            break
    return GateReport(passed=not reasons, reasons=reasons, classes=results)
