"""The estimator of ratings in several domains."""

import copy
import warnings
from collections.abc import Hashable
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from copula_ppl._data.alignment import check_index_alignment
from copula_ppl._data.tables import TableLike
from copula_ppl._runtime.executor import RandomState, create_generator
from copula_ppl._runtime.scope import enter_runtime_scope, run_in_runtime_scope
from copula_ppl._runtime.validation import check_choice, check_count, check_flag
from copula_ppl.links._fitting import fit_process
from copula_ppl.links._predictive import RatingDistribution, RatingProcess, apply_links
from copula_ppl.links._ratings import Catalogue, ProcessLayout, RatingCodes, encode_ids, read_ratings
from copula_ppl.storage import PROBE_ROW_COUNT, Savable, register_state


@register_state("links.collective_link_gp")
class CollectiveLinkGP(Savable, RegressorMixin, BaseEstimator):
    """Ratings in several domains, predicted together (collective link prediction; Cao, Liu & Yang, ICML 2010).

    Each domain `s` has a monotone link `g_s`. A user's linked ratings are a Gaussian process over the items::

        mean of g_s(y_i)           = mean_s + offset_i
        cov of g_s(y_i), g_t(y_j)  = T_st (level_s level_t + taste_s taste_t k(v_i, v_j)) + noise

    where `T` is the similarity of the domains and `v_i` the position of item `i`. The users are integrated out, and
    all else is inferred by SVI on minibatches of users.

    Parameters
    ----------
    rank
        The dimension of the positions.
    kernel
        `"rbf"`; `"linear"`, which is probabilistic PCA; or `"dual"`, the linear kernel with users and items swapped.
    link
        Whether to learn the links. If False, ratings are only standardized.
    sharing
        `"collective"` learns `T`; `"independent"` keeps the domains apart; `"merged"` treats them as one.
    implicit
        Whether who rated an item, whatever the ratings, informs the prior mean of its position and offset.
    epochs
        The number of passes of SVI over the ratings.
    random_state
        The seed of the fit.

    Attributes
    ----------
    users_, items_, domains_
        The ids, in order of first appearance.
    domain_similarity_
        The (domain, domain) correlation matrix `T`.
    rating_range_
        The (domain, 2) lowest and highest training ratings.
    converged_, diagnostics_
        Whether inference converged, and its convergence statistics.
    """

    _process: RatingProcess
    _catalogue: Catalogue
    _rated_codes: RatingCodes
    _linked_ratings: np.ndarray

    def __init__(
        self,
        rank: int = 8,
        kernel: str = "rbf",
        link: bool = True,
        sharing: str = "collective",
        implicit: bool = True,
        epochs: int = 20,
        random_state: RandomState = 0,
    ) -> None:
        self.rank = rank
        self.kernel = kernel
        self.link = link
        self.sharing = sharing
        self.implicit = implicit
        self.epochs = epochs
        self.random_state = random_state

    @run_in_runtime_scope
    def fit(self, X: TableLike, y: TableLike) -> Self:
        """Fit the model. A fit that fails leaves the previous fit unchanged.

        Parameters
        ----------
        X
            A frame with the columns `user`, `item` and `domain`, or an array of those three. Ids are strings or
            numbers.
        y
            The (row,) ratings.
        """
        check_count("rank", self.rank)
        check_choice("kernel", self.kernel, ("rbf", "linear", "dual"))
        check_flag("link", self.link)
        check_choice("sharing", self.sharing, ("collective", "independent", "merged"))
        check_flag("implicit", self.implicit)
        check_count("epochs", self.epochs)
        rng = create_generator(self.random_state)
        check_index_alignment(X=X, y=y)
        codes, catalogue = Catalogue().encode_table(X)
        ratings = read_ratings(y, len(codes.user))
        layout = ProcessLayout(self.kernel, self.sharing, len(catalogue.domains))

        with enter_runtime_scope():
            process, result = fit_process(layout, codes, ratings, self.rank, self.link, self.implicit, self.epochs, rng)
        if not result.is_converged:
            warnings.warn(
                f"SVI did not converge with epochs={self.epochs}. Increase epochs.", ConvergenceWarning, stacklevel=3
            )
        group_codes = layout.domain_groups[codes.domain]
        linked_ratings = apply_links(process.parameters.warp, group_codes, ratings)[0]
        rating_ranges = pd.Series(ratings).groupby(group_codes).agg(["min", "max"]).to_numpy()

        loading = process.parameters.loading[layout.domain_groups]
        self._process = process
        self._catalogue = catalogue
        self._rated_codes = codes
        self._linked_ratings = linked_ratings
        self.domain_similarity_ = np.clip(loading @ loading.T, -1, 1)
        self.rating_range_ = rating_ranges[layout.domain_groups]
        self.converged_ = result.is_converged
        self.diagnostics_ = result.diagnostics
        return self

    @property
    def users_(self) -> tuple[Hashable, ...]:
        return self._get_catalogue().users

    @property
    def items_(self) -> tuple[Hashable, ...]:
        return self._get_catalogue().items

    @property
    def domains_(self) -> tuple[Hashable, ...]:
        return self._get_catalogue().domains

    def predict_dist(self, X: TableLike) -> RatingDistribution:
        """Return the distribution of the rating in each row of `X`. An unknown user or item gets its prior."""
        return self._predict_from_codes(self._get_catalogue().encode_table(X)[0])

    def predict(self, X: TableLike) -> np.ndarray:
        """Return the (row,) predictive means, clipped to the range of their domain's training ratings."""
        codes = self._get_catalogue().encode_table(X)[0]
        return np.clip(self._predict_from_codes(codes).mean(), *self.rating_range_[codes.domain].T)

    def recommend(self, user: Hashable, n: int = 10, domain: Hashable | None = None) -> pd.DataFrame:
        """Return the `n` items with the highest predictive means among those that `user` has not rated, best first.

        The result is a frame of `item`, `domain` and the predicted `rating`, which is shorter if fewer items remain.
        `domain` restricts the items to one domain. An unknown user gets the items with the highest prior means.
        """
        catalogue = self._get_catalogue()
        check_count("n", n)
        user_code = encode_ids(pd.Series([user]), catalogue.users, "user")[0][0]
        candidate_mask = np.ones(len(catalogue.items), bool)
        if domain is not None:
            candidate_mask &= catalogue.item_domain == self._encode_domain(domain)
        candidate_mask[self._rated_codes.item[self._rated_codes.user == user_code]] = False
        item_codes = np.flatnonzero(candidate_mask)
        domain_codes = catalogue.item_domain[item_codes]
        means = np.zeros(0)
        if len(item_codes):
            means = self._predict_from_codes(
                RatingCodes(np.full(len(item_codes), user_code), item_codes, domain_codes)
            ).mean()
        top_indices = np.argsort(-means, kind="stable")[:n]
        return pd.DataFrame(
            {
                "item": [catalogue.items[code] for code in item_codes[top_indices]],
                "domain": [catalogue.domains[code] for code in domain_codes[top_indices]],
                "rating": np.clip(means[top_indices], *self.rating_range_[domain_codes[top_indices]].T),
            }
        )

    def condition(self, X: TableLike, y: TableLike) -> Self:
        """Return a copy of the model that is also conditioned on the ratings `y`, by new or known users.

        They change only those users' predictions. The items' positions, the links and the similarity are not refitted.
        """
        check_index_alignment(X=X, y=y)
        codes, catalogue = self._get_catalogue().encode_table(X)
        layout = self._process.layout
        if layout.kernel == "dual":
            raise ValueError(
                "kernel='dual' learns a position for each user, so new ratings require a refit. "
                "Use kernel='linear' or 'rbf'."
            )
        ratings = read_ratings(y, len(codes.user))
        linked_ratings = apply_links(self._process.parameters.warp, layout.domain_groups[codes.domain], ratings)[0]
        model = copy.copy(self)
        model._catalogue = catalogue
        model._linked_ratings = np.concatenate([self._linked_ratings, linked_ratings])
        model._rated_codes = RatingCodes(*map(np.concatenate, zip(self._rated_codes, codes, strict=True)))
        return model

    def apply_link(self, y: ArrayLike, domain: Hashable) -> np.ndarray:
        """Return the link of `domain` at the ratings `y`: their values on the scale where the model is Gaussian."""
        domain_code = self._encode_domain(domain)
        ratings = read_ratings(np.ravel(y), np.size(y))
        group_codes = np.full(len(ratings), self._process.layout.domain_groups[domain_code])
        return apply_links(self._process.parameters.warp, group_codes, ratings)[0].reshape(np.shape(y))

    def _get_catalogue(self) -> Catalogue:
        check_is_fitted(self)
        return self._catalogue

    def _create_probe(self) -> dict[str, Any]:
        rng = np.random.default_rng(0)
        item_codes = rng.integers(len(self.items_), size=PROBE_ROW_COUNT)
        user_codes = rng.integers(len(self.users_), size=PROBE_ROW_COUNT)
        return {"rows": RatingCodes(user_codes, item_codes, self._catalogue.item_domain[item_codes])}

    def _evaluate_probe(self, probe: dict[str, Any]) -> dict[str, np.ndarray]:
        return {"quartile of a rating": self._predict_from_codes(probe["rows"]).quantile([0.25, 0.75])}

    def _encode_domain(self, domain: Hashable) -> int:
        return self._get_catalogue().encode_domains(pd.Series([domain]), "The argument domain")[0][0]

    def _predict_from_codes(self, codes: RatingCodes) -> RatingDistribution:
        process = self._process
        query_codes = process.layout.convert_codes(codes)
        rated_codes = process.layout.convert_codes(self._rated_codes)
        history_indices = np.flatnonzero(np.isin(rated_codes.subject, query_codes.subject))
        with enter_runtime_scope():
            location, scale = process.compute_conditional_moments(
                query_codes, rated_codes.select_rows(history_indices), self._linked_ratings[history_indices]
            )
        return RatingDistribution(location, scale, process.parameters.warp, query_codes.group)
