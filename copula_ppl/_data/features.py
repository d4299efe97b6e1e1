"""The model's feature matrix: the user's columns with missing values imputed, and the columns derived from them."""

import os
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri
from sklearn.utils.extmath import randomized_svd

from copula_ppl._data.categories import get_level_code
from copula_ppl._data.dates import compute_calendar_term, decode_dates, select_calendar_terms
from copula_ppl._data.extreme_values import find_valid_range
from copula_ppl._data.tables import Table, TableLike, TableSchema, find_varying_columns, read_frame, read_table
from copula_ppl.storage import register_state

_MAX_RANK = 20
_MAX_ROW_COUNT = 5000
_EM_ITERATION_COUNT = 8
"""These three limits of the factor model trade the accuracy of imputations against the time of a fit."""

_ROWS_PER_FACTOR = 10
"""The usual rule of thumb of ten rows for each coefficient, here for each of a column's loadings."""

_CHUNK_ELEMENTS = 2**20

type ValidRanges = tuple[tuple[int, float, float], ...]

MIN_MISSING_COUNT = 10
"""The number of missing training values from which a numeric column gets a missing-value flag. Fewer would leave
the flag's coefficient poorly determined."""

MISSING_LEVEL = "(missing)"
"""The level of a missing value in a categorical feature."""

ORDERED_CATEGORY = "ordered category"
"""The entry of `FeatureSchema.dtypes` for an ordered categorical."""

_MAX_SHOWN_VALUES = 3
_PACKAGE_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"


@register_state("data.factor_model")
class FactorModel(NamedTuple):
    """A normal factor model, in which some standardised columns are `loadings @ factors` plus independent noise.

    Attributes
    ----------
    column_indices
        The indices of the modelled columns.
    mean, std, minimum, maximum
        Their training means, standard deviations, minima and maxima.
    loadings
        The (column, factor) loadings.
    noise_std
        The standard deviation of the noise.
    """

    column_indices: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray
    loadings: np.ndarray
    noise_std: float

    @classmethod
    def fit(cls, values: np.ndarray, column_indices: np.ndarray) -> FactorModel:
        """Fit the columns `column_indices` of `values`, by stochastic EM if they have missing values."""
        values = values[:, column_indices]
        column_count = len(column_indices)
        model = cls(
            column_indices=column_indices,
            mean=np.nanmean(values, 0),
            std=np.nanstd(values, 0),
            minimum=np.nanmin(values, 0),
            maximum=np.nanmax(values, 0),
            loadings=np.zeros((column_count, 0)),
            noise_std=1.0,
        )
        rank = min(column_count - 1, len(values) // _ROWS_PER_FACTOR, _MAX_RANK)
        if rank < 1:
            return model
        stride = -(-len(values) // _MAX_ROW_COUNT)
        standardised_values = (values[::stride] - model.mean) / model.std
        has_missing = np.isnan(standardised_values).any()
        rng = np.random.default_rng(0)
        imputed_values = standardised_values
        for _ in range(_EM_ITERATION_COUNT if has_missing else 1):
            if has_missing:
                normal_draws = rng.standard_normal((len(standardised_values), sum(model.loadings.shape)))
                imputed_values = model._impute_standardised(standardised_values, normal_draws)
            _, singular_values, principal_axes = randomized_svd(
                imputed_values / len(imputed_values) ** 0.5, rank, n_iter=2, random_state=0
            )
            residual_variance = (imputed_values**2).mean(0).sum() - singular_values @ singular_values
            # The floor keeps nearly collinear columns from imputing each other without any uncertainty.
            noise_variance = max(residual_variance / (column_count - rank), 2 / len(imputed_values))
            loadings = principal_axes.T * np.sqrt(np.maximum(singular_values**2 - noise_variance, 0))
            model = model._replace(loadings=loadings, noise_std=noise_variance**0.5)
        return model

    def impute_values(self, values: np.ndarray, normal_draws: np.ndarray | None = None) -> np.ndarray:
        """Return `values` with the modelled columns' NaNs replaced by conditional means.

        With `normal_draws` of shape (row, factor + column), they are replaced by conditional draws.
        """
        modelled_values = values[:, self.column_indices]
        standardised_values = self._impute_standardised((modelled_values - self.mean) / self.std, normal_draws)
        estimates = np.clip(self.mean + self.std * standardised_values, self.minimum, self.maximum)
        imputed_values = values.copy()
        imputed_values[:, self.column_indices] = np.where(np.isnan(modelled_values), estimates, modelled_values)
        return imputed_values

    def _impute_standardised(self, standardised_values: np.ndarray, normal_draws: np.ndarray | None) -> np.ndarray:
        imputed_values = standardised_values.copy()
        column_count, rank = self.loadings.shape
        incomplete_indices = np.flatnonzero(np.isnan(standardised_values).any(1))
        chunk_size = max(_CHUNK_ELEMENTS // max(column_count * rank, 1), 1)
        for start in range(0, len(incomplete_indices), chunk_size):
            row_indices = incomplete_indices[start : start + chunk_size]
            missing_mask = np.isnan(standardised_values[row_indices])
            residuals = np.nan_to_num(standardised_values[row_indices])
            prior_draws = 0.0
            if normal_draws is not None:  # Matheron's rule: a prior draw, corrected by the observed entries.
                prior_draws = (
                    normal_draws[row_indices, :rank] @ self.loadings.T
                    + self.noise_std * normal_draws[row_indices, rank:]
                )
                residuals = np.where(missing_mask, 0, residuals - prior_draws)
            precision = (self.loadings.T * ~missing_mask[:, None]) @ self.loadings + self.noise_std**2 * np.eye(rank)
            # One product for each row makes its rounding independent of the other rows, as row hashes require.
            factors = np.linalg.solve(precision, self.loadings.T @ np.ascontiguousarray(residuals)[..., None])
            imputed_values[row_indices] = np.where(
                missing_mask, prior_draws + (self.loadings @ factors)[..., 0], standardised_values[row_indices]
            )
        return imputed_values


@register_state("data.feature_schema")
@dataclass(frozen=True)
class FeatureSchema(TableSchema):
    """The schema of the model's columns: the user's, then the missing-value flags, then the calendar terms.

    Attributes
    ----------
    raw_schema
        The schema of the user's columns.
    flagged_indices
        For each flag, the indices of the columns that were missing in exactly its rows.
    factor_model
        The imputation model of the numeric columns that vary.
    fill_values
        The replacement for a missing value in each of the other user columns.
    calendar_terms
        For each calendar column, the index of its date column and the name of its term.
    valid_ranges
        For each column with extreme training values, its index and the bounds beyond which a value is missing.
    dtypes
        The name of each user column's pandas dtype, which `decode_features` restores.
    """

    raw_schema: TableSchema
    flagged_indices: tuple[tuple[int, ...], ...]
    factor_model: FactorModel = field(compare=False, repr=False)
    fill_values: np.ndarray = field(compare=False, repr=False)
    calendar_terms: tuple[tuple[int, str], ...] = ()
    valid_ranges: ValidRanges = field(default=(), compare=False)
    dtypes: tuple[str, ...] = field(default=(), compare=False, repr=False)

    @classmethod
    def fit(cls, table: Table, derive_columns: bool, valid_ranges: ValidRanges) -> FeatureSchema:
        """Return the schema for a training `table`, whose values outside `valid_ranges` are already NaN."""
        schema = table.columns
        missing_mask = np.isnan(table.values)
        missing_counts = missing_mask.sum(0)
        numeric_mask = np.array([levels is None for levels in schema.levels], bool)
        column_levels = tuple(
            (*levels, MISSING_LEVEL) if levels is not None and missing_count and MISSING_LEVEL not in levels else levels
            for levels, missing_count in zip(schema.levels, missing_counts, strict=True)
        )
        fill_values = np.nan_to_num(table.values[missing_mask.argmin(0), np.arange(len(schema))])
        for index, levels in enumerate(column_levels):
            if levels is not None:
                fill_values[index] = get_level_code(MISSING_LEVEL, levels)

        indices_by_pattern: dict[bytes, list[int]] = {}
        calendar_terms: list[tuple[int, str]] = []
        if derive_columns:
            flag_mask = numeric_mask & (missing_counts >= MIN_MISSING_COUNT) & (missing_counts < len(table))
            for index in np.flatnonzero(flag_mask).tolist():
                indices_by_pattern.setdefault(missing_mask[:, index].tobytes(), []).append(index)
            for index in schema.date_indices:
                calendar_terms += [(index, term) for term in select_calendar_terms(table.values[:, index])]
        derived_names = [f"{schema.names[indices[0]]} {MISSING_LEVEL}" for indices in indices_by_pattern.values()]
        derived_names += [f"{schema.names[index]} ({term})" for index, term in calendar_terms]
        return cls(
            names=(*schema.names, *derived_names),
            levels=column_levels + (None,) * len(derived_names),
            is_named=schema.is_named,
            date_indices=schema.date_indices,
            raw_schema=schema,
            flagged_indices=tuple(map(tuple, indices_by_pattern.values())),
            factor_model=FactorModel.fit(
                table.values, np.flatnonzero(numeric_mask & find_varying_columns(table.values))
            ),
            fill_values=fill_values,
            calendar_terms=tuple(calendar_terms),
            valid_ranges=valid_ranges,
        )

    @property
    def calendar_indices(self) -> range:
        """The indices of the columns that are computed from the columns in `date_indices`."""
        return range(len(self) - len(self.calendar_terms), len(self))

    def read(self, data: TableLike | None, argument: str, *, allow_missing: bool = False) -> Table:
        return data if isinstance(data, Table) else self.encode_raw_values(self.read_raw_values(data, argument))

    def read_raw_values(self, data: TableLike | None, argument: str) -> np.ndarray:
        """Return the user's columns of a later table, with NaN for a missing or an extreme value."""
        values = self.raw_schema.read(data, argument, allow_missing=True).values
        return mask_extreme_values(values, self.raw_schema, self.valid_ranges, argument)

    def encode_raw_values(self, values: np.ndarray) -> Table:
        """Return the model's columns for the (row, column) `values` of the user's columns."""
        missing_mask = np.isnan(values)
        if not missing_mask.any() and len(self) == len(self.raw_schema):
            return Table(values, self)
        imputed_values = self.factor_model.impute_values(values)
        imputed_values = np.where(np.isnan(imputed_values), self.fill_values, imputed_values)
        missing_flags = [missing_mask[:, indices].mean(1) for indices in self.flagged_indices]
        return Table(np.column_stack([imputed_values, *missing_flags, *self._compute_calendar_columns(values)]), self)

    def find_unflagged_missing(self, values: np.ndarray) -> np.ndarray:
        """Return the mask of the missing `values` whose uncertainty the model could not learn from a flag."""
        column_indices = np.setdiff1d(
            self.factor_model.column_indices, [index for indices in self.flagged_indices for index in indices]
        )
        return np.isnan(values) & np.isin(np.arange(values.shape[1]), column_indices)

    def sample_imputations(self, values: np.ndarray, draw_count: int) -> np.ndarray:
        """Return the model's (row, draw, column) values, with random draws at the `find_unflagged_missing` entries.

        All rows share the same stratified normal draws.
        """
        strata = np.tile(ndtri((np.arange(draw_count) + 0.5) / draw_count), (sum(self.factor_model.loadings.shape), 1))
        normal_draws = np.random.default_rng(0).permuted(strata, axis=1).T
        repeated_values = np.repeat(values, draw_count, 0)
        sampled_values = self.factor_model.impute_values(repeated_values, np.tile(normal_draws, (len(values), 1)))
        sampled_mask = self.find_unflagged_missing(repeated_values)
        encoded_values = self.encode_raw_values(repeated_values).values
        np.copyto(encoded_values[:, : values.shape[1]], sampled_values, where=sampled_mask)
        calendar_columns = self._compute_calendar_columns(np.where(sampled_mask, sampled_values, repeated_values))
        for index, column in zip(self.calendar_indices, calendar_columns, strict=True):
            encoded_values[:, index] = column
        return encoded_values.reshape(len(values), draw_count, len(self))

    def _compute_calendar_columns(self, values: np.ndarray) -> list[np.ndarray]:
        return [compute_calendar_term(term, values[:, index]) for index, term in self.calendar_terms]

    def _sample_numeric_rows(self, row_count: int) -> np.ndarray:
        return self.sample_imputations(np.full((1, len(self.raw_schema)), np.nan), row_count)[0]


def read_features(
    X: TableLike | None,
    row_count: int,
    outputs_argument: str,
    *,
    derive_columns: bool = True,
    outputs: np.ndarray | None = None,
    row_indices: np.ndarray | slice = slice(None),
) -> Table[FeatureSchema]:
    """Read the training features.

    Parameters
    ----------
    X
        The features, or None for no features.
    row_count, outputs_argument
        The number of rows of the outputs, and the name of their argument in errors.
    derive_columns
        Whether to append missing-value flags and calendar terms, and to treat extreme values as missing. A user's
        function gets only the user's columns, with their values.
    outputs
        The (row, task) outputs. Without them, no value is treated as extreme.
    row_indices
        The rows, with any repetitions, from which the schema is estimated.
    """
    table = read_table(np.empty((row_count, 0)) if X is None else X, "X", allow_missing=True, allow_dates=True)
    if len(table) != row_count:
        raise ValueError(f"X has {len(table)} rows, but {outputs_argument} has {row_count}.")
    if isinstance(X, Table):
        return table
    valid_ranges = (
        _find_valid_ranges(table.take(row_indices), outputs[row_indices])
        if derive_columns and outputs is not None
        else ()
    )
    values = mask_extreme_values(table.values, table.columns, valid_ranges, "X")
    schema = FeatureSchema.fit(Table(values[row_indices], table.columns), derive_columns, valid_ranges)
    dtypes = () if X is None else read_frame(X, "X")[0].dtypes
    dtype_names = tuple(ORDERED_CATEGORY if getattr(dtype, "ordered", False) else str(dtype) for dtype in dtypes)
    return replace(schema, dtypes=dtype_names).encode_raw_values(values)


def find_extreme_values(values: np.ndarray, valid_ranges: ValidRanges) -> np.ndarray:
    """Return the mask of the (row, column) `values` that are outside `valid_ranges`."""
    extreme_mask = np.zeros(values.shape, bool)
    for index, lower, upper in valid_ranges:
        extreme_mask[:, index] = (values[:, index] < lower) | (values[:, index] > upper)
    return extreme_mask


def mask_extreme_values(
    values: np.ndarray, schema: TableSchema, valid_ranges: ValidRanges, argument: str
) -> np.ndarray:
    """Return `values` with NaN outside `valid_ranges`, and warn once for each column that this changes."""
    if not valid_ranges:
        return values
    extreme_mask = find_extreme_values(values, valid_ranges)
    for index in np.flatnonzero(extreme_mask.any(0)):
        outliers = values[extreme_mask[:, index], index]
        distinct_values = np.unique(outliers)
        formatted_values = [
            str(decode_dates(value).astype("datetime64[D]")) if index in schema.date_indices else f"{value:.10g}"
            for value in distinct_values[:_MAX_SHOWN_VALUES]
        ]
        value_list = ", ".join(formatted_values) + (", ..." if len(distinct_values) > _MAX_SHOWN_VALUES else "")
        warnings.warn(
            f"Column {schema.names[index]!r} of {argument} has an extreme value ({value_list}) in {len(outliers)} of "
            f"{len(values)} rows, which is treated as missing: in training, such values were far from all others and "
            "the outputs did not follow them. Replace it with NaN, or transform the column if the value is valid.",
            skip_file_prefixes=(_PACKAGE_PREFIX,),
        )
    return np.where(extreme_mask, np.nan, values)


def _find_valid_ranges(table: Table, outputs: np.ndarray) -> ValidRanges:
    ranges = [
        (index, *find_valid_range(table.values[:, index], outputs, is_date=index in table.columns.date_indices))
        for index, levels in enumerate(table.columns.levels)
        if levels is None
    ]
    return tuple((index, lower, upper) for index, lower, upper in ranges if np.isfinite([lower, upper]).any())
