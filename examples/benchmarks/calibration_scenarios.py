"""Random tables with known predictive distributions, for calibration.py.

The test rows follow the distribution of the training rows, apart from these traits:

- `trend`: their times follow the training period, by at most 40% of its length.
- `unseen_levels`: some of them each have a new level, from the same population as the training levels.
- `duplicates`, `feature_outlier`, `output_outlier` and `missing_y` change only the training table.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

MIN_ROW_COUNT = 50
MAX_ROW_COUNT = 5000
TEST_ROW_COUNT = 1000
MIN_DISTINCT_ROW_COUNT = 40
"""With fewer distinct rows, even a correctly specified model's coverage is often outside the accepted range."""

SUPPORTS = (
    "real",
    "positive",
    "non_positive",
    "proportion",
    "percentage",
    "floor",
    "cap",
    "counts",
    "counts_from_one",
    "overdispersed_counts",
    "binary",
    "ordinal",
)
SUPPORT_PROBABILITIES = np.array([3, 2, *[1] * 10]) / 15
POISSON_SUPPORTS = ("counts", "counts_from_one")
COUNT_SUPPORTS = (*POISSON_SUPPORTS, "overdispersed_counts")
POINT_MASS_SUPPORTS = ("real", "positive", "non_positive")
UNBOUNDED_SUPPORTS = (*POINT_MASS_SUPPORTS, "floor", "cap", *COUNT_SUPPORTS)
START_DATE = pd.Timestamp("2021-03-01")

type ArrayFunction = Callable[[np.ndarray], np.ndarray]


class OutputTraits(NamedTuple):
    support: str
    point_mass: str | None
    is_nonlinear: bool
    is_heteroscedastic: bool
    has_heavy_tails: bool

    def format_label(self) -> str:
        flags = {
            f"{self.point_mass}_mass": self.point_mass,
            "nonlinear": self.is_nonlinear,
            "heteroscedastic": self.is_heteroscedastic,
            "heavy_tails": self.has_heavy_tails,
        }
        return "+".join([self.support, *(name for name, is_present in flags.items() if is_present)])


class Traits(NamedTuple):
    """The properties of a scenario. A trait that is absent is None or False."""

    row_count: int
    feature_count: int
    outputs: tuple[OutputTraits, ...]
    level_count: int | None
    unbalanced_levels: bool
    unseen_levels: bool
    duplicates: str | None
    row_identifier: str | None
    trend: str | None
    time_column: str | None
    feature_outlier: bool
    output_outlier: bool
    missing_x: bool
    missing_y: bool

    def format_label(self) -> str:
        present = {name: value for name, value in self._asdict().items() if value}
        del present["row_count"], present["outputs"]
        labels = [name if value is True else f"{name}:{value}" for name, value in present.items()]
        return ",".join([*(output.format_label() for output in self.outputs), *labels])


class Output(NamedTuple):
    """One output's value in every simulated row, and the true CDF of each row."""

    values: np.ndarray
    compute_cdf: ArrayFunction


@dataclass(frozen=True)
class Scenario:
    traits: Traits
    X_train: pd.DataFrame
    Y_train: pd.DataFrame
    X_test: pd.DataFrame
    Y_test: pd.DataFrame
    outputs: tuple[Output, ...]

    def compute_true_cdf(self, Y: pd.DataFrame) -> np.ndarray:
        """Return the (test row, output) CDF at `Y`, given the true parameters, level effects and missing features."""
        columns = []
        for output, test_values in zip(self.outputs, Y.to_numpy(float).T, strict=True):
            values = np.concatenate([output.values[:-TEST_ROW_COUNT], test_values])
            columns.append(output.compute_cdf(values)[-TEST_ROW_COUNT:])
        return np.column_stack(columns)


def sample_traits(seed: int, max_row_count: int = MAX_ROW_COUNT) -> Traits:
    """Return the traits of the scenario `seed`. `max_row_count` truncates the row count and changes nothing else."""
    rng = np.random.default_rng([seed, 0])

    def sample_flag(probability: float) -> bool:
        return bool(rng.random() < probability)

    def sample_option(options: tuple[str, ...], probability: float = 1.0) -> str | None:
        return options[rng.integers(len(options))] if sample_flag(probability) else None

    def sample_output_traits() -> OutputTraits:
        support = str(rng.choice(SUPPORTS, p=SUPPORT_PROBABILITIES))
        return OutputTraits(
            support,
            point_mass=sample_option(("zero", "interior"), 0.4 * (support in POINT_MASS_SUPPORTS)),
            is_nonlinear=sample_flag(0.4),
            is_heteroscedastic=sample_flag(0.3 * (support not in POISSON_SUPPORTS)),
            has_heavy_tails=sample_flag(0.25 * (support not in COUNT_SUPPORTS)),
        )

    row_count = round(stats.loguniform.rvs(MIN_ROW_COUNT, MAX_ROW_COUNT, random_state=rng))
    outputs = tuple(sample_output_traits() for _ in range(rng.integers(1, 4)))
    has_levels = sample_flag(0.45)
    duplicates = sample_option(("appended", "adjacent", "resampled"), 0.25)
    has_scale = any(output.support not in POISSON_SUPPORTS for output in outputs)
    trend = sample_option(("location", "scale", "location_and_scale") if has_scale else ("location",), 0.3)
    return Traits(
        row_count=min(row_count, max_row_count),
        feature_count=int(rng.integers(2, 7)),
        outputs=outputs,
        level_count=round(stats.loguniform.rvs(3, 1000, random_state=rng)) if has_levels else None,
        unbalanced_levels=has_levels and sample_flag(0.5),
        unseen_levels=has_levels and sample_flag(0.5),
        duplicates=duplicates,
        row_identifier=duplicates and sample_option(("id", "timestamp"), 2 / 3),
        trend=trend,
        time_column=trend and sample_option(("datetime", "iso_date", "numeric")),
        feature_outlier=sample_flag(0.15),
        output_outlier=sample_flag(0.2) and any(output.support in UNBOUNDED_SUPPORTS for output in outputs),
        missing_x=sample_flag(0.25),
        missing_y=sample_flag(0.25),
    )


def simulate_scenario(seed: int, max_row_count: int = MAX_ROW_COUNT) -> Scenario:
    traits = sample_traits(seed, max_row_count)
    rng = np.random.default_rng([seed, 1])
    source_indices = sample_source_rows(traits, rng)
    distinct_count = source_indices.max() + 1
    total_count = distinct_count + TEST_ROW_COUNT

    features = rng.normal(size=(total_count, traits.feature_count))
    X = pd.DataFrame(features).add_prefix("x")
    level_codes = None
    if traits.level_count:
        level_codes = sample_level_codes(traits, distinct_count, rng)
        X["store"] = [f"store_{label}" for label in rng.permutation(level_codes.max() + 1)[level_codes]]
    if traits.missing_x:
        X = X.mask(rng.random(X.shape) < rng.uniform(0.03, 0.2))
    times = np.zeros(total_count)
    if traits.trend:
        test_times = 1 + rng.uniform(0.1, 0.4) * rng.random(TEST_ROW_COUNT)
        times = np.sort(np.concatenate([rng.random(distinct_count), test_times]))
        X["time"] = format_times(times, traits.time_column, rng)

    loadings = rng.uniform(0.4, 0.9, len(traits.outputs)) * rng.choice([-1, 1], len(traits.outputs))
    common_factor = rng.normal(size=total_count)
    outputs = []
    for output_traits, loading in zip(traits.outputs, loadings, strict=True):
        normal_scores = loading * common_factor + np.sqrt(1 - loading**2) * rng.normal(size=total_count)
        location, scale = sample_location_and_scale(traits, output_traits, features, level_codes, times, rng)
        output = simulate_output(output_traits, location, scale, special.ndtr(normal_scores), rng)
        outputs.append(add_point_mass(output, output_traits, features, rng) if output_traits.point_mass else output)
    Y = pd.DataFrame({f"y{index}": output.values for index, output in enumerate(outputs)})

    X_train, Y_train = corrupt_training_rows(traits, X[:distinct_count].copy(), Y[:distinct_count].copy(), rng)
    X_train = X_train.iloc[source_indices].reset_index(drop=True)
    Y_train = Y_train.iloc[source_indices].reset_index(drop=True)
    X_test = X[distinct_count:].reset_index(drop=True)
    if traits.row_identifier:
        # The test identifiers stay within the training range, so that they add no extrapolation.
        identifiers = 1000 + np.arange(traits.row_count)
        if traits.row_identifier == "timestamp":
            identifiers = START_DATE + pd.to_timedelta(np.cumsum(rng.integers(1, 600, traits.row_count)), "s")
        X_train[traits.row_identifier] = identifiers
        X_test[traits.row_identifier] = identifiers[rng.integers(traits.row_count, size=TEST_ROW_COUNT)]
    return Scenario(traits, X_train, Y_train, X_test, Y[distinct_count:].reset_index(drop=True), tuple(outputs))


def sample_source_rows(traits: Traits, rng: np.random.Generator) -> np.ndarray:
    """Return, for each training row, the index of the distinct row that it copies."""
    row_indices = np.arange(traits.row_count)
    if not traits.duplicates:
        return row_indices
    distinct_count = max(traits.row_count // rng.integers(2, 5), MIN_DISTINCT_ROW_COUNT)
    if traits.duplicates == "appended":
        return row_indices % distinct_count
    if traits.duplicates == "adjacent":
        return np.sort(row_indices % distinct_count)
    copy_indices = rng.integers(distinct_count, size=traits.row_count - distinct_count)
    return rng.permutation(np.concatenate([np.arange(distinct_count), copy_indices]))


def sample_level_codes(traits: Traits, training_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return each row's level. Each code from `level_count` upwards is an unseen level of one test row."""
    weights = np.arange(1, traits.level_count + 1) ** (-1.0 if traits.unbalanced_levels else 0.0)
    codes = rng.choice(traits.level_count, training_count + TEST_ROW_COUNT, p=weights / weights.sum())
    if traits.unseen_levels:
        unseen_rows = training_count + rng.choice(TEST_ROW_COUNT, rng.integers(200, 501), replace=False)
        codes[unseen_rows] = traits.level_count + np.arange(len(unseen_rows))
    return codes


def format_times(times: np.ndarray, column_type: str, rng: np.random.Generator) -> np.ndarray | pd.Index:
    day_count = rng.integers(120, 1500)
    if column_type == "numeric":
        return day_count * times
    dates = START_DATE + pd.to_timedelta(np.floor(day_count * times), "D")
    return dates if column_type == "datetime" else dates.strftime("%Y-%m-%d")


def sample_location_and_scale(
    traits: Traits,
    output_traits: OutputTraits,
    features: np.ndarray,
    level_codes: np.ndarray | None,
    times: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's location and scale of a latent variable, whose overall standard deviation is near one."""
    coefficients = rng.normal(size=traits.feature_count)
    location = features @ coefficients * rng.uniform(0.3, 2) / np.linalg.norm(coefficients)
    first, second = features[:, rng.choice(traits.feature_count, 2, replace=False)].T
    if output_traits.is_nonlinear:
        terms = [np.sin(2 * first), np.abs(first) - 0.8, first * second / 2, np.sign(first) / 2]
        location += rng.uniform(1, 2.5) * terms[rng.integers(len(terms))]
    if level_codes is not None:
        effects = rng.normal(size=max(level_codes.max() + 1, traits.level_count))
        # A few levels could misrepresent their population at random, which no model could detect.
        effects[: traits.level_count] = stats.zscore(effects[: traits.level_count], ddof=1)
        location += rng.uniform(0.5, 2) * effects[level_codes]
    scale = np.ones(len(features))
    if output_traits.is_heteroscedastic:
        scale *= np.exp(rng.uniform(0.25, 0.6) * second)
    if traits.trend in ("location", "location_and_scale"):
        location += rng.choice([-1, 1]) * rng.uniform(2, 5) * (times - 0.5)
    if traits.trend in ("scale", "location_and_scale"):
        scale *= 0.5 + rng.uniform(0.5, 1.5) * times
    total_std = np.sqrt(location.var() + np.mean(scale**2))
    return location / total_std, scale / total_std


def simulate_output(
    traits: OutputTraits, location: np.ndarray, scale: np.ndarray, levels: np.ndarray, rng: np.random.Generator
) -> Output:
    """Return the output whose rows are at the quantile `levels` of their distributions."""
    if traits.support in COUNT_SUPPORTS:
        mean = stats.loguniform.rvs(0.7, 30, random_state=rng) * np.exp(0.6 * location)
        if traits.support == "overdispersed_counts":
            concentration = rng.uniform(0.7, 4) * (np.median(scale) / scale) ** 2
            distribution = stats.nbinom(concentration, concentration / (concentration + mean))
        else:
            distribution = stats.poisson(mean, loc=int(traits.support == "counts_from_one"))
        return Output(distribution.ppf(levels), distribution.cdf)
    latent = stats.t(rng.uniform(3, 6), location, scale) if traits.has_heavy_tails else stats.norm(location, scale)
    transform, invert = sample_support_transform(traits, rng)
    return Output(transform(latent.ppf(levels)), lambda values: latent.cdf(invert(values)))


def sample_support_transform(traits: OutputTraits, rng: np.random.Generator) -> tuple[ArrayFunction, ArrayFunction]:
    """Return a non-decreasing map from the latent variable to the output, and its upper inverse.

    The inverse gives the largest latent value that is mapped to at most its argument.
    """
    unit = 10 ** rng.uniform(-2, 4)
    slope = rng.uniform(0.4, 1.1)
    offset = rng.uniform(-1, 1)

    # Near the identity in the centre; in the tails, it keeps a Student-t value from overflowing or rounding to a bound.
    def compress(latent: np.ndarray) -> np.ndarray:
        return 3 * np.arcsinh(slope * latent / 3)

    def expand(values: np.ndarray) -> np.ndarray:
        return 3 * np.sinh(values / 3) / slope

    def compute_log(values: np.ndarray) -> np.ndarray:
        return np.log(values, out=np.full(values.shape, -np.inf), where=values > 0)

    def create_clipped_transform(center: float, std: float, lower: float, upper: float) -> tuple[ArrayFunction, ...]:
        return (
            lambda latent: np.clip(center + std * latent, lower, upper),
            lambda values: np.select([values < lower, values >= upper], [-np.inf, np.inf], (values - center) / std),
        )

    center = unit * (offset / 2 if traits.point_mass == "zero" else 8 * offset)
    match traits.support:
        case "real":
            return create_clipped_transform(center, unit, -np.inf, np.inf)
        case "floor":
            return create_clipped_transform(center, unit, center - slope * unit, np.inf)
        case "cap":
            return create_clipped_transform(center, unit, -np.inf, center + slope * unit)
        case "percentage":
            return create_clipped_transform(50 + 15 * offset, 25 + 20 * slope, 0, 100)
        case "positive":
            return lambda latent: unit * np.exp(compress(latent)), lambda values: expand(compute_log(values / unit))
        case "non_positive":
            return lambda latent: -unit * np.exp(-compress(latent)), lambda values: expand(-compute_log(-values / unit))
        case "proportion":
            return (
                lambda latent: special.expit(offset + 1.5 * compress(latent)),
                lambda values: expand((special.logit(np.clip(values, 0, 1)) - offset) / 1.5),
            )
    first_value = 0 if traits.support == "binary" else 1
    thresholds = [0.8 * offset] if traits.support == "binary" else offset / 3 + np.linspace(-1, 1, rng.integers(2, 7))
    bounds = np.array([-np.inf, *thresholds, np.inf])
    return (
        lambda latent: first_value + np.searchsorted(thresholds, latent).astype(float),
        lambda values: bounds[np.clip(np.floor(values) - first_value + 1, 0, len(bounds) - 1).astype(int)],
    )


def add_point_mass(output: Output, traits: OutputTraits, features: np.ndarray, rng: np.random.Generator) -> Output:
    """Return the mixture of `output` and a point mass, whose probability depends on the first feature."""
    mass_value = 0.0 if traits.point_mass == "zero" else float(f"{np.median(output.values):.3g}")
    probability = special.expit(rng.uniform(-1.7, 0.7) + rng.uniform(-1, 1) * features[:, 0])
    return Output(
        np.where(rng.random(len(features)) < probability, mass_value, output.values),
        lambda values: probability * (values >= mass_value) + (1 - probability) * output.compute_cdf(values),
    )


def corrupt_training_rows(
    traits: Traits, X: pd.DataFrame, Y: pd.DataFrame, rng: np.random.Generator
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training tables with their outliers, and with outputs missing completely at random."""
    if traits.missing_y:
        Y = Y.mask(rng.random(Y.shape) < rng.uniform(0.05, 0.25))
    if traits.feature_outlier:
        X.iloc[rng.integers(len(X)), rng.integers(traits.feature_count)] = -999.0
    if traits.output_outlier:
        task = rng.choice([task for task, output in enumerate(traits.outputs) if output.support in UNBOUNDED_SUPPORTS])
        column = Y.iloc[:, task]
        distance = rng.integers(5, 50) * (column.max() - column.min())
        is_bounded_above = traits.outputs[task].support in ("non_positive", "cap")
        Y.iloc[rng.integers(len(Y)), task] = column.min() - distance if is_bounded_above else column.max() + distance
    return X, Y
