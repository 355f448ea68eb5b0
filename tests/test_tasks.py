"""Losses, metrics and thresholds against scikit-learn."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import seeds
from sklearn import metrics as sk

from graphtrain.errors import InputError, RunError
from graphtrain.tasks import Task, summarise

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def task_of(classes):
    return Task("binary" if classes == 2 else "multiclass", ["y"], [str(i) for i in range(classes)])


@given(seed=seeds, classes=st.integers(2, 5), count=st.integers(2, 40), scale=st.sampled_from([0.1, 5]))
def test_scores_equal_scikit_learns(seed, classes, count, scale):
    random, task = np.random.default_rng(seed), task_of(classes)
    logits, targets = ((random.normal(size=(count, classes)) * scale).round(1), random.integers(classes, size=count))
    p = task.probabilities(logits)
    ranked = [c for c in ([1] if classes == 2 else range(classes)) if 0 < (targets == c).sum() < count]
    expected = {
        "loss": sk.log_loss(targets, p, labels=range(classes)),
        "accuracy": sk.accuracy_score(targets, p.argmax(1)),
        "balanced_accuracy": sk.balanced_accuracy_score(targets, p.argmax(1)),
        "f1_macro": sk.f1_score(targets, p.argmax(1), average="macro"),
        "auroc": np.mean([sk.roc_auc_score(targets == c, p[:, c]) for c in ranked]) if ranked else None,
        "average_precision": np.mean([sk.average_precision_score(targets == c, p[:, c]) for c in ranked])
        if ranked
        else None,
    }
    assert task.score(logits, targets) == pytest.approx(expected, abs=1e-6)


def test_multilabel_skips_missing_labels_and_undefined_tasks():
    task = Task("multilabel", ["mixed", "one class", "unlabelled"], ["0", "1"])
    targets = np.array([[1, 1, -1], [0, 1, -1], [-1, 1, -1], [1, -1, -1]])
    logits = np.array([[2.0, 1, 0], [1, 1, 0], [9, -1, 0], [-1, 0, 0]])
    scores, known = task.score(logits, targets), targets >= 0
    assert scores["auroc"] == 0.5
    assert scores["accuracy"] == pytest.approx((1 / 3 + 2 / 3) / 2)
    assert scores["loss"] == pytest.approx(sk.log_loss(targets[known], task.probabilities(logits)[known]))


def test_large_logits_do_not_tie_and_nan_is_not_scored():
    assert task_of(2).score(np.float32([[0, 20], [0, 30]]), np.array([0, 1]))["auroc"] == 1
    with pytest.raises(RunError, match="NaN"):
        task_of(2).score(np.float32([[0, np.nan]]), np.array([0]))


def test_class_weights_are_scikit_learns():
    from sklearn.utils import compute_sample_weight

    targets = np.array([0] * 7 + [1] * 2 + [2])
    assert task_of(3).balanced(targets).target_weights(targets) == pytest.approx(
        compute_sample_weight("balanced", targets)
    )


@given(seed=seeds, goal=st.sampled_from(["f1", "balanced_accuracy"]))
def test_no_threshold_beats_the_chosen_one(seed, goal):
    targets = np.arange(30) % 5 == 0
    logits = np.random.default_rng(seed).normal(size=(30, 2)) + np.outer(targets, [0, 1])
    task = task_of(2).with_thresholds(logits, targets.astype(int), goal)
    p, score = (task.probabilities(logits), {"f1": sk.f1_score, "balanced_accuracy": sk.balanced_accuracy_score}[goal])
    assert score(targets, task.decide(p)) == pytest.approx(max(score(targets, p[:, 1] >= cut) for cut in p[:, 1]))


@pytest.mark.parametrize(
    ("labels", "positive", "classes", "index"),
    [
        (["10", "9", "-1"], None, ["-1", "9", "10"], 1),
        (["yes", "no"], None, ["no", "yes"], 1),
        (["toxic", "safe"], "safe", ["safe", "toxic"], 0),
        (["1", "1.0", "0"], None, ["0", "1"], 1),
        (["007", "010"], None, ["007", "010"], 1),
    ],
)
def test_classes_are_as_the_user_wrote_them(labels, positive, classes, index):
    task = Task.infer(pl.DataFrame({"y": labels}), "auto", positive, "data")
    assert (task.classes, task.positive) == (classes, index)


@pytest.mark.parametrize(
    ("labels", "kind", "message"),
    [
        (["a", "a"], "auto", "single class"),
        (["0.5", "1.25", "3"], "auto", "real-valued"),
        (["a", "b", "c"], "binary", "takes two"),
    ],
)
def test_labels_that_cannot_be_classified(labels, kind, message):
    with pytest.raises(InputError, match=message):
        Task.infer(pl.DataFrame({"y": labels}), kind, None, "data")


def test_repeats_are_averaged_before_folds_and_an_undefined_fold_is_not_hidden():
    def scores(value, auroc=0.5):
        return dict.fromkeys(task_of(2).score(np.zeros((1, 2)), np.array([0])), value) | {"auroc": auroc}

    mean, deviation = summarise([[scores(0.2), scores(0.4)], [scores(0.7, None), scores(0.7, None)]])
    assert (mean["accuracy"], deviation["accuracy"]) == pytest.approx((0.5, np.std([0.3, 0.7], ddof=1)))
    assert mean["auroc"] is None
    assert summarise([[scores(0.2), scores(0.4)]])[1]["accuracy"] == pytest.approx(np.std([0.2, 0.4], ddof=1))
