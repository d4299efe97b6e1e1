"""A dense change of the correlation with the input, by kernel ridge regression of each row's likelihood gradient.

With `R = L L'`, a symmetric *deviation* `A` gives the correlation of `L exp(A) L'`. To second order, the log likelihood
of a packed deviation `a` is `a . g - |a|^2 / 2`, where `g` is the row's gradient. So its estimate is least squares.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import eigh
from scipy.spatial.distance import cdist

from copula_ppl._numerics.linear_algebra import scale_to_unit_diagonal
from copula_ppl.dependence.graphical.spagraphr._propagation import find_clusters
from copula_ppl.storage import register_state

MAX_COORDINATE_COUNT = 48
MAX_CENTRE_COUNT = 256
_ROWS_PER_CLUSTER = 4
_MIN_CENTRE_ROWS = 2
"""The basis functions are centred on the means of clusters, and never on one training row."""

_MAX_CLUSTERED_ROWS = 2048
_MIN_RELEVANCE = 0.1
"""Added to each coordinate's relevance, because the marginal tests miss an effect that is only an interaction."""

_MAX_DEVIATION_NORM = 2.0
"""The truncated series of `exp(A / 2)` is monotonic for eigenvalues above the negative of this."""


class TangentSpace:
    """The packed deviations from the static `precision` that change the copula, and not only the scores' scales."""

    def __init__(self, precision: np.ndarray) -> None:
        eigenvalues, eigenvectors = np.linalg.eigh(precision)
        self.factor = eigenvectors / np.sqrt(eigenvalues)
        self.inverse_factor = (eigenvectors * np.sqrt(eigenvalues)).T
        self._first, self._second = np.triu_indices(len(precision))
        self._is_diagonal = self._first == self._second
        self._units = np.where(self._is_diagonal, np.sqrt(0.5), 1.0)
        scale_changes = self.inverse_factor.T[:, :, None] * self.factor[:, None]
        packed_changes = (scale_changes + scale_changes.mT)[:, self._first, self._second] * self._units
        self._scale_basis = np.linalg.qr(packed_changes.T)[0].astype(np.float32)

    def compute_gradients(self, scores: np.ndarray) -> np.ndarray:
        """Return the (row, entry) gradients of (imputation, row, task) `scores`, averaged over the imputations."""
        whitened_scores = (self.inverse_factor @ scores.mT).astype(np.float32)
        products = sum(whitened[self._first] * whitened[self._second] for whitened in whitened_scores)
        return self._project_moments(np.transpose(products) / len(scores))

    def pack_correlations(self, correlations: np.ndarray) -> np.ndarray:
        """Return the (row, entry) deviations of (row, task, task) `correlations`, to first order."""
        moments = self.inverse_factor @ correlations @ self.inverse_factor.T
        return self._project_moments(moments[:, self._first, self._second].astype(np.float32))

    def unpack_deviations(self, packed: np.ndarray) -> np.ndarray:
        """Return the (..., task, task) matrices `L A inv(L)` of (..., entry) deviations."""
        deviations = np.empty((*packed.shape[:-1], *self.factor.shape))
        deviations[..., self._first, self._second] = deviations[..., self._second, self._first] = packed / self._units
        return self.factor @ deviations @ self.inverse_factor

    def _project_moments(self, moments: np.ndarray) -> np.ndarray:
        packed = (moments - self._is_diagonal) * self._units.astype(np.float32)
        return packed - packed @ self._scale_basis @ self._scale_basis.T


def apply_deviations(correlations: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """Return the `correlations` under the (row, task, task) results of `TangentSpace.unpack_deviations`."""
    squares = deviations @ deviations
    # The trace of the fourth power bounds the largest eigenvalue.
    norms = np.maximum(np.einsum("rij,rji->r", squares, squares), 0) ** 0.25
    steps = (0.5 / (1 + (norms / _MAX_DEVIATION_NORM) ** 8) ** 0.125)[:, None, None]
    transforms = steps * deviations + steps**2 / 2 * squares
    np.einsum("rii->ri", transforms)[...] += 1
    covariances = transforms @ correlations @ transforms.mT
    return scale_to_unit_diagonal(covariances + covariances.mT)


@register_state("dependence.kernel_basis")
@dataclass(frozen=True, eq=False)
class KernelBasis:
    """Matern 3/2 functions of some coordinates.

    Attributes
    ----------
    coordinate_indices, metric
        The coordinates that are used, and their inverse length scales.
    centres
        (centre, coordinate), multiplied by `metric`.
    means
        The (centre,) training means of the functions, which are subtracted.
    """

    coordinate_indices: np.ndarray
    metric: np.ndarray
    centres: np.ndarray
    means: np.ndarray

    @classmethod
    def from_gradients(cls, points: np.ndarray, gradients: np.ndarray) -> Self:
        """Return the basis of (row, coordinate) `points`, with a metric from score tests on the centred `gradients`."""
        centred_points = (points - points.mean(0)).astype(np.float32)
        terms = np.hstack([centred_points, centred_points**2 - centred_points.var(0)])
        statistics = (terms.T @ gradients) ** 2 / (terms.T**2 @ gradients**2 + 1e-6)
        relevance = np.sqrt(np.maximum(statistics.mean(1).reshape(2, -1).mean(0) - 1, 0)) + _MIN_RELEVANCE
        indices = np.sort(np.argsort(-relevance, kind="stable")[:MAX_COORDINATE_COUNT])
        metric = np.sqrt(relevance[indices] / (relevance[indices] @ points[:, indices].var(0) + 1e-12))
        stride = -(-len(points) // _MAX_CLUSTERED_ROWS)
        sample = np.unique(points[::stride, indices] * metric, axis=0)
        centre_count = int(np.clip(len(sample) // _ROWS_PER_CLUSTER, 1, MAX_CENTRE_COUNT))
        clustering = find_clusters(sample, np.ones(len(sample)), centre_count)
        centres = clustering.centres[np.bincount(clustering.labels) >= min(_MIN_CENTRE_ROWS, len(sample))]
        return cls(indices, metric, centres, np.zeros(len(centres)))

    def evaluate(self, points: np.ndarray) -> np.ndarray:
        """Return the (row, centre) values at (row, used coordinate) `points`. An unseen level counts as no level."""
        return _compute_kernel(np.nan_to_num(points) * self.metric, self.centres) - self.means


def _compute_kernel(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    distances = np.sqrt(3) * cdist(points, centres)
    return (1 + distances) * np.exp(-distances)


class RidgePath(NamedTuple):
    """The regression of gradients on `basis` at every penalty, in the eigenvectors of its Gram matrix.

    Attributes
    ----------
    rotation
        (centre, component), from the values of `basis` to orthogonal components of unit prior variance.
    eigenvalues, projections
        The (component,) squared norms of those, and their (component, entry) products with the gradients.
    """

    basis: KernelBasis
    rotation: np.ndarray
    eigenvalues: np.ndarray
    projections: np.ndarray

    @classmethod
    def fit(cls, points: np.ndarray, gradients: np.ndarray) -> Self:
        """Regress (row, entry) `gradients` on a basis of the (row, coordinate) `points`."""
        gradients = gradients - gradients.mean(0)
        basis = KernelBasis.from_gradients(points, gradients)
        values = basis.evaluate(points[:, basis.coordinate_indices])
        basis = replace(basis, means=values.mean(0))
        values -= basis.means
        prior_precision = _compute_kernel(basis.centres, basis.centres) + 1e-6 * np.eye(len(basis.centres))
        eigenvalues, rotation = eigh(values.T @ values, prior_precision, check_finite=False)
        return cls(basis, rotation, np.maximum(eigenvalues, 0), rotation.T @ (values.T.astype(np.float32) @ gradients))

    def compute_components(self, points: np.ndarray) -> np.ndarray:
        """Return the (row, component) values at (row, coordinate) `points`."""
        return self.basis.evaluate(points[:, self.basis.coordinate_indices]) @ self.rotation

    def solve_coefficients(self, penalty: float) -> np.ndarray:
        """Return the (component, entry) coefficients."""
        return self.projections / (self.eigenvalues + penalty)[:, None]
