"""Predictions with bounds, outer tails and interior atoms, against CDFs and simulations written with SciPy."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

from copula_ppl.distributions import Bounded, BoundedCount, JohnsonSU, quantile
from copula_ppl.marginals._predictive import Outputs
from copula_ppl.marginals.mixture._model import StackedMixture
from copula_ppl.prediction._averaged import create_joint_distribution

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SHIFTS = np.array([-0.3, 0.4])
CORRELATION = np.array([[1, 0.6], [0.6, 1]])
ATOMS = np.array([0.0, 2.5])
LOGITS = np.array([-1.5, -0.7])
ATOM_MASSES = special.softmax([0, *LOGITS])[1:] * (1 - 2e-6)
LINKED_GRID = np.linspace(-20, 20, 40_001)


def create_outputs_with_atoms(X):
    location = numpyro.sample("shift", dist.Normal()) + X
    logits = np.stack([LOGITS, np.full(2, -np.inf)])
    return [Outputs((0, 1), Bounded(dist.Normal(location), 0, 6, 1.0, 2.0, ATOMS, logits))]


def compute_link(y):
    return y + np.log(np.expm1(-y) / np.expm1(y - 6))


@dataclass
class ReferenceMarginal:
    """A marginal on (0, 6) as a mixture over the `base` of each draw, with `link_scale` 1 and `tail_scale` 2."""

    base: object
    atom_masses: np.ndarray

    @property
    def body_mass(self):
        return 1 - 2e-6 - self.atom_masses.sum()

    @np.errstate(all="ignore")
    def compute_cdf(self, y):
        y = np.asarray(y, float)[..., None]
        body = self.base.cdf(np.where(y <= 0, -np.inf, np.where(y >= 6, np.inf, compute_link(y)))).mean(-1)
        outer_tail_cdf = stats.lomax.sf(-y, 3, scale=2) + stats.lomax.cdf(y - 6, 3, scale=2)
        return self.body_mass * body + (y >= ATOMS) @ self.atom_masses + 1e-6 * outer_tail_cdf[..., 0]

    def compute_density(self, y):
        y = np.asarray(y, float)[..., None]
        return self.body_mass * (self.base.pdf(compute_link(y)) * (1 + 1 / np.expm1(y) + 1 / np.expm1(6 - y))).mean(-1)

    def compute_quantile(self, level):
        grid = np.logaddexp(0, LINKED_GRID) - np.logaddexp(0, LINKED_GRID - 6)
        grid = np.sort(np.concatenate([grid, ATOMS, np.nextafter(ATOMS, -1)]))
        y = np.interp(level, self.compute_cdf(grid), grid)
        return np.where(np.abs(y - 2.5) < 1e-12, 2.5, np.where(y < 1e-300, 0, y))


def build_references(location, shifts=SHIFTS):
    return [ReferenceMarginal(stats.norm(location + shifts), masses) for masses in (ATOM_MASSES, np.zeros(2))]


def simulate_outputs(references, sample_count):
    z = np.random.default_rng(0).multivariate_normal([0, 0], CORRELATION, sample_count)
    return np.column_stack(
        [reference.compute_quantile(special.ndtr(z[:, task])) for task, reference in enumerate(references)]
    )


def compute_joint_log_density(references, y):
    """Return the log density where neither task is on an atom."""
    z = np.stack([special.ndtri(reference.compute_cdf(y[task])) for task, reference in enumerate(references)], -1)
    marginals = sum(np.log(reference.compute_density(y[task])) for task, reference in enumerate(references))
    return stats.multivariate_normal(cov=CORRELATION).logpdf(z) - stats.norm.logpdf(z).sum(-1) + marginals


def assert_is_quantile(reference, y, level, **tolerance):
    assert_allclose(np.minimum(reference.compute_cdf(y + 2e-13 * np.abs(y)), level), level, **tolerance)
    assert_allclose(np.maximum(reference.compute_cdf(y - 2e-13 * np.abs(y) - 1e-249), level), level, **tolerance)


def assert_matches_simulation(joint, expected):
    samples = joint.sample(20_000, random_state=0)[:, 0]
    point = np.array([2.5, 2.0])
    assert_allclose(samples.mean(0), expected.mean(0), atol=0.035)
    assert_allclose((samples[:, :1] == ATOMS).mean(0), (expected[:, :1] == ATOMS).mean(0), atol=0.015)
    assert_allclose(joint.mean()[0], expected.mean(0), atol=0.02)
    assert_allclose(joint.marginal_cdf(point)[0], (expected <= point).mean(0), atol=0.01)
    assert_allclose(joint.probability(upper=point), (expected <= point).all(1).mean(), atol=0.01)
    levels = [0.05, 0.55, 0.95]
    quantiles = joint.quantile(levels)[:, 0]
    assert_allclose(quantiles, np.quantile(expected, levels, axis=0), atol=0.04)
    assert_array_equal(quantiles[:, :1] == ATOMS, np.quantile(expected[:, :1], levels, axis=0) == ATOMS)


@pytest.fixture(scope="module")
def build_joint(build_distribution):
    return lambda locations: build_distribution(create_outputs_with_atoms, {"shift": SHIFTS}, CORRELATION, locations)


@pytest.fixture(scope="module")
def simulation():
    return simulate_outputs(build_references(2.0), 600_000)


def test_quantiles_and_the_table_invert_the_cdf_even_where_the_body_rounds_to_a_bound(build_joint):
    locations = [2.0, -40.0, 6.0, 35.0, 37.5, 90.0, -900.0]
    joint = build_joint(locations)
    levels = np.array([1e-12, 9e-7, 1.1e-6, 0.05, 0.3, 0.6, 0.99, 1 - 1e-7])
    quantiles = joint.quantile(levels)
    z = np.linspace(-6, 6, 601)
    _, marginals, table, _ = next(joint._iterate_blocks(""))
    values = table.compute_values(marginals, np.tile(z, (len(locations), 2, 1)))
    for row, location in enumerate(locations):
        for task, reference in enumerate(build_references(location)):
            if location > -900:  # There the body is below the smallest float.
                assert_is_quantile(reference, quantiles[:, row, task], levels, rtol=1e-9)
            assert_is_quantile(reference, values[row, task], special.ndtr(z), atol=2e-4)
    assert_array_equal(values[:, 0] == 0, np.tile((z > -4.7534) & (special.ndtr(z) < ATOM_MASSES[0]), (7, 1)))
    assert not np.isin(values[:, 1], [0, 6]).any()
    assert_array_equal(joint.quantile([0, 1])[:, 0, 0], [-np.inf, np.inf])


def test_log_prob_is_a_density_in_the_body_and_a_mass_at_an_atom(build_joint):
    references = build_references(2.0)
    score = special.ndtri(references[1].compute_cdf(1.0))
    interval = special.ndtri(references[0].compute_cdf(2.5) - [ATOM_MASSES[1], 0])
    atom_log_prob = np.log(np.diff(stats.norm(0.6 * score, 0.8).cdf(interval))[0] * references[1].compute_density(1.0))
    tail_log_prob = np.log(1e-6 * stats.lomax.pdf(3, 3, scale=2))
    expected = [compute_joint_log_density(references, [3.0, 1.0]), atom_log_prob, tail_log_prob]
    assert_allclose(build_joint([2.0]).log_prob([[3, 1], [2.5, 1], [9, np.nan]]), expected, rtol=1e-8)


@pytest.mark.parametrize(
    ("condition", "select_samples"),
    [
        ({}, lambda y: np.ones(len(y), bool)),
        ({"Y_partial": {"task0": 2.5}}, lambda y: y[:, 0] == 2.5),
        ({"Y_partial": {"task1": 2.2}}, lambda y: np.abs(y[:, 1] - 2.2) < 0.1),
        ({"lower": {"task0": 2.4}, "upper": {"task0": 2.8}}, lambda y: (y[:, 0] > 2.4) & (y[:, 0] <= 2.8)),
        ({"lower": {"task0": 2.5}}, lambda y: y[:, 0] > 2.5),
    ],
    ids=["none", "interior atom", "other task", "range around the atom", "range above the atom"],
)
def test_conditions_match_rejection_sampling(build_joint, simulation, condition, select_samples):
    expected = simulation[select_samples(simulation)]
    if "task1" in condition.get("Y_partial", {}):
        expected[:, 1] = condition["Y_partial"]["task1"]
    assert_matches_simulation(build_joint([2.0]).condition(**condition), expected)


def test_condition_on_an_outer_tail_gives_its_lomax_distribution(build_joint):
    joint = build_joint([2.0]).condition(upper={"task1": 0})
    assert_allclose(joint.quantile(0.5)[0, 1], -stats.lomax.median(3, scale=2), rtol=1e-6)
    assert_allclose(joint.mean()[0, 1], -1, rtol=0.03)


def test_mode_is_at_least_as_probable_as_a_grid_over_the_body_and_the_atoms(build_joint):
    joint = build_joint([2.0])
    grid = np.stack(np.meshgrid(np.arange(61) / 10, np.arange(1, 60) / 10), -1).reshape(-1, 2)
    assert joint.mode()[0, 0] == 2.5
    for condition in ({}, {"lower": {"task0": 2.5}}, {"Y_partial": {"task1": 0.5}}, {"Y_partial": {"task1": 4.5}}):
        conditional = joint.condition(**condition)
        assert conditional.log_prob(conditional.mode()) >= conditional.log_prob(grid).max()


def create_outputs_with_poles(X):
    location = numpyro.sample("shift", dist.Normal()) + X
    return [Outputs((0, 1), Bounded(JohnsonSU(location, 1.0, 0.8, 0.0), 0, 6, 1.0, 2.0))]


def test_table_without_atoms_is_accurate_in_the_body_and_exact_in_the_outer_tails(build_distribution):
    reference = ReferenceMarginal(stats.johnsonsu(0, 1.25, 2 + SHIFTS, 1.25), np.zeros(2))
    _, marginals, table, _ = next(
        build_distribution(create_outputs_with_poles, {"shift": SHIFTS}, CORRELATION, [2.0])._iterate_blocks("")
    )
    z = np.linspace(-6, 6, 601)
    values = table.compute_values(marginals, np.tile(z, (1, 2, 1)))[0, 0]
    is_in_tail = special.ndtr(-np.abs(z)) < 1e-6
    assert_array_equal((values <= 0) | (values >= 6), is_in_tail)
    assert_is_quantile(reference, values, special.ndtr(z), atol=1e-4)
    assert_is_quantile(reference, values[is_in_tail], special.ndtr(z[is_in_tail]), rtol=1e-9)


@pytest.mark.parametrize("method", ["admm", "gradient"])
def test_mode_is_the_interior_peak_unless_a_pole_holds_the_mass(build_distribution, method):
    reference = ReferenceMarginal(stats.johnsonsu(0, 1.25, 2 + SHIFTS, 1.25), np.zeros(2))
    assert reference.compute_density(1e-30) > 1
    result = optimize.minimize(lambda y: -compute_joint_log_density([reference] * 2, y), [2, 2], tol=1e-8)
    with pytest.warns(RuntimeWarning, match=r"no interior maximum in 1 of 2 rows \(1\)"):
        mode = build_distribution(create_outputs_with_poles, {"shift": SHIFTS}, CORRELATION, [2.0, -3.0]).mode(method)
    assert_allclose(mode[0], result.x, atol=1e-4)
    assert ((mode[1] > 0) & (mode[1] < 1e-3)).all()


def test_average_over_paired_draws_matches_simulation(build_joint):
    pooled = build_joint([2.0])
    marginals = pooled._marginals
    joint = create_joint_distribution(
        marginals.predictive,
        pooled._dependence,
        marginals.inputs,
        pooled._tasks,
        None,
        np.tile(CORRELATION, (len(SHIFTS), 1, 1)),
    )
    expected = np.concatenate([simulate_outputs(build_references(2.0, shift[None]), 200_000) for shift in SHIFTS])
    assert_matches_simulation(joint.condition({"task0": 2.5}), expected[expected[:, 0] == 2.5])


def test_samples_with_shared_parameters_follow_one_posterior_draw(build_joint):
    samples = build_joint(np.full(2000, 2.0)).sample(8, random_state=0, shared_parameters=True)
    assert_allclose((samples[..., :1] == ATOMS).mean((0, 1)), ATOM_MASSES, atol=0.015)
    expected = [build_references(2.0, shift[None])[1].compute_cdf(2.0) for shift in SHIFTS]
    assert np.abs((samples[..., 1:] <= 2).mean(1) - expected).min(1).max() < 0.04


def test_stacked_mixture_has_exact_quantiles_on_and_between_atoms(x64):
    def compute_quantiles(levels):
        stacked = jax.vmap(lambda loc: Bounded(dist.Normal(loc), 0, 6, 1.0, 2.0, ATOMS, LOGITS))(2 + SHIFTS)
        return quantile(StackedMixture(jnp.zeros(2), stacked), levels)

    levels = np.array([1e-9, 0.05, 0.135, 0.3, 0.6, 0.99, 1 - 1e-8])
    quantiles = np.asarray(jax.jit(compute_quantiles)(levels))
    assert_is_quantile(build_references(2.0)[0], quantiles, levels, rtol=1e-9)
    assert_array_equal(quantiles[[1, 4]], ATOMS)


def create_long_count_output(X):
    base = dist.GeometricProbs(1 / (numpyro.sample("mean", dist.Exponential()) * X[:, 0]))
    return [Outputs(0, BoundedCount(base, 2, np.inf, [365], [-5.5]))]


def test_atom_with_little_mass_in_a_long_count_is_tabulated_and_is_the_mode(build_distribution):
    joint = build_distribution(create_long_count_output, {"mean": [400.0]}, np.eye(1), [1.0])
    counts = np.arange(8000)
    masses = special.expit(5.5) * stats.geom.pmf(counts - 1, 1 / 400) + special.expit(-5.5) * (counts == 365)
    cdf = ((1 - 1e-6) * masses + 5e-7 * (counts < 2)).cumsum()
    levels = (np.arange(20_000) + 0.5) / 20_000
    _, marginals, table, _ = next(joint._iterate_blocks(""))
    values = table.compute_values(marginals, special.ndtri(levels)[None, None])[0, 0]
    assert_array_equal(values == 365, np.searchsorted(cdf, levels) == 365)
    assert_allclose(np.searchsorted(values, counts, "right") / 20_000, cdf, atol=5e-4)
    assert_array_equal(joint.quantile([7e-7, 2e-6, cdf[365] - 1e-4]).ravel(), [1, 2, 365])
    assert joint.mode()[0, 0] == 365
