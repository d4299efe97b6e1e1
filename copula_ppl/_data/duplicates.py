"""Detection of rows that were recorded more than once.

Equal rows are copies only if the tie is improbable among independent rows. A (covariate) *pattern* is a set of rows
with equal features, after ignoring at most two columns that distinguish copies, and a *class* is a set of rows of one
pattern with equal outputs. Each of three rules is sufficient:

- Replication: the size of every class is a multiple of one small factor, as in a table that was appended to itself.
- Identifying features: equal features are improbable, and nearly every repeated pattern has a single class.
- Identifying outputs: within patterns, tied outputs far outnumber outputs that are one rounding step apart.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from math import comb

import numpy as np
import pandas as pd
from scipy import ndimage, sparse, special, stats
from scipy.sparse import csgraph

from copula_ppl._numerics.cross_validation import MIN_GROUPS

MAX_IGNORED_COLUMNS = 2
"""The number of feature columns in which copies may differ, such as an ID and a timestamp."""

MAX_RANDOM_TIE_FRACTION = 0.15
"""The largest estimated fraction of the ties that may be due to chance. The estimates are mostly upper bounds."""

SIGNIFICANCE_LEVEL = 0.01
"""The p-value that the number of ties must reach. It decides only for a few ties, where an error costs a few rows."""

MAX_RELATIVE_DISAGREEMENT = 0.1
"""Patterns with several classes, over their number for independent outputs. Repeated binary measures exceed it up to a
latent intraclass correlation of 0.98."""

MIN_EXPECTED_DISAGREEMENTS = 5.0
"""With fewer, patterns that all agree are not evidence at the 1% level, since `exp(-5)` is 0.007."""

NEGLIGIBLE_ROW_FRACTION = 0.01
"""Removing this fraction of the rows hardly changes a fit, so the precision of their values is evidence enough."""

MIN_CLASS_COUNT = 20
"""The sizes of this many classes share a factor by chance with a probability of about `2**-20`."""

MAX_REPLICATION_FACTOR = 5
"""More rows in every class suggest a balanced design with a deterministic output, unless the features identify rows."""

POINT_MASS_FRACTION = 0.05
"""An output vector that this fraction of the classes have is a discrete value, and identifies no row."""

_MAX_TIMESTAMP_RELATIVE_RANGE = 0.1
"""A time since an epoch, such as Unix seconds, spans a small fraction of its magnitude."""

_MIN_HEAPING_DIGITS = 0.5
"""Heaping drops at least one digit from half of the tied values."""

_MIN_HEAPING_Z = 2.5
"""The standard errors added to that margin: a one-sided test at about the 1% level."""

_MIN_CONSECUTIVE_FRACTION = 0.9
_MAX_SERIES_CHANGE_FRACTION = 0.25
"""A heuristic: ties are consecutive copies, not a series, if the first fraction of them are adjacent and more than the
second fraction of the classes start another pattern."""

_BLOCK_COUNT = 8
"""The search omits two of this many blocks of columns at a time, so three quarters remain to identify a row."""

_MAX_SEARCH_ROWS = 10_000
_MAX_CANDIDATE_COUNT = 6
_MAX_COMPARED_OUTPUTS = 4
"""These three limits trade the power of the search against its time."""

_HASH_CHUNK_ELEMENTS = 2**16

_STEP_WINDOW = 129
"""A rounding step is the smallest of this many consecutive differences, as it can vary with the magnitude. Unrounded
values then appear to tie by chance in about 2% of the rows."""

_FULL_PRECISION_DIGITS = 11
"""Recorded values have fewer significant digits, and smaller relative differences are floating-point error."""


def find_original_rows(
    features: np.ndarray, outputs: np.ndarray, label_indices: Collection[int] = (), date_indices: Collection[int] = ()
) -> np.ndarray:
    """Return, for each row, the index of the first row that it is a copy of, which may be the row itself.

    Parameters
    ----------
    features, outputs
        (row, column) values, with NaN for a missing value.
    label_indices, date_indices
        The columns of `features` that hold level codes, and those that hold dates.
    """
    original_row_indices = np.arange(len(outputs))
    outputs = np.asarray(outputs, float)
    output_hashes = _hash_blocks(outputs, 1)[0]
    if not outputs.shape[1] or not _find_tied_hashes(output_hashes).any():
        return original_row_indices
    block_hashes = _hash_blocks(features, _BLOCK_COUNT)
    candidate_column_sets = _find_ignored_columns(features, block_hashes, output_hashes)
    if not candidate_column_sets:
        return original_row_indices
    table = _HashedTable(features, outputs, block_hashes.sum(0), output_hashes, label_indices, date_indices)
    partitions = [
        _Partition(table, ignored_indices, np.arange(len(outputs))) for ignored_indices in candidate_column_sets
    ]
    replicated_partition = max(partitions, key=lambda partition: partition.replication_factor)
    if replicated_partition.replication_factor > 1:
        original_row_indices = replicated_partition.pair_replicates()
    # Each candidate sees only the remaining rows, so that true copies are no evidence for its random ties.
    for partition in partitions:
        row_indices = np.flatnonzero(original_row_indices == np.arange(len(outputs)))
        if len(row_indices) < len(outputs):
            partition = _Partition(table, partition.ignored_columns, row_indices)
        copy_mask = partition.find_copied_classes()[partition.classes]
        original_row_indices[row_indices[copy_mask]] = partition.class_rows[partition.classes[copy_mask]]
        original_row_indices = original_row_indices[original_row_indices]
    return original_row_indices


def merge_groups(groups: np.ndarray | None, original_row_indices: np.ndarray) -> np.ndarray | None:
    """Return the codes, in order of first appearance, of the connected components of `groups` and the copies.

    The result is `groups` if there are no copies, or if merging would leave too few components to hold one out.
    """
    row_indices = np.arange(len(original_row_indices))
    codes = row_indices if groups is None else pd.factorize(groups)[0]
    if np.array_equal(original_row_indices, row_indices):
        return None if groups is None else codes
    adjacency = sparse.coo_array(
        (np.ones(len(row_indices), bool), (codes, codes[original_row_indices])), shape=(codes.max() + 1,) * 2
    )
    component_count, components = csgraph.connected_components(adjacency, directed=False)
    if component_count < MIN_GROUPS:
        return None if groups is None else codes
    return pd.factorize(components[codes])[0]


def hash_rows(*tables: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each row of the concatenated `tables`. All NaNs are equal, and so are 0.0 and -0.0.

    Saved files hold these values, so they must not change.
    """
    columns = [np.where(np.isnan(column), np.nan, column + 0.0) for table in tables for column in table.T]
    frame = pd.DataFrame(dict(enumerate([np.zeros(len(tables[0])), *columns])), copy=False)
    return pd.util.hash_pandas_object(frame, index=False).to_numpy()


@dataclass(frozen=True)
class _HashedTable:
    """The arguments of `find_original_rows`, and each row's sums of `_hash_entries`."""

    features: np.ndarray
    outputs: np.ndarray
    feature_hashes: np.ndarray
    output_hashes: np.ndarray
    label_indices: Collection[int]
    date_indices: Collection[int]

    def is_identifier(self, column_index: int) -> bool:
        """Return whether a feature could be an ID, a batch or a time, as opposed to a continuous measurement."""
        if column_index in self.label_indices or column_index in self.date_indices:
            return True
        column_values = self.features[:, column_index]
        column_values = column_values[~np.isnan(column_values)]
        differences = np.diff(column_values)
        is_monotone = (differences >= 0).all() or (differences <= 0).all()
        is_integer = (column_values == np.rint(column_values)).all()
        return bool(
            is_monotone or is_integer or np.ptp(column_values) < _MAX_TIMESTAMP_RELATIVE_RANGE * column_values.min()
        )


class _Partition:
    """The patterns and classes of some `row_indices` of a table, numbered in order of first appearance."""

    def __init__(self, table: _HashedTable, ignored_columns: tuple[int, ...], row_indices: np.ndarray) -> None:
        self.table = table
        self.ignored_columns = ignored_columns
        self.row_indices = row_indices
        ignored_indices = np.array(ignored_columns, int)
        ignored_hashes = _hash_entries(table.features[np.ix_(row_indices, ignored_indices)], ignored_indices).sum(1)
        self.pattern_hashes = table.feature_hashes[row_indices] - ignored_hashes
        self.classes = pd.factorize(_combine_hashes(self.pattern_hashes, table.output_hashes[row_indices]))[0]
        self.class_sizes = np.bincount(self.classes)
        self.first_indices = _find_first_indices(self.classes)
        self.class_rows = row_indices[self.first_indices]

    @cached_property
    def class_patterns(self) -> np.ndarray:
        return pd.factorize(self.pattern_hashes[self.first_indices])[0]

    @cached_property
    def output_frequencies(self) -> np.ndarray:
        """For each class, the fraction of the classes that are in other patterns and have its outputs."""
        codes = pd.factorize(self.table.output_hashes[self.class_rows])[0]
        return (np.bincount(codes)[codes] - 1) / len(codes)

    @cached_property
    def oversized_mask(self) -> np.ndarray:
        """The classes that are larger than resampling makes any class, such as those of a point mass."""
        return self.class_sizes > stats.poisson.isf(
            SIGNIFICANCE_LEVEL / len(self.class_sizes), np.median(self.class_sizes) + 0.5
        )

    @cached_property
    def replication_factor(self) -> int:
        """The number of times that the whole table was appended, or 1."""
        factor = int(np.gcd.reduce(self.class_sizes))
        is_plausible = 1 < factor <= MAX_REPLICATION_FACTOR and len(self.class_sizes) >= MIN_CLASS_COUNT
        return factor if is_plausible and all(map(self.table.is_identifier, self.ignored_columns)) else 1

    def pair_replicates(self) -> np.ndarray:
        """Return each row's original, such that a class keeps one row in `replication_factor`."""
        order = np.argsort(self.classes, kind="stable")
        row_class_sizes = self.class_sizes[self.classes[order]]
        class_offsets = self.class_sizes.cumsum()[self.classes[order]] - row_class_sizes
        original_row_indices = np.empty_like(order)
        original_row_indices[order] = order[
            class_offsets + (np.arange(len(order)) - class_offsets) % (row_class_sizes // self.replication_factor)
        ]
        return self.row_indices[original_row_indices]

    def find_copied_classes(self) -> np.ndarray:
        """Return the mask of the classes whose rows are copies of their first row."""
        if self.class_sizes.max() == 1:
            return np.zeros(len(self.class_sizes), bool)
        copied_mask = self._apply_feature_rule()
        return copied_mask if copied_mask.any() else self._apply_output_rule()

    def _is_significant_excess(self, tie_count: int, expected_count: float) -> bool:
        """Test a Poisson `tie_count`, with a Bonferroni correction for the choice of the ignored columns."""
        test_count = comb(self.table.features.shape[1], len(self.ignored_columns))
        if expected_count >= MAX_RANDOM_TIE_FRACTION * tie_count:
            return False
        return bool(special.gammainc(tie_count, expected_count) * test_count < SIGNIFICANCE_LEVEL)

    def _is_negligible(self, class_mask: np.ndarray) -> bool:
        return bool((self.class_sizes[class_mask] - 1).sum() <= max(NEGLIGIBLE_ROW_FRACTION * len(self.row_indices), 2))

    def _apply_feature_rule(self) -> np.ndarray:
        """Return the mask of the classes that are copies because their features identify a row."""
        empty_mask = np.zeros(len(self.class_sizes), bool)
        column_indices = np.setdiff1d(np.arange(self.table.features.shape[1]), self.ignored_columns)
        mixed_mask = np.bincount(self.class_patterns) > 1
        pattern_sizes = np.bincount(self.class_patterns, self.class_sizes)
        first_class_indices = _find_first_indices(self.class_patterns)
        tied_mask = self.class_sizes > 1
        # A repeated pattern agrees by chance if all its other rows have the outputs of its first.
        expected_mixed_count = (1 - self.output_frequencies[first_class_indices] ** (pattern_sizes - 1)).sum()
        if not len(column_indices) or mixed_mask.sum() > MAX_RELATIVE_DISAGREEMENT * expected_mixed_count:
            return empty_mask
        if expected_mixed_count < MIN_EXPECTED_DISAGREEMENTS and mixed_mask.size < 2 * tied_mask.sum():
            return empty_mask

        pattern_features = self.table.features[np.ix_(self.class_rows[first_class_indices], column_indices)]
        if (oversized_indices := np.flatnonzero(self.oversized_mask)).size:
            # One row may have been copied many times. A default value, such as all zeros, has few digits.
            pattern_indices = self.class_patterns[oversized_indices]
            median_digit_count = np.median(_count_digits(pattern_features[:_MAX_SEARCH_ROWS]).sum(1))
            precise_mask = _count_digits(pattern_features[pattern_indices]).sum(1) > max(
                median_digit_count / 2, 2 * len(column_indices)
            )
            tied_mask[oversized_indices] = precise_mask & ~mixed_mask[pattern_indices]
        label_mask = np.isin(column_indices, list(self.table.label_indices))
        expected_count = _estimate_feature_ties(pattern_features, label_mask)
        if self._is_significant_excess(int(tied_mask.sum()), expected_count):
            return tied_mask
        tied_digit_counts = _count_digits(pattern_features[self.class_patterns[tied_mask]])
        is_precise = (tied_digit_counts == _FULL_PRECISION_DIGITS).any(1).all() and len(column_indices) == 1
        return tied_mask if is_precise and self._is_negligible(tied_mask) else empty_mask

    def _apply_output_rule(self) -> np.ndarray:
        """Return the mask of the classes that are copies because their outputs identify a row of their pattern."""
        empty_mask = np.zeros(len(self.class_sizes), bool)
        eligible_mask = (self.output_frequencies < POINT_MASS_FRACTION) & ~self.oversized_mask
        tied_mask = eligible_mask & (self.class_sizes > 1)
        if len(self.class_sizes) < MIN_CLASS_COUNT or not tied_mask.any():
            return empty_mask
        class_counts = np.bincount(self.class_patterns)
        expected_tie_counts = (class_counts[self.class_patterns] - 1) * self.output_frequencies
        if not self._is_significant_excess(int(tied_mask.sum()), expected_tie_counts[eligible_mask].sum() / 2):
            return empty_mask
        # Outputs that hardly vary within patterns may be a function of discrete features. They are then copies only if
        # they also differ between the patterns, which the table does not cover many times over.
        if (class_counts > 1).mean() < NEGLIGIBLE_ROW_FRACTION and (
            (self.output_frequencies > 0).mean() > 0.5 or self.class_sizes.mean() > 2
        ):
            return empty_mask
        if not all(map(self.table.is_identifier, self.ignored_columns)) or self._is_persistent_series(tied_mask):
            return empty_mask

        outputs = self.table.outputs[self.class_rows]
        tied_digit_counts = _count_digits(outputs[tied_mask])
        if len(singleton_outputs := outputs[self.class_sizes == 1][:_MAX_SEARCH_ROWS]) > 1:
            # Copying is independent of the values, whereas heaping and point masses prefer round ones.
            singleton_digit_counts = _count_digits(singleton_outputs).sum(1)
            standard_error = singleton_digit_counts.std() * np.sqrt(
                1 / len(tied_digit_counts) + 1 / len(singleton_digit_counts)
            )
            if (
                tied_digit_counts.sum(1).mean()
                < singleton_digit_counts.mean() - _MIN_HEAPING_DIGITS - _MIN_HEAPING_Z * standard_error
            ):
                return empty_mask
        if self._is_significant_excess(int(tied_mask.sum()), _estimate_output_ties(outputs, self.class_patterns)):
            return tied_mask
        is_precise = (tied_digit_counts == _FULL_PRECISION_DIGITS).any(1).all()
        return tied_mask if is_precise and self._is_negligible(tied_mask) else empty_mask

    def _is_persistent_series(self, tied_mask: np.ndarray) -> bool:
        """Return whether the ties are runs of an output that stays constant for a while within its pattern."""
        if not self.ignored_columns or self._is_negligible(tied_mask):
            return False
        pattern_indices = self.class_patterns[self.classes]
        tied_class_sizes = self.class_sizes[tied_mask]
        max_run_count = (tied_class_sizes - 1).sum()

        def count_adjacent_ties(order: np.ndarray) -> int:
            classes = self.classes[order]
            return int(((classes[1:] == classes[:-1]) & tied_mask[classes[1:]]).sum())

        # A series keeps its pattern when its output changes. Consecutive copies are followed by a row of any pattern.
        is_consecutive = (
            count_adjacent_ties(np.arange(len(pattern_indices))) > _MIN_CONSECUTIVE_FRACTION * max_run_count
        )
        if is_consecutive and (np.diff(self.class_patterns) != 0).mean() > _MAX_SERIES_CHANGE_FRACTION:
            return False
        expected_count = (
            tied_class_sizes * (tied_class_sizes - 1) / np.bincount(pattern_indices)[self.class_patterns[tied_mask]]
        ).sum()
        time_column_indices = [
            column_index for column_index in self.ignored_columns if column_index not in self.table.label_indices
        ]
        times = [
            np.arange(len(pattern_indices)),
            *(self.table.features[self.row_indices, column_index] for column_index in time_column_indices),
        ]
        adjacent_count = max(count_adjacent_ties(np.lexsort((time, pattern_indices))) for time in times)
        return bool(adjacent_count > (expected_count + max_run_count) / 2)


def _find_ignored_columns(
    features: np.ndarray, block_hashes: np.ndarray, output_hashes: np.ndarray
) -> list[tuple[int, ...]]:
    """Return the most frequent small sets of columns in which rows with equal outputs differ, smallest first."""
    # Rows that differ in two columns agree in one of any three disjoint sets of columns.
    subset_count = MAX_IGNORED_COLUMNS + 1
    subset_hashes = [
        _combine_hashes(block_hashes[start::subset_count].sum(0), output_hashes) for start in range(subset_count)
    ]
    row_indices = np.flatnonzero(np.any([_find_tied_hashes(hashes) for hashes in subset_hashes], 0))
    # A narrow table keeps one empty block, with which a single column is omitted.
    block_hashes = block_hashes[: features.shape[1] + 1, row_indices]
    row_hashes = _combine_hashes(block_hashes.sum(0), output_hashes[row_indices])
    # Sampling by the hash keeps equal rows together.
    max_hash = np.uint64((2**64 - 1) * min(_MAX_SEARCH_ROWS, len(row_indices)) // max(len(row_indices), 1))
    pair_counts: Counter[tuple[int, ...]] = Counter()
    for first_block_hashes, second_block_hashes in combinations(block_hashes, MAX_IGNORED_COLUMNS):
        hashes = row_hashes - first_block_hashes - second_block_hashes
        sample_indices = np.flatnonzero(hashes <= max_hash)[: 2 * _MAX_SEARCH_ROWS]
        sample_indices = sample_indices[np.argsort(hashes[sample_indices], kind="stable")]
        pair_indices = np.flatnonzero(hashes[sample_indices[1:]] == hashes[sample_indices[:-1]])
        earlier_features = features[row_indices[sample_indices[pair_indices]]]
        later_features = features[row_indices[sample_indices[pair_indices + 1]]]
        difference_mask = (earlier_features != later_features) & ~(
            np.isnan(earlier_features) & np.isnan(later_features)
        )
        difference_mask = difference_mask[difference_mask.any(1) & (difference_mask.sum(1) <= MAX_IGNORED_COLUMNS)]
        if len(difference_mask):
            last_column_index = difference_mask.shape[1] - 1
            keys = (
                difference_mask.argmax(1) * difference_mask.shape[1]
                + last_column_index
                - difference_mask[:, ::-1].argmax(1)
            )
            for key, pair_count in zip(*np.unique(keys, return_counts=True), strict=True):
                column_indices = tuple(sorted(set(divmod(int(key), difference_mask.shape[1]))))
                pair_counts[column_indices] = max(pair_counts[column_indices], int(pair_count))
    candidate_column_sets = sorted(
        (column_indices for column_indices, _ in pair_counts.most_common(_MAX_CANDIDATE_COUNT)), key=len
    )
    return [(), *candidate_column_sets] if _find_tied_hashes(row_hashes).any() else candidate_column_sets


def _estimate_feature_ties(features: np.ndarray, label_mask: np.ndarray) -> float:
    """Return the expected number of random ties among rows like the distinct (row, column) `features`.

    It is the larger of two estimates: for independent columns, and from the pairs of rows that differ in one column.
    """
    pair_count = len(features) * (len(features) - 1) / 2
    if not pair_count:
        return np.inf
    row_hashes = _hash_blocks(features, 1)[0]
    independent_count = pair_count
    neighbor_count = 0.0
    for column_index, column_values in enumerate(features.T):
        hashes = _hash_entries(column_values[:, None], np.array([column_index]))[:, 0]
        probability = _count_tied_pairs(hashes) / pair_count
        if probability == 1:
            continue
        # Distinct rows hide the ties of a column that identifies them, but its levels or rounding steps imply them.
        distinct_values = np.unique(column_values)[:, None]
        patterns = np.zeros(len(distinct_values), int)
        implied_count = (
            len(distinct_values) / 2 if label_mask[column_index] else _estimate_output_ties(distinct_values, patterns)
        )
        probability = max(probability, min(implied_count / pair_count, 0.5))
        independent_count *= probability
        neighbor_count += _count_tied_pairs(row_hashes - hashes) * min(probability / (1 - probability), 1.0)
    return max(independent_count, neighbor_count)


def _estimate_output_ties(outputs: np.ndarray, patterns: np.ndarray) -> float:
    """Return the number of ties that rounding gives within `patterns`, among rows like the distinct `outputs`.

    For a smooth density, a tie is at most as frequent as a difference of one rounding step. Lexicographic neighbours
    count by their inverse squared distance in steps, so that the estimate is positive without such a difference.
    """
    distinct_counts = [len(np.unique(output_values[:_MAX_SEARCH_ROWS])) for output_values in outputs.T]
    outputs = outputs[:, np.argsort(distinct_counts, kind="stable")[-_MAX_COMPARED_OUTPUTS:]]
    order = np.lexsort((*outputs.T[::-1], patterns))
    patterns = patterns[order]
    distances = np.where(patterns[1:] == patterns[:-1], 1.0, np.inf)
    for output_values in outputs[order].T:
        rounding_steps = _estimate_rounding_steps(output_values, patterns)
        distances = np.fmax(
            distances, np.abs(np.diff(output_values)) / np.maximum(rounding_steps[1:], rounding_steps[:-1])
        )
        distances[np.diff(np.isnan(output_values))] = np.inf
    return float((distances**-2).sum())


def _estimate_rounding_steps(values: np.ndarray, patterns: np.ndarray) -> np.ndarray:
    """Return an upper bound of the rounding step at each of `values`, from the differences within `patterns`."""
    order = np.lexsort((values, patterns))
    differences = np.diff(values[order])
    tolerance = np.fmax.reduce(np.abs(values), initial=0.0) * 10.0 ** -(_FULL_PRECISION_DIGITS + 2)
    difference_indices = np.flatnonzero((np.diff(patterns[order]) == 0) & (differences > tolerance))
    if not len(difference_indices):
        return np.full(len(values), np.inf)
    differences = differences[difference_indices]
    # Equal consecutive differences show the step of a pattern whose scale is not that of the other patterns.
    regular_mask = np.abs(np.diff(differences, prepend=np.inf)) < 1e-6 * differences
    local_steps = np.where(regular_mask, differences, ndimage.minimum_filter1d(differences, _STEP_WINDOW))
    rounding_steps = np.empty(len(values))
    rounding_steps[order] = local_steps[
        np.minimum(np.searchsorted(difference_indices, np.arange(len(values))), len(difference_indices) - 1)
    ]
    return rounding_steps


def _count_digits(values: np.ndarray) -> np.ndarray:
    """Return the number of significant digits of each value, up to `_FULL_PRECISION_DIGITS`; 0 for zero and NaN."""
    magnitudes = np.abs(np.nan_to_num(values))
    exponents = np.floor(np.log10(np.maximum(magnitudes, 1e-250))) - (_FULL_PRECISION_DIGITS + 2)
    mantissas = np.rint(magnitudes / 10.0**exponents).astype(np.int64)
    return np.sum([mantissas % 10 ** (power + 4) != 0 for power in range(_FULL_PRECISION_DIGITS)], 0)


def _hash_entries(values: np.ndarray, column_indices: np.ndarray) -> np.ndarray:
    """Return the SplitMix64 hash of each entry and its column. Their sum hashes a row, and can omit any column."""
    canonical_values = np.add(values, 0.0, dtype=np.float64)
    canonical_values[np.isnan(canonical_values)] = np.nan
    hashes = canonical_values.view(np.uint64)
    hashes += (column_indices.astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        hashes ^= hashes >> shift
        hashes *= np.uint64(multiplier)
    return hashes ^ (hashes >> 31)


def _hash_blocks(values: np.ndarray, block_count: int) -> np.ndarray:
    """Return the (block, row) sums of `_hash_entries`, with the columns assigned to the blocks round-robin."""
    hashes = np.empty((block_count, len(values)), np.uint64)
    chunk_size = _HASH_CHUNK_ELEMENTS // (values.shape[1] + 1) + 1
    for start in range(0, len(values), chunk_size):
        entry_hashes = _hash_entries(values[start : start + chunk_size], np.arange(values.shape[1])).T.copy()
        for block_index in range(block_count):
            hashes[block_index, start : start + chunk_size] = entry_hashes[block_index::block_count].sum(0)
    return hashes


def _combine_hashes(feature_hashes: np.ndarray, output_hashes: np.ndarray) -> np.ndarray:
    """Return the hashes of whole rows. The odd multiplier tells a feature from the output with the same index."""
    return feature_hashes + output_hashes * np.uint64(0xD6E8FEB86659FD93)


def _find_tied_hashes(hashes: np.ndarray) -> np.ndarray:
    """Return the mask of the `hashes` that occur more than once."""
    if np.diff(np.sort(hashes)).all():
        return np.zeros(len(hashes), bool)
    codes = pd.factorize(hashes)[0]
    return np.bincount(codes)[codes] > 1


def _count_tied_pairs(hashes: np.ndarray) -> float:
    counts = np.unique(hashes, return_counts=True)[1]
    return float(counts @ (counts - 1) / 2)


def _find_first_indices(codes: np.ndarray) -> np.ndarray:
    """Return the first index of each of `codes`, which are numbered in order of first appearance."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))
