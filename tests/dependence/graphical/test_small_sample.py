"""The predictive copula of a graph on few rows, and the block length of its bootstrap."""

import pickle

import numpy as np
import pytest
from scipy import signal, stats

import copula_ppl as cp
from copula_ppl.dependence.graphical._block_length import MIN_BLOCK_COUNT, choose_block_count

TASK_COUNT = 6
CORRELATION = np.where(np.eye(TASK_COUNT, dtype=bool), 1.0, 0.35)
NO_FEATURES = np.empty((1, 0))


def sample_scores(row_count, seed):
    return np.random.default_rng(seed).multivariate_normal(np.zeros(TASK_COUNT), CORRELATION, row_count)


def get_predictive_correlation(graph):
    return np.asarray(graph.get_predictive_model().copula(NO_FEATURES).correlation())[0]


def test_a_sum_has_its_true_variance_on_few_rows():
    graphs = [cp.StaticGraph(tails="gaussian").fit(None, sample_scores(25, seed)) for seed in range(30)]
    assert np.mean([graph.correlation_.sum() for graph in graphs]) < 0.8 * CORRELATION.sum()
    variance = np.mean([get_predictive_correlation(graph).sum() for graph in graphs])
    assert variance == pytest.approx(CORRELATION.sum(), rel=0.12)


def test_the_correction_does_not_depend_on_signs():
    signs = np.array([1, -1, 1, 1, -1, -1])
    original, negated = (
        get_predictive_correlation(cp.StaticGraph().fit(None, sample_scores(25, 0) * factor)) for factor in (1, signs)
    )
    np.testing.assert_allclose(negated, original * np.outer(signs, signs), atol=1e-6)


@pytest.mark.parametrize(
    ("graph", "row_count"),
    [
        (cp.StaticGraph(), 100),
        (cp.StaticGraph(0.2, tails="gaussian"), 20),
        (cp.StaticGraph(forbidden=[(0, 1)], tails="gaussian"), 20),
    ],
)
def test_many_rows_and_declared_structure_are_not_corrected(graph, row_count):
    assert graph.fit(None, sample_scores(row_count, 0)).get_predictive_model() is graph


@pytest.mark.slow
def test_predictions_use_the_corrected_copula_and_report_the_sparse_one(tmp_path):
    Y = sample_scores(20, 0)
    model = cp.MultiTaskCopula(cp.Linear("normal")).fit(None, Y)
    joint = model.predict_dist()
    np.testing.assert_array_equal(joint.precision(), model.dependence_.precision())
    df = 1 / (1 / model.dependence_.df_ + 1 / len(Y))
    t_values = stats.t(df).ppf(joint.marginal_cdf(Y))
    expected = stats.multivariate_t(shape=get_predictive_correlation(model.dependence_), df=df).logpdf(t_values)
    expected += (joint.marginal_log_prob(Y) - stats.t(df).logpdf(t_values)).sum(1)
    np.testing.assert_allclose(joint.log_prob(Y), expected, atol=1e-4)
    model.save(tmp_path / "model.copula")
    for restored in (cp.load(tmp_path / "model.copula"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(restored.predict_dist().log_prob(Y), joint.log_prob(Y))
    conditional = joint.condition({0: 1.0})
    assert np.isfinite([conditional.mean(), conditional.quantile(0.9), joint.mode()]).all()
    assert np.isfinite(conditional.precision()).all()


def test_blocks_lengthen_with_the_autocorrelation():
    def count_blocks(coefficient):
        scores = signal.lfilter([np.sqrt(1 - coefficient**2)], [1, -coefficient], sample_scores(2000, 0), axis=0)
        return choose_block_count(scores, np.linalg.inv(CORRELATION)[None], np.zeros(2000, int))

    assert count_blocks(0.0) == np.ceil(2000 ** (2 / 3))
    # Products of AR(1) series have the squared coefficient r, and the mean absolute lag 2 r / (1 - r^2).
    assert count_blocks(0.7) == pytest.approx(2000 * 0.03 * (1 - 0.49**2) / 0.98, rel=0.4)
    assert count_blocks(0.97) == MIN_BLOCK_COUNT
