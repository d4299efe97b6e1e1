"""The (train, test) splits that the `cv` argument of `compare` describes, and the selection of their rows."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike
from pandas.api.types import infer_dtype
from sklearn.model_selection import (
    RepeatedStratifiedKFold,
    StratifiedGroupKFold,
    StratifiedKFold,
    StratifiedShuffleSplit,
)
from sklearn.utils import _safe_indexing, indexable

from copula_ppl._data.observations import Observations
from copula_ppl._data.tables import TableLike, read_frame
from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl._runtime.validation import check_count

_STRATIFIED_SPLITTERS = (StratifiedKFold, StratifiedGroupKFold, StratifiedShuffleSplit, RepeatedStratifiedKFold)


@runtime_checkable
class Splitter(Protocol):
    """A scikit-learn cross-validator."""

    def split(
        self, X: TableLike, y: TableLike, /, groups: np.ndarray | None
    ) -> Iterable[tuple[ArrayLike, ArrayLike]]: ...


type CrossValidation = int | Splitter | Iterable[tuple[ArrayLike, ArrayLike]]


class Split(NamedTuple):
    train_indices: np.ndarray
    test_indices: np.ndarray


def create_splits(
    cv: CrossValidation, X: TableLike | None, outputs: Observations, groups: TableLike | None, folds: FoldAssignment
) -> list[Split]:
    """Return the validated splits. `folds` supplies them if `cv` is a number of folds."""
    if isinstance(cv, int | np.integer):
        check_count("cv", cv, minimum=2)
        row_folds = folds.assign_task_folds(~np.isnan(outputs.values), int(cv))
        pairs = [(row_folds != fold, row_folds == fold) for fold in np.unique(row_folds)]
    elif isinstance(cv, str) or not isinstance(cv, Splitter | Iterable):
        raise ValueError(f"cv must be an integer, a splitter or an iterable of (train, test) pairs, got {cv!r}.")
    else:
        pairs = _run_splitter(cv, X, outputs, groups) if isinstance(cv, Splitter) else list(cv)
    if not pairs:
        raise ValueError("cv has no splits. If it is a generator, it may be exhausted.")
    return [_read_split(pair, f"Split {index} of cv", len(outputs)) for index, pair in enumerate(pairs)]


def _run_splitter(
    splitter: Splitter, X: TableLike | None, outputs: Observations, groups: TableLike | None
) -> list[tuple[ArrayLike, ArrayLike]]:
    features = np.empty((len(outputs), 0)) if X is None else convert_to_indexable(X)
    if isinstance(splitter, _STRATIFIED_SPLITTERS):
        y = _compute_strata(outputs)
    else:
        y = outputs.values[:, 0] if len(outputs.columns) == 1 else outputs.values
    try:
        return list(splitter.split(features, y, groups=_get_group_labels(groups, outputs.groups)))
    except ValueError as error:
        raise ValueError(f"cv={splitter!r} cannot split these rows: {error}") from error


def _compute_strata(outputs: Observations) -> np.ndarray:
    """Return a label for each row's combination of the binary and categorical outputs, or else of the integer ones."""
    values = np.nan_to_num(outputs.values, nan=np.inf)
    categorical_mask = np.array(
        [levels is not None or outputs.is_binary(task) for task, levels in enumerate(outputs.declared_levels)]
    )
    task_mask = categorical_mask if categorical_mask.any() else (values == np.round(values)).all(0)
    if not task_mask.any():
        raise ValueError(
            "cv is a stratified splitter, but Y has no binary, categorical or integer column. To stratify by other "
            "labels, pass cv=splitter.split(X, labels)."
        )
    return np.unique(values[:, task_mask], axis=0, return_inverse=True)[1].ravel()


def _get_group_labels(groups: TableLike | None, group_codes: np.ndarray | None) -> np.ndarray | None:
    """Return the user's labels, whose order decides a splitter's folds, or the codes if the labels cannot be sorted."""
    if group_codes is None:
        return None
    labels = read_frame(groups, "groups")[0].iloc[:, 0].to_numpy()
    if infer_dtype(labels).startswith("mixed"):
        return group_codes
    # One label for each code, as `fit` reads several spellings as the same group.
    first_indices = np.unique(group_codes, return_index=True)[1]
    return labels[first_indices][group_codes]


def _read_split(pair: tuple[ArrayLike, ArrayLike], description: str, row_count: int) -> Split:
    try:
        train_selection, test_selection = pair
    except TypeError, ValueError:
        raise ValueError(f"{description} must be a (train, test) pair of row indices.") from None
    split = Split(
        _read_row_indices(train_selection, description, row_count),
        _read_row_indices(test_selection, description, row_count),
    )
    shared_indices = np.intersect1d(split.train_indices, split.test_indices)
    if len(shared_indices):
        raise ValueError(f"{description} has row {shared_indices[0]} in both its training set and its test set.")
    return split


def _read_row_indices(selection: ArrayLike, description: str, row_count: int) -> np.ndarray:
    try:
        row_indices = np.arange(row_count)[selection if isinstance(selection, slice) else np.asarray(selection)]
    except IndexError, ValueError:
        row_indices = np.empty(0)
    if row_indices.ndim != 1 or not len(row_indices):
        raise ValueError(
            f"{description} must hold two non-empty sets of rows: integer indices below {row_count}, or boolean "
            f"masks of length {row_count}."
        )
    return row_indices


def select_rows(table: TableLike | None, row_indices: np.ndarray) -> TableLike | None:
    """Return the rows of `table` at `row_indices`. A dict of columns becomes a frame.

    Any other table keeps its type, because a pipeline may take features that the model cannot read.
    """
    if table is None:
        return None
    return _safe_indexing(convert_to_indexable(table), row_indices)


def convert_to_indexable(table: TableLike) -> TableLike:
    """Return `table` in a form whose rows scikit-learn can count and select."""
    return read_frame(table, "The table")[0] if isinstance(table, Mapping) else indexable(table)[0]


def check_row_count(X: TableLike | None, expected_count: int) -> None:
    """Raise `ValueError` unless `X` is None or has `expected_count` rows, the number in `Y`."""
    if X is None:
        return
    shape = getattr(X, "shape", ())
    row_count = shape[0] if shape else len(read_frame(X, "X")[0])
    if row_count != expected_count:
        raise ValueError(f"X has {row_count} rows, but Y has {expected_count}.")
