"""The estimator of a copula Bayesian network, or of one for each of several related groups."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from copula_ppl._data.tables import Table, TableLike, TableSchema
from copula_ppl._runtime.executor import RandomState, create_generator
from copula_ppl.dependence._base import Dependence
from copula_ppl.dependence._edges import Edges, Rescore
from copula_ppl.dependence._strength import check_varying
from copula_ppl.dependence.copulas._gaussian import Gaussian
from copula_ppl.dependence.latent._training_scores import collapse_duplicate_groups
from copula_ppl.dependence.networks._gaussian_network import (
    GaussianNetwork,
    NetworkSample,
    compute_network_matrices,
    sort_topologically,
)
from copula_ppl.dependence.networks._structure_search import search_networks
from copula_ppl.storage import register_state

type Parents = dict[Hashable, list[Hashable]]

_MIN_ROWS_PER_GROUP = 3
"""A column with fewer rows per value, on average, is a continuous feature or an ID, and is invalid for `by`."""


@register_state("dependence.copula_network")
class CopulaNetwork(Dependence):
    """A Bayesian network of the tasks, in which a Gaussian copula links each task to its parents.

    A task's normal score is `(w(x) @ parents + noise) / s`, where `s` gives it unit variance. Data fix the direction of
    an edge only where it matters to the distribution, so a learnt direction is not a causal claim.

    Parameters
    ----------
    parents
        A dict from a task to the list of its parents; a task left out has none. If None, the structure is learnt.
    by
        A column of `X`, whose values each get a separate network. The structures are learnt together, under a prior
        that favours shared edges. A value absent in training gets one network fitted to all the rows.
    varying
        Whether each edge's weight depends on the features. "auto" decides on validation blocks of rows.
    random_state
        Seeds the fit if some scores are intervals or missing.

    Attributes
    ----------
    parents_
        Each task's parents by name, in the network of all the rows. `summary` adds the strengths.
    group_parents_
        The same for each value of `by`; empty without it.
    sharing_
        The fitted prior correlation of an edge's presence in two groups: 0 if they are unrelated, and at most 0.95.
        It is None unless several structures were learnt.
    """

    sharing_: float | None
    _group_column: int | None
    _group_codes: np.ndarray
    _networks: tuple[GaussianNetwork, ...]
    _mean_strengths: np.ndarray

    def __init__(
        self,
        parents: Mapping[Hashable, Hashable | Collection[Hashable]] | None = None,
        by: Hashable | None = None,
        varying: bool | str = "auto",
        random_state: RandomState = None,
    ) -> None:
        self.parents = parents
        self.by = by
        self.varying = varying
        self.random_state = random_state

    @property
    def parents_(self) -> Parents:
        check_is_fitted(self)
        return self._get_parent_names(self._networks[-1])

    @property
    def group_parents_(self) -> dict[Hashable, Parents]:
        check_is_fitted(self)
        return dict(zip(self._get_group_labels(), map(self._get_parent_names, self._networks[:-1]), strict=True))

    def check(self, tasks: TableSchema) -> None:
        check_varying(self.varying)
        create_generator(self.random_state)
        if not isinstance(self.by, Hashable):
            raise ValueError(f"by must name one column of X, got {self.by!r}.")
        if self.parents is not None:
            _read_parents(self.parents, tasks)

    def check_features(self, X: Table) -> None:
        if self.by is not None:
            _read_group_column(self.by, X)

    def _fit(self, X: Table, Z: Table) -> dict[str, Any]:
        return self._fit_intervals(X, Z, Z.values)

    def _fit_intervals(self, X: Table, Z: Table, upper: np.ndarray) -> dict[str, Any]:
        rng = create_generator(self.random_state)
        group_column = None
        group_codes = np.empty(0)
        group_masks = []
        if self.by is not None:
            group_column, group_codes = _read_group_column(self.by, X)
            group_masks = [X.values[:, group_column] == code for code in group_codes]
            X = Table(np.where(np.arange(len(X.columns)) == group_column, 0.0, X.values), X.columns, groups=X.groups)
        samples = []
        for row_selection in [*group_masks, slice(None)]:
            # Rows are collapsed per network, so that a value of `by` that only copies have keeps its network.
            features, scores, upper_bounds, _ = collapse_duplicate_groups(
                X.take(row_selection), Z.take(row_selection), upper[row_selection]
            )
            samples.append(NetworkSample.from_intervals(features, scores.values, upper_bounds, rng))
        if self.parents is not None:
            edge_mask = _read_parents(self.parents, Z.columns)
            networks = [sample.fit_network(edge_mask, self.varying, rng) for sample in samples]
            sharing = None
        else:
            networks, sharing = self._learn_networks(samples[:-1], rng) if group_masks else ([], None)
            networks += self._learn_networks(samples[-1:], rng)[0]
        mean_strengths = [
            network.compute_mean_strengths(sample.X.values) for network, sample in zip(networks, samples, strict=True)
        ]
        return {
            "sharing_": sharing,
            "_group_column": group_column,
            "_group_codes": group_codes,
            "_networks": tuple(networks),
            "_mean_strengths": np.array(mean_strengths),
        }

    def _learn_networks(
        self, samples: list[NetworkSample], rng: np.random.Generator
    ) -> tuple[list[GaussianNetwork], float | None]:
        """Return the networks of `samples`, whose structures are learnt together, and the value of `sharing_`."""
        correlations = np.array([sample.correlation for sample in samples])
        edge_penalties = np.array([sample.edge_penalties for sample in samples])
        row_counts = np.array([sample.effective_row_count for sample in samples], float)
        if self.varying:
            improvements = np.array([sample.screen_varying_edges() for sample in samples])
        else:
            improvements = np.zeros(edge_penalties.shape)
        for _ in range(2):
            edge_masks, sharing = search_networks(correlations, row_counts, edge_penalties - improvements)
            networks = [
                sample.fit_network(edge_mask, self.varying, rng)
                for sample, edge_mask in zip(samples, edge_masks, strict=True)
            ]
            # An edge that was selected as varying, but was fitted as a constant, is scored again as a constant.
            varying_masks = np.array([network.varying_mask for network in networks])
            if not improvements[edge_masks & ~varying_masks].any():
                break
            improvements *= varying_masks | varying_masks.mT
        for index, (sample, network) in enumerate(zip(samples, networks, strict=True)):
            if ((edge_mask := sample.orient_edges(network)) != network.edge_mask).any():
                networks[index] = sample.fit_network(edge_mask, self.varying, rng)
        return networks, sharing if len(samples) > 1 else None

    def copula(self, X_values: np.ndarray) -> Gaussian:
        if self._group_column is None:
            return Gaussian(*compute_network_matrices(self._networks[0].predict_weights(X_values)), len(X_values))
        network_indices = self._find_network_indices(X_values)
        precision, correlation = np.empty((2, len(X_values), len(self.tasks_), len(self.tasks_)))
        for index in np.unique(network_indices):
            row_mask = network_indices == index
            weights = self._networks[index].predict_weights(X_values[row_mask])
            precision[row_mask], correlation[row_mask] = compute_network_matrices(weights)
        return Gaussian(precision, correlation, len(X_values))

    def summary(self, X: TableLike | None = None) -> pd.DataFrame:
        """Return a line for each edge: its `parent` and `child`, whether it `varies`, and its `strength`.

        The strength is `w / sqrt(1 + w^2)` for the weight `w`: the correlation, if the child has no other parent.
        With `X` there is a line for each `row` and each edge of its network. Without it, the strength is the mean over
        the training inputs, and there is a `group` column if `by` is set.
        """
        check_is_fitted(self)
        if X is None:
            labels = self._get_group_labels() or [None]
            networks = list(self._networks)
            strengths = list(self._mean_strengths)
        else:
            features = self._read_features(X)
            labels = list(range(len(features)))
            networks = [self._networks[index] for index in self._find_network_indices(features)]
            strengths = [network.compute_mean_strengths(features[[row]]) for row, network in enumerate(networks)]
        names = self.tasks_.names
        records = []
        for label, network, network_strengths in zip(labels, networks, strengths, strict=False):
            varying_mask = network.varying_mask
            records += [
                (label, names[parent], names[child], varying_mask[parent, child], network_strengths[parent, child])
                for parent, child in np.argwhere(network.edge_mask)
            ]
        columns = ["group" if X is None else "row", "parent", "child", "varies", "strength"]
        table = pd.DataFrame(records, columns=columns)
        return table.drop(columns="group") if X is None and self._group_column is None else table

    def edge_summary(self, X_values: np.ndarray | None, level: float = 0.9, rescore: Rescore | None = None) -> Edges:
        raise ValueError("edges has no intervals for a CopulaNetwork. Its structure is in dependence_.summary().")

    def _find_network_indices(self, X_values: np.ndarray) -> np.ndarray:
        """Return the index of each row's network. The last, at -1, is the network of all the rows."""
        if self._group_column is None:
            return np.full(len(X_values), -1)
        return np.asarray(pd.Index(self._group_codes).get_indexer(X_values[:, self._group_column]))

    def _get_group_labels(self) -> list[Hashable]:
        levels = None if self._group_column is None else self.features_.levels[self._group_column]
        if levels is None:
            return [int(code) if code.is_integer() else code for code in self._group_codes.tolist()]
        return [levels[int(code)] for code in self._group_codes]

    def _get_parent_names(self, network: GaussianNetwork) -> Parents:
        names = self.tasks_.names
        return {
            name: [names[parent] for parent in np.flatnonzero(parent_mask)]
            for name, parent_mask in zip(names, network.edge_mask.T, strict=True)
        }


def _read_group_column(by: Hashable, X: Table) -> tuple[int, np.ndarray]:
    """Return the index of the column `by`, and its distinct values."""
    column_index = X.columns.index(by, "by")
    codes, counts = np.unique(X.values[:, column_index], return_counts=True)
    if len(codes) > max(len(X) / _MIN_ROWS_PER_GROUP, 1):
        raise ValueError(f"by must name a column of groups, but {by!r} has {len(codes)} values in {len(X)} rows.")
    # The missing values of a numeric feature are already imputed, and each imputation would form a separate group.
    if len(invalid_codes := codes[(codes % 1 != 0) & (counts < _MIN_ROWS_PER_GROUP)]):
        raise ValueError(
            f"by must name a column of groups, but {by!r} has missing or rare non-integer values, such as "
            f"{invalid_codes[0]:.4g}. Make it a string or categorical column, in which missing values form one group."
        )
    return column_index, codes


def _read_parents(parents: object, tasks: TableSchema) -> np.ndarray:
    """Return the (parent, child) mask of `parents`, which must have no cycle."""
    if not isinstance(parents, Mapping):
        raise ValueError(f"parents must be a dict from a task to the list of its parents, got {parents!r}.")
    edge_mask = np.zeros((len(tasks),) * 2, bool)
    for child_name, parent_names in parents.items():
        child = tasks.index(child_name, "parents")
        is_list = isinstance(parent_names, Collection) and not isinstance(parent_names, str)
        for parent_name in parent_names if is_list else [parent_names]:
            edge_mask[tasks.index(parent_name, "parents"), child] = True
    sort_topologically(edge_mask, tasks.names)
    return edge_mask
