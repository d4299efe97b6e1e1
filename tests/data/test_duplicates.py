"""Copies of rows are found, and rows that are equal by chance are not."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import copula_ppl as cp
from copula_ppl._data.duplicates import find_original_rows, hash_rows, merge_groups

ROW_COUNT = 300


def remove_values(values, rng):
    return np.where(rng.random(values.shape) < 0.15, np.nan, values)


def create_factorial_design(*level_counts):
    return np.indices(level_counts).reshape(len(level_counts), -1).T.astype(float)


def simulate_distinct_rows(kind, rng, row_count=ROW_COUNT):
    """Return features and outputs whose rows are identified by one or both."""
    X = rng.normal(size=(row_count, 3))
    Y = X[:, :2] + rng.normal(size=(row_count, 2))
    discrete = rng.integers(3, size=(row_count, 2)).astype(float)
    return {
        "continuous": (X, Y),
        "rounded": (X.round(3), Y.round()),
        "count": (X, rng.poisson(2, (row_count, 1))),
        "binary": (X, Y[:, :1] > 0),
        "one feature": (X[:, :1], Y[:, :1] > 0),
        "wide": (rng.normal(size=(row_count, 40)), Y[:, :1] > 0),
        "many binary features": (rng.integers(2, size=(row_count, 45)).astype(float), Y[:, :1] > 0),
        "discrete features": (discrete, Y),
        "discrete features, one output": (discrete, Y[:, :1]),
        "no features": (X[:, :0], Y),
        "no features, one output": (X[:, :0], Y[:, :1]),
        "no features, rounded outputs": (X[:, :0], (10 * X).round(2)),
        "missing values": (remove_values(np.c_[X, X**2], rng), remove_values(Y, rng)),
    }[kind]


def sample_source_rows(pattern, rng, row_count=ROW_COUNT):
    return {
        "one pair": np.r_[np.arange(row_count), 17],
        "resampled": rng.integers(row_count, size=row_count),
        "appended twice": np.tile(np.arange(row_count), 2),
        "shuffled thrice": rng.permutation(np.tile(np.arange(row_count), 3)),
        "partly appended": np.r_[np.arange(row_count), np.arange(row_count // 3)],
    }[pattern]


def create_identifiers(kind, rng, row_count):
    """Return columns that tell copies apart, and the indices of the label and the date columns among them."""
    index = np.arange(row_count, dtype=float)
    batch = index * 3 // row_count
    return {
        "none": (np.empty((row_count, 0)), [], []),
        "numeric ID": (index[:, None], [], []),
        "string ID": (rng.permutation(index)[:, None], [0], []),
        "colliding dates": (rng.integers(30, size=(row_count, 1)) + 0.5, [], [0]),
        "batch": (batch[:, None], [0], []),
        "ID and time": (np.c_[index, 1.7e9 + rng.uniform(0, 1e7, row_count)], [], []),
        "ID and batch": (np.c_[index, batch], [1], []),
    }[kind]


DISTINCT_KINDS = [
    *("continuous", "rounded", "count", "binary", "one feature", "wide", "many binary features", "discrete features"),
    *("discrete features, one output", "no features", "no features, one output", "no features, rounded outputs"),
    "missing values",
]
PATTERNS = ["one pair", "resampled", "appended twice", "shuffled thrice", "partly appended"]
IDENTIFIERS = ["none", "numeric ID", "string ID", "colliding dates", "batch", "ID and time", "ID and batch"]


def detect_copies(kind, pattern, identifier, rng):
    """Return the detected and the true original of each row."""
    X, Y = simulate_distinct_rows(kind, rng)
    sources = sample_source_rows(pattern, rng)
    columns, label_indices, date_indices = create_identifiers(identifier, rng, len(sources))
    _, first_rows, inverse = np.unique(sources, return_index=True, return_inverse=True)
    return find_original_rows(np.c_[columns, X[sources]], Y[sources], label_indices, date_indices), first_rows[inverse]


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("kind", DISTINCT_KINDS)
def test_copies_are_detected(kind, pattern):
    for identifier in IDENTIFIERS:
        actual, expected = detect_copies(kind, pattern, identifier, np.random.default_rng(0))
        np.testing.assert_array_equal(actual, expected, identifier)


def simulate_random_ties(rng, row_count):
    """Return tables without copies by name."""
    binary = rng.integers(2, size=(row_count, 10)).astype(float)
    patterns = rng.integers(3, size=(row_count, 2)).astype(float)
    pattern_indices = (patterns @ [1, 3]).astype(int)
    noise = rng.normal(size=(row_count, 3))
    ratings = np.clip(np.rint(3 + 1.5 * noise[:, :1] + 0.5 * rng.normal(size=(row_count, 12))), 1, 5)
    subject = np.arange(row_count) // 3
    covariates = rng.normal(size=(row_count, 4))[subject]
    latent = 2 * rng.normal(size=row_count)[subject, None] + noise[:, :2]
    time = np.arange(row_count, dtype=float)
    prices = rng.lognormal(size=(row_count, 2))[(rng.random(row_count) < 0.3).cumsum() % row_count]
    trials = rng.integers(5, 60, row_count)
    rounded = noise[:, :1].round(1)
    age = rng.integers(18, 90, size=(row_count, 1)).astype(float)
    amounts = rng.lognormal(10, 0.5, (row_count, 1))
    return {
        "discrete": (binary[:, :4], binary[:, 4:6]),
        "sparse discrete": (binary, rng.poisson(1, (row_count, 2))),
        "rare outcome": (binary, noise[:, :1] > 2),
        "deterministic count": (binary, binary.sum(1, keepdims=True)),
        "deterministic real": (patterns, patterns @ rng.normal(size=(2, 2))),
        "deterministic in one feature": (age, age > 50),
        "deterministic one-hot": (
            np.c_[np.eye(9)[pattern_indices], np.eye(90)[age[:, 0].astype(int)]],
            age > 6 * pattern_indices[:, None],
        ),
        "correlated ratings": (ratings, ratings.sum(1, keepdims=True)),
        "ratings as outputs": (patterns[:, :0], ratings),
        "rounded in patterns": (patterns, (patterns + noise[:, :2]).round(1)),
        "finely rounded": (patterns, noise[:, :1].round(3)),
        "scaled by pattern": (
            patterns,
            (rounded + rng.normal(size=(9, 1))[pattern_indices]) * rng.lognormal(size=(9, 1))[pattern_indices],
        ),
        "dependent outputs": (patterns[:, :0], np.c_[rounded, -rounded, 2.54 * rounded]),
        "logarithm of counts": (patterns[:, :0], np.log1p(np.rint(amounts / 500))),
        "differences": (patterns[:, :0], np.diff((100 + noise).round(1))[:, :1]),
        "proportions": (patterns[:, :0], (rng.binomial(trials, 0.3) / trials)[:, None]),
        "zeros": (patterns, np.where(noise[:, :1] > 0, np.exp(noise[:, 1:]), 0)),
        "few zeros": (patterns[:, :0], np.where(time[:, None] % (row_count // 3) > 0, np.exp(noise[:, 1:]), 0)),
        "40 hours": (patterns, np.where(noise[:, :1] > 0, 35 + 8 * noise[:, 1:2], 40)),
        "heaping": (patterns[:, :0], np.where(noise[:, :1] > -0.5, amounts.round(-3), amounts.round(2))),
        "repeated counts": (covariates, rng.poisson(np.exp(latent / 4))),
        "repeated binary": (np.c_[covariates, time % 3], latent[:, :1] > 0),
        "repeated rare events": (covariates, latent[:, :1] > 3),
        "sticky prices": (noise, prices),
        "sticky price, one feature": (noise[:, :1], prices[:, :1]),
        "sticky prices by date": (time[:, None] * 86400, prices),
        "sticky panel": (np.c_[time * 5 // row_count, time % (row_count // 5)], prices.round(2)),
    }


@pytest.mark.parametrize("row_count", [120, 2000])
@pytest.mark.parametrize("has_id", [False, True])
def test_random_ties_are_not_copies(row_count, has_id):
    rows = np.arange(row_count)
    for name, (X, Y) in simulate_random_ties(np.random.default_rng(0), row_count).items():
        np.testing.assert_array_equal(find_original_rows(np.c_[X, rows] if has_id else X, Y), rows, name)


def test_an_appended_discrete_table_keeps_its_random_ties():
    rng = np.random.default_rng(0)
    table = np.tile(rng.integers(3, size=(200, 4)).astype(float), (3, 1))
    original_rows = find_original_rows(np.c_[table[:, :3], np.arange(600)], table[:, 3:])
    np.testing.assert_array_equal(original_rows, np.arange(600) % 200)


def test_a_resampled_factorial_design_is_deduplicated():
    rng = np.random.default_rng(0)
    X = create_factorial_design(4, 5, 6)
    sources = np.r_[np.arange(120), rng.integers(120, size=60)]
    np.testing.assert_array_equal(find_original_rows(X[sources], rng.normal(size=(120, 2))[sources]), sources)


def test_a_point_mass_among_copies_is_not_deduplicated():
    rng = np.random.default_rng(0)
    Y = np.maximum(rng.normal(size=(200, 1)), 0)
    sources = np.r_[np.arange(200), np.arange(150)]
    expected = np.where(Y[sources, 0] > 0, sources, np.arange(350))
    np.testing.assert_array_equal(find_original_rows(np.empty((350, 0)), Y[sources]), expected)


def test_one_row_copied_many_times_is_detected():
    X, Y = simulate_distinct_rows("count", np.random.default_rng(0))
    sources = np.r_[np.arange(ROW_COUNT), np.full(50, 3)]
    np.testing.assert_array_equal(find_original_rows(X[sources], Y[sources]), sources)


def test_consecutive_copies_with_an_id_are_not_a_series():
    rng = np.random.default_rng(0)
    X, Y = simulate_distinct_rows("discrete features", rng)
    sources = np.sort(sample_source_rows("resampled", rng))
    original_rows = find_original_rows(np.c_[X[sources], np.arange(ROW_COUNT)], Y[sources])
    np.testing.assert_array_equal(original_rows, np.searchsorted(sources, sources))


@given(
    arrays(float, st.tuples(st.integers(1, 40), st.integers(1, 5)), elements=st.floats(allow_infinity=False, width=32)),
    st.lists(st.integers(0, 39), min_size=1, max_size=90),
)
def test_an_original_is_an_earlier_row_with_equal_outputs(table, sources):
    table = table[np.array(sources) % len(table)]
    original_rows = find_original_rows(table[:, 1:], table[:, :1])
    assert (original_rows <= np.arange(len(table))).all()
    np.testing.assert_array_equal(original_rows[original_rows], original_rows)
    np.testing.assert_array_equal(table[original_rows, 0], table[:, 0])


@pytest.mark.parametrize(
    ("groups", "original_rows", "expected"),
    [
        (None, [0, 1, 2], None),
        (None, [0, 1, 0, 3], [0, 1, 0, 2]),
        (None, [0, 0, 0], None),
        ([5, 5, 2], [0, 1, 2], [0, 0, 1]),
        ([0, 1, 1, 2, 3, 3], [0, 1, 2, 3, 2, 3], [0, 1, 1, 1, 1, 1]),
        ([0, 0, 1, 1], [0, 1, 0, 3], [0, 0, 1, 1]),
    ],
)
def test_groups_are_merged_through_copies(groups, original_rows, expected):
    merged = merge_groups(None if groups is None else np.array(groups), np.array(original_rows))
    assert (None if merged is None else merged.tolist()) == expected


def test_row_hashes_keep_the_values_that_saved_files_hold():
    hashes = hash_rows(np.array([[0.0, np.nan], [-0.0, -np.nan], [1.5, 2.0]]), np.array([[1], [1], [0]], np.int8))
    assert hashes.tolist() == [5749384620899127116, 5749384620899127116, 12280969907152582540]


def test_default_is_calibrated_on_an_appended_table_with_an_id():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1150, 3))
    y = np.sin(2 * X[:, 0]) + 0.5 * rng.normal(size=1150)
    rows = np.tile(np.arange(150), 3)
    model = cp.MultiTaskCopula(dependence=cp.Independent()).fit(np.c_[X[rows], np.arange(450)], y[rows])
    lower, upper = model.predict_dist(np.c_[X[150:], rng.uniform(0, 450, 1000)]).quantile([0.05, 0.95])[..., 0]
    assert 0.84 < np.mean((lower < y[150:]) & (y[150:] < upper)) < 0.96
