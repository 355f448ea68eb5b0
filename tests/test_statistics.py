import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import seeds
from scipy import stats

from graphtrain.schema import METRICS
from graphtrain.statistics import Predicted, Sample, bootstrap_test, corrected_t_test, holm, weighted_score
from graphtrain.tasks import Task

BINARY = Task("binary", ["y"], ["0", "1"])
TASKS = [BINARY, Task("multiclass", ["y"], list("abc")), Task("multilabel", ["p", "q"], ["0", "1"])]


def predicted(task, logits, targets):
    probabilities = task.probabilities(logits)
    return Predicted(probabilities, task.decide(probabilities), targets)


def test_the_corrected_t_test_is_scipys_with_a_wider_variance():
    differences = np.array([0.02, 0.01, -0.01, 0.03, 0.02, 0.0, 0.04, 0.01, 0.02, 0.01])
    plain = stats.ttest_1samp(differences, 0)
    assert corrected_t_test(differences, 0) == pytest.approx(plain.pvalue)
    # Nadeau and Bengio's variance is the plain one times 1 + k * test / train.
    assert corrected_t_test(differences, 1 / 9) == pytest.approx(
        2 * stats.t.sf(plain.statistic / np.sqrt(1 + 10 / 9), 9)
    )
    assert (corrected_t_test(np.zeros(10), 0.1), corrected_t_test(np.full(3, 0.1), 0.5)) == (1, 0.25)


def test_holms_correction_by_hand():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.6]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.6])
    assert holm([0.6, 0.7]) == [1, 1]


@given(seed=seeds, task=st.sampled_from(TASKS), metric=st.sampled_from(METRICS[1:]), count=st.integers(2, 30))
def test_a_weighted_score_is_the_score_of_the_resample(seed, task, metric, count):
    random = np.random.default_rng(seed)
    logits = random.normal(size=(count, task.width)).round()
    targets = random.integers(-1, 2, size=(count, 2)) if task.multilabel else random.integers(task.width, size=count)
    drawn = random.integers(count, size=count)
    (found,) = weighted_score(
        task, metric, predicted(task, logits, targets), np.bincount(drawn, minlength=count)[None] * 1.0
    )
    expected = task.score(logits[drawn], targets[drawn])[metric]
    assert np.isnan(found) if expected is None else found == pytest.approx(expected, abs=1e-6)


def noisy_model(random, targets, skill, metric, difficulty=0):
    logits = np.stack(
        [np.zeros(len(targets)), (2 * targets - 1) * (skill + difficulty) + random.normal(size=len(targets))], axis=1
    )
    return Sample(BINARY, metric, [[predicted(BINARY, logits, targets)]], 0.1)


def test_intervals_match_scipys():
    random = np.random.default_rng(0)
    sample = noisy_model(random, np.arange(300) % 2, 0.5, "auroc")
    probabilities, _, targets = sample.folds[0][0]

    def area(scores, labels):
        return stats.mannwhitneyu(scores[labels == 1], scores[labels == 0]).statistic / (
            labels.sum() * (1 - labels).sum()
        )

    expected = stats.bootstrap(
        (probabilities[:, 1], targets), area, paired=True, method="percentile", n_resamples=1000, random_state=1
    )
    assert sample.interval() == pytest.approx(tuple(expected.confidence_interval), abs=0.01)
    # Wilson's interval for n right of n starts at n / (n + 1.96 ** 2).
    assert noisy_model(random, np.arange(20) % 2, 99, "accuracy").interval() == pytest.approx(
        (20 / 23.8415, 1), abs=1e-4
    )


@pytest.mark.parametrize("metric", ["accuracy", "auroc"])
def test_the_bootstrap_keeps_its_level_and_has_power(metric):
    random, targets = np.random.default_rng(0), np.arange(150) % 2

    def share_significant(skill, pairs):
        found = 0
        for _ in range(pairs):
            difficulty = random.normal(size=150)
            first, second = (
                noisy_model(random, targets, s, metric, difficulty).resampled(0, 300) for s in (0.7, skill)
            )
            found += bootstrap_test(first - second) < 0.05
        return found / pairs

    assert share_significant(0.7, 400) <= 0.07
    assert share_significant(1.7, 20) >= 0.9


def test_the_corrected_test_keeps_its_level_where_folds_overlap():
    """Two nearest-mean classifiers, each on its own equally good feature, under ten-fold validation."""
    random, targets, folds = np.random.default_rng(0), np.arange(200) % 2, np.arange(200) // 20
    p_values = []
    for _ in range(500):
        features, differences = random.normal(size=(200, 2)) + 0.3 * targets[:, None], []
        for fold in range(10):
            means = [features[(folds != fold) & (targets == c)].mean(axis=0) for c in (0, 1)]
            held = features[folds == fold]
            right = ((np.abs(held - means[1]) < np.abs(held - means[0])) == targets[folds == fold, None]).mean(axis=0)
            differences.append(right[0] - right[1])
        p_values.append([corrected_t_test(np.array(differences), ratio) for ratio in (1 / 9, 0)])
    corrected, plain = (np.array(p_values) < 0.05).mean(axis=0)
    assert corrected <= 0.05 < plain
