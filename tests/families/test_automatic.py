from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.features import read_features
from copula_ppl._data.observations import AuxiliaryIndexMoments, read_outputs
from copula_ppl.families import Bounded, BoundedCount, Censored
from copula_ppl.families._resolve import resolve_families

ROW_COUNT = 600


def create_dataset(X, Y, censored=None, groups=None):
    outputs = read_outputs(Y, censored, groups)
    return Dataset(read_features(X, len(outputs), "Y"), outputs)


def choose_family(simulate_output, seed=0, **options):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(ROW_COUNT, 3))
    return resolve_families("auto", create_dataset(X, simulate_output(rng, X[:, 0]).astype(float), **options))[0]


def simulate_tick_returns(rng, x):
    prices = np.round(16 * np.exp(3 + np.cumsum(0.02 * rng.normal(size=ROW_COUNT + 1)))) / 16
    return np.diff(np.log(prices))


def simulate_list_prices(rng, x):
    prices = np.repeat(rng.choice([310.0, 325, 349, 375, 399, 420, 455, 499, 540, 610, 675, 720, 810], 120), 5)
    return np.where((np.arange(ROW_COUNT) // 20 % 3 == 0) & (np.arange(ROW_COUNT) > 170), 279.0, prices) + 1000


@pytest.mark.parametrize(
    ("name", "simulate_output"),
    [
        ("bernoulli", lambda rng, x: x > 0),
        ("poisson", lambda rng, x: rng.poisson(np.exp(x / 2))),
        ("poisson", lambda rng, x: rng.poisson(8 * np.exp(x / 4))),
        ("negative_binomial", lambda rng, x: rng.negative_binomial(1, 1 / (1 + 4 * np.exp(x / 2)))),
        ("zero_inflated_poisson", lambda rng, x: rng.poisson(6 * np.exp(x / 4)) * (rng.random(ROW_COUNT) < 0.6)),
        ("ordinal", lambda rng, x: np.digitize(x + rng.normal(size=ROW_COUNT), [-1.5, -0.5, 0.5, 1.5]) + 1),
        ("johnson_su", lambda rng, x: rng.normal(120 + 3 * x, 11).round()),  # As dispersed as a Poisson, but no count.
        ("student_t", lambda rng, x: np.r_[9999, rng.normal(x)[1:]]),
        ("johnson_su", lambda rng, x: rng.normal(20 + x)),  # Positive, but far from zero.
        ("johnson_su", lambda rng, x: rng.normal(72 + 2 * x, 5)),  # Below 100, but not near it.
        ("johnson_su", lambda rng, x: rng.uniform(3, 4, ROW_COUNT)),  # A bare minimum and maximum.
        ("johnson_su", lambda rng, x: rng.laplace(0, 3, ROW_COUNT).round()),
        ("johnson_su", simulate_tick_returns),
        ("johnson_su", simulate_list_prices),
        ("johnson_su", lambda rng, x: np.where(np.arange(ROW_COUNT) < 200, 49.5, rng.normal(50 + x))),
    ],
)
def test_family_without_inferred_bounds(name, simulate_output):
    assert choose_family(simulate_output).name == name


@pytest.mark.parametrize(
    ("expected", "simulate_output"),
    [
        ((0, None, ()), lambda rng, x: rng.lognormal(x / 3)),
        ((None, 0, ()), lambda rng, x: -rng.gamma(3, 500 * np.exp(x / 3))),
        ((0, None, (0,)), lambda rng, x: rng.gamma(2, size=ROW_COUNT) * (x > 0)),
        ((0, 1, ()), lambda rng, x: rng.beta(6 * expit(x), 6 * expit(-x))),
        ((0, 1, (1,)), lambda rng, x: np.where(x > 1, 1, rng.beta(3, 2, ROW_COUNT))),
        ((0, 100, ()), lambda rng, x: 100 * rng.beta(7, 2, ROW_COUNT)),
        ((12.5, None, (12.5,)), lambda rng, x: np.maximum(rng.normal(15 + x, 2), 12.5)),
        ((None, 250, (250,)), lambda rng, x: np.minimum(rng.normal(240 + 5 * x, 5), 250)),
        ((None, None, (0,)), lambda rng, x: rng.normal(x) * (rng.random(ROW_COUNT) < 0.85)),
        ((None, None, (365,)), lambda rng, x: np.where(x > 0.8, 365, rng.normal(370, 20, ROW_COUNT).round())),
    ],
)
def test_continuous_bounds_and_point_masses(expected, simulate_output):
    family = choose_family(simulate_output)
    assert isinstance(family, Bounded)
    assert (family.lower, family.upper, family.point_masses) == expected


@pytest.mark.parametrize(
    ("expected", "simulate_output"),
    [
        ((1, None, ()), lambda rng, x: rng.geometric(expit(x / 3 - 1))),
        ((0, 21, (21,)), lambda rng, x: np.minimum(rng.negative_binomial(1, 0.1, ROW_COUNT), 21)),
        ((0, None, (7,)), lambda rng, x: np.where(rng.random(ROW_COUNT) < 0.3, 7, rng.poisson(4 * np.exp(x / 2)))),
    ],
)
def test_count_bounds_and_point_masses(expected, simulate_output):
    family = choose_family(simulate_output)
    assert isinstance(family, BoundedCount)
    assert (family.lower, family.upper, family.point_masses) == expected


@given(st.integers(0, 1000), st.floats(1e3, 1e9))
def test_bounds_and_link_follow_the_sign_and_the_units(seed, factor):
    def simulate_output(rng, x):
        return 1000 * rng.gamma(1.5, np.exp(x / 2)) * (rng.random(ROW_COUNT) < 0.8)

    original = choose_family(simulate_output, seed)
    negated = choose_family(lambda rng, x: -factor * simulate_output(rng, x), seed)
    assert (original.lower, original.upper, original.point_masses) == (negated.upper, negated.lower, (0,))
    assert negated.link_scale == pytest.approx(factor * original.link_scale)


def test_censored_durations_are_positive_and_have_no_cap():
    rng = np.random.default_rng(0)
    durations = 30 * rng.weibull(1.3, ROW_COUNT)
    dataset = create_dataset(None, np.minimum(durations, 45), censored=(durations > 45).astype(int))
    [family] = resolve_families("auto", dataset)
    assert (family.lower, family.upper, family.point_masses) == (0, None, ())


@pytest.mark.parametrize(("start", "rise", "noise_scale"), [(10, 80, 4), (0.3, 0.25, 0.01)])
def test_trend_that_approaches_a_natural_cap_is_not_capped(start, rise, noise_scale):
    times = np.linspace(0, 1, 200)
    y = start + rise * times + noise_scale * np.random.default_rng(1).normal(size=200)
    [family] = resolve_families("auto", create_dataset(times[:, None], y))
    assert getattr(family, "upper", None) is None


def test_censoring_does_not_hide_a_logarithmic_link():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 1))
    y = 300 * np.exp(0.8 * X[:, 0] + 0.4 * rng.normal(size=300))
    [family] = resolve_families("auto", create_dataset(X, np.minimum(y, 500), censored=(y > 500).astype(int)))
    assert family.link_scale > 500


def test_point_mass_must_recur_across_groups():
    groups = np.arange(ROW_COUNT) % 20

    def simulate_output(rng, x):
        return np.where(groups < 2, 0.25, rng.normal(x))

    assert choose_family(simulate_output).point_masses == (0.25,)
    assert choose_family(simulate_output, groups=groups).name == "johnson_su"


def test_informative_missingness_keeps_levels_as_levels_and_counts_unbounded():
    rng = np.random.default_rng(0)
    rating = rng.integers(1, 6, ROW_COUNT)
    Y = {"yes": rating > 3, "rating": rating, "tens": 10 * rating[::-1], "count": rng.binomial(3, 0.5, ROW_COUNT)}
    dataset = create_dataset(rng.normal(size=(ROW_COUNT, 1)), Y)
    outputs = replace(
        dataset.outputs, index_moments=AuxiliaryIndexMoments(rng.normal(size=(ROW_COUNT, 4)), np.zeros((ROW_COUNT, 4)))
    )
    families = resolve_families("auto", replace(dataset, outputs=outputs))
    assert [family.name for family in families] == ["bernoulli", "ordinal", "ordinal", "poisson"]


@pytest.mark.parametrize("family", ["bernoulli", "ordinal", Censored("normal", upper=1)])
def test_censoring_above_the_largest_value_raises(family):
    y = {"y": [0, 1, 0]}
    resolve_families(family, create_dataset(None, y, {"y": [1, 0, 0]}))
    with pytest.raises(ValueError, match="'y' of Y is censored as more than 1 in row 1"):
        resolve_families(family, create_dataset(None, y, {"y": [0, 1, 0]}))


@pytest.mark.parametrize(
    ("family", "message"),
    [
        (Bounded(lower=0), "value 0 in row 0, outside the support"),
        (Bounded(lower=2, upper=1), "upper must be"),
        (Bounded(lower=0, point_masses=[-1]), "point_masses must be"),
        (Bounded("gamma"), "base must be"),
        (BoundedCount(lower=1), "value 0 in row 0, outside the support"),
        (BoundedCount(lower=0.5), "must be non-negative integers"),
        (BoundedCount("normal"), "base must be a count family"),
    ],
)
def test_invalid_bounded_family_raises(family, message):
    with pytest.raises(ValueError, match=message):
        resolve_families(family, create_dataset(None, {"y": [0, 1, 2, 5]}))
