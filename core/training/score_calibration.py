"""Post-training logit bias for a new head: prior correction, and weak-label compensation."""

from coteach3d.core.data.scenes import SceneSet
from coteach3d.core.evaluation.evaluate import evaluate_model
from coteach3d.core.model.model import Model

# Per-class recall in percent, on the training set at the default score threshold.
MIN_TRAIN_RECALL = 50
MIN_WEAK_LABEL_RECALL = 30
WEAK_LABEL_ODDS_RATIOS = (1 / 2, 1 / 4)


def apply_prior_correction(model: Model, train_set: SceneSet, prior_odds_ratio: float) -> None:
    """Subtract log(`prior_odds_ratio`) from the newest head's quality logits, in place.

    If a class's recall on `train_set` falls below MIN_TRAIN_RECALL, try the square root of the
    ratio. If that also fails, apply no correction.
    """
    train_subset = train_set.sample_per_class()
    for odds_ratio in (prior_odds_ratio, prior_odds_ratio**0.5) if prior_odds_ratio > 1 else ():
        model.detector.set_prior_correction(odds_ratio)
        scores = evaluate_model(model, train_subset).classes.values()
        if all(score.recall >= MIN_TRAIN_RECALL for score in scores):
            return
        model.detector.set_prior_correction(1)


def raise_scores_for_weak_labels(model: Model, train_set: SceneSet) -> None:
    """Apply WEAK_LABEL_ODDS_RATIOS until recall on `train_set` reaches MIN_WEAK_LABEL_RECALL.

    Generated labels are incomplete and imprecise, which leaves a new head underconfident.
    """
    train_subset = train_set.sample_per_class()
    for odds_ratio in WEAK_LABEL_ODDS_RATIOS:
        scores = evaluate_model(model, train_subset).classes.values()
        if all(score.recall >= MIN_WEAK_LABEL_RECALL for score in scores):
            return
        model.detector.set_prior_correction(odds_ratio)
