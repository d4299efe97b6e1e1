"""The user's scikit-learn regressors: their names, and their clones for each task and fold."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.design import Design
from copula_ppl._data.features import FeatureSchema
from copula_ppl._data.frames import UnseenLabels, decode_features
from copula_ppl._numerics.level_effects import LevelEffects, LevelFit
from copula_ppl._runtime.executor import create_progress_bar, get_executor
from copula_ppl.marginals._response import Response
from copula_ppl.marginals.stacking._ensemble import BUILTIN_LEARNERS
from copula_ppl.marginals.stacking._prediction_links import PredictionLink
from copula_ppl.storage import register_state

_FOLD_COUNT = 5
_MAX_UNMERGED_BLOCKS = 6
"""Up to this many validation blocks are a fold each."""

_RESERVED_NAMES = ("auto", "family", "learners")


class LearnerSettings(NamedTuple):
    """Whether the `learners` argument includes the built-in learners, and its regressors by name."""

    has_builtin: bool
    regressors: dict[str, BaseEstimator]


def list_learners(learners: object) -> list[Any]:
    """Return the entries of the `learners` argument, which may be a single one."""
    return list(learners) if isinstance(learners, list | tuple) else [learners]


def name_learners(learners: object) -> list[tuple[str, Any]]:
    """Return each entry's name and value. An unnamed one has that of its class, as in `make_pipeline`."""
    entries = list_learners(learners)
    default_names = [entry if isinstance(entry, str) else type(entry).__name__.lower() for entry in entries]
    name_counts = Counter(default_names)
    named_entries = []
    for index, (name, entry) in enumerate(zip(default_names, entries, strict=True)):
        if isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[0], str):
            named_entries.append(entry)
        else:
            suffix = f"-{default_names[: index + 1].count(name)}" if name_counts[name] > 1 else ""
            named_entries.append((name + suffix, entry))
    return named_entries


def read_learners(learners: object) -> LearnerSettings:
    """Validate the `learners` argument of `cp.Stack`."""
    has_builtin = False
    regressors: dict[str, BaseEstimator] = {}
    for name, learner in name_learners(learners):
        if isinstance(learner, str) and learner == "auto":
            has_builtin = True
            continue
        is_estimator = isinstance(learner, BaseEstimator) and hasattr(learner, "fit") and hasattr(learner, "predict")
        if not is_estimator or get_tags(learner).estimator_type not in ("regressor", None):
            raise ValueError(
                f"learners must be 'auto', or a list of 'auto' and scikit-learn regressors, but has {learner!r:.80}."
            )
        if name in regressors or name in _RESERVED_NAMES or "__" in name:
            raise ValueError(
                f"learners has the name {name!r}. Names must be distinct, lack '__', and be none of {_RESERVED_NAMES}."
            )
        regressors[name] = learner
    if has_builtin and (shared_names := [name for name in regressors if name in BUILTIN_LEARNERS]):
        raise ValueError(f"learners has the name {shared_names[0]!r}, which is that of a built-in learner. Rename it.")
    if not has_builtin and not regressors:
        raise ValueError("learners is empty. Pass 'auto', or a list with a scikit-learn regressor.")
    return LearnerSettings(has_builtin, regressors)


class TaskModels(NamedTuple):
    """One learner's clones for one task, by fold, and whether they predict in the output's units."""

    models: dict[int, Any]
    has_raw_target: bool


@register_state("stacking.fold_models")
@dataclass(frozen=True)
class FoldModels:
    """All that determines the fitted clones. A file stores it without `learners`, and the clones are refitted.

    Attributes
    ----------
    learners
        The unfitted regressors.
    features, folds
        The (row, column) training features, and each (row, task) entry's fold.
    targets, outputs
        The (row, task) standardised targets, and their values in the outputs' units. Both have NaN at missing values.
    seed
        Replaces each `random_state` of a learner that is None.
    """

    learners: list[BaseEstimator]
    names: tuple[str, ...]
    schema: FeatureSchema
    features: np.ndarray
    folds: np.ndarray
    targets: np.ndarray
    outputs: np.ndarray
    seed: int

    @cached_property
    def fitted(self) -> list[list[TaskModels]]:
        """The clones, by learner and task."""
        task_count = self.targets.shape[1]
        with create_progress_bar("Your learners", len(self.learners) * task_count) as progress_bar:

            def fit_task(indices: tuple[int, int]) -> TaskModels:
                models = self._fit_task(*indices)
                progress_bar.update()
                return models

            pairs = [(index, task) for index in range(len(self.learners)) for task in range(task_count)]
            results = get_executor().map_local(fit_task, pairs)
        return [results[start : start + task_count] for start in range(0, len(results), task_count)]

    def decode_features(self, index: int, features: np.ndarray, unseen_labels: UnseenLabels) -> Any:
        """Return the table that the learner `index` gets. It has imputed values if the learner rejects NaN."""
        learner = self.learners[index]
        accepts_missing = isinstance(learner, Pipeline) or get_tags(learner).input_tags.allow_nan
        return decode_features(self.schema, features, accepts_missing, unseen_labels)

    def _fit_task(self, index: int, task: int) -> TaskModels:
        """Fit the standardised target, or the output itself if the learner rejects that, as a Poisson loss does."""
        errors = []
        for has_raw_target, y in enumerate((self.targets[:, task], self.outputs[:, task])):
            try:
                with np.errstate(invalid="ignore", divide="ignore"):
                    return TaskModels(self._fit_folds(index, y, self.folds[:, task]), bool(has_raw_target))
            except Exception as error:  # The user's code may raise anything.
                errors.append(error)
        raise ValueError(f"The learner {self.names[index]!r} failed to fit: {errors[0]!r}") from errors[0]

    def _fit_folds(self, index: int, y: np.ndarray, folds: np.ndarray) -> dict[int, Any]:
        models = {}
        for fold in np.unique(folds).tolist():
            model = clone(self.learners[index])
            unseeded_names = [
                name
                for name, value in model.get_params().items()
                if name.rpartition("__")[2] == "random_state" and value is None
            ]
            model.set_params(**dict.fromkeys(unseeded_names, self.seed + fold))
            row_mask = (folds != fold) & ~np.isnan(y)
            model.fit(self.decode_features(index, self.features[row_mask], {}), y[row_mask])
            models[fold] = model
        return models


@register_state("stacking.user_learners")
@dataclass(frozen=True)
class UserLearners:
    """A map from (row, column) features to (row, task, learner) standardised locations, less the levels' effects.

    A new row gets the mean of the folds' clones.

    Attributes
    ----------
    links, design, level_effects
        They map a prediction in the output's units to the scale of the targets.
    unseen_labels
        The labels of the table that is being predicted, which its codes do not determine.
    """

    fold_models: FoldModels
    links: tuple[PredictionLink, ...]
    design: Design
    level_effects: LevelEffects | None
    unseen_labels: UnseenLabels = field(default_factory=dict)

    @classmethod
    def from_dataset(
        cls,
        regressors: dict[str, BaseEstimator],
        dataset: Dataset,
        response: Response,
        design: Design,
        levels: LevelFit,
        targets: np.ndarray,
        blocks: np.ndarray,
        seed: int,
    ) -> UserLearners:
        features = dataset.features.values
        outputs = np.where(np.isnan(targets), np.nan, dataset.outputs.values)
        folds = np.stack([_assign_folds(blocks, row_mask) for row_mask in ~np.isnan(targets.T)], 1)
        learners = [clone(regressor) for regressor in regressors.values()]
        models = FoldModels(
            learners, tuple(regressors), dataset.features.columns, features, folds, targets, outputs, seed
        )
        links = tuple(
            PredictionLink.from_response(response, task, features, y) for task, y in enumerate(dataset.outputs.values.T)
        )
        return cls(models, links, design, levels.effects if design.categorical_features else None)

    @property
    def names(self) -> tuple[str, ...]:
        return self.fold_models.names

    def __call__(self, features: np.ndarray, learner_indices: Sequence[int] | None = None) -> np.ndarray:
        effects = np.zeros((len(features), len(self.links)))
        if self.level_effects is not None:
            effects = self.level_effects.predict(self.design.get_factors(features))[0]
        locations = []
        for index in range(len(self.names)) if learner_indices is None else learner_indices:
            table = self.fold_models.decode_features(index, features, self.unseen_labels)
            columns = []
            for task, (models, has_raw_target) in enumerate(self.fold_models.fitted[index]):
                predictions = np.mean([self._predict_table(index, model, table) for model in models.values()], 0)
                columns.append(
                    self.links[task](features, predictions) - effects[:, task] if has_raw_target else predictions
                )
            locations.append(np.stack(columns, 1))
        return np.stack(locations, -1)

    def predict_held_out(self, held_out_effects: np.ndarray) -> np.ndarray:
        """Return each training row's locations from the clones that left out its fold."""
        fold_models = self.fold_models
        features = fold_models.features
        locations = np.empty((*fold_models.targets.shape, len(self.names)))
        for index, task_models in enumerate(fold_models.fitted):
            for task, (models, has_raw_target) in enumerate(task_models):
                predictions = locations[:, task, index]
                for fold, model in models.items():
                    row_mask = fold_models.folds[:, task] == fold
                    table = fold_models.decode_features(index, features[row_mask], {})
                    predictions[row_mask] = self._predict_table(index, model, table)
                if has_raw_target:
                    predictions[:] = self.links[task](features, predictions) - held_out_effects[:, task]
        return locations

    def bind_labels(self, unseen_labels: UnseenLabels) -> UserLearners:
        return replace(self, unseen_labels=unseen_labels)

    def _predict_table(self, index: int, model: Any, table: Any) -> np.ndarray:
        try:
            predictions = np.asarray(model.predict(table), float).reshape(len(table))
        except Exception as error:  # The user's code may raise anything.
            raise ValueError(f"The learner {self.names[index]!r} failed to predict: {error!r}") from error
        if not np.isfinite(predictions).all():
            raise ValueError(
                f"The learner {self.names[index]!r} predicted {predictions[~np.isfinite(predictions)][0]}."
            )
        return predictions


def _assign_folds(blocks: np.ndarray, observed_mask: np.ndarray) -> np.ndarray:
    """Return each row's fold, as a union of its validation `blocks` such that every fold leaves observed rows."""
    observed_blocks = np.unique(blocks[observed_mask])
    if len(observed_blocks) == 1:  # The task was observed in one block, which is split into contiguous parts.
        return np.maximum(observed_mask.cumsum() - 1, 0) * _FOLD_COUNT // observed_mask.sum()
    ranks = np.minimum(np.searchsorted(observed_blocks, blocks), len(observed_blocks) - 1)
    return ranks if len(observed_blocks) <= _MAX_UNMERGED_BLOCKS else ranks % _FOLD_COUNT
