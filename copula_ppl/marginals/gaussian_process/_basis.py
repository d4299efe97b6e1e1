"""The initial estimate of the kernels, and their approximation by a finite set of basis functions."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from copula_ppl._data.duplicates import hash_rows
from copula_ppl._data.tables import Table
from copula_ppl._numerics.level_effects import LevelFit
from copula_ppl.marginals._response import Response
from copula_ppl.marginals.kernels import (
    FeatureEncoding,
    KernelSearch,
    MaternKernel,
    iterate_row_chunks,
    search_kernels,
    select_inducing_points,
)
from copula_ppl.storage import register_state

_MAX_PRINCIPAL_COMPONENT_ROWS = 4000
_MAX_NOISE_BASIS_ROWS = 5000
_NOISE_FUNCTION_COUNT = 16
"""The smooth functions in the log noise variance, besides its linear and absolute terms."""


class InitialKernelFit(NamedTuple):
    """The inputs and the initial estimates from which both forms of the Gaussian process start.

    Attributes
    ----------
    points
        The (row, feature) inputs of the kernel.
    targets
        The standardised (row, task) outputs on the scale of the link, less the held-out effects of `levels`.
    log_parameters
        The (task, parameter) result of `estimate_log_parameters`.
    noise_basis
        The functions by which the noise varies, or None if it is constant.
    """

    encoding: FeatureEncoding
    response: Response
    points: np.ndarray
    targets: np.ndarray
    log_parameters: np.ndarray
    noise_basis: NoiseBasis | None
    levels: LevelFit


def estimate_log_parameters(points: np.ndarray, targets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return each task's argument of `MaternKernel.from_log_parameters`, for `targets` with NaN for missing values."""
    usable_mask = ~np.isnan(targets) & _find_informative_rows(points, targets)[:, None]
    task_arguments = zip(targets.T, usable_mask.T, rng.spawn(targets.shape[1]), strict=True)
    searches = [KernelSearch(points[row_mask], y[row_mask], task_rng) for y, row_mask, task_rng in task_arguments]
    search_kernels(searches)
    return np.array([search.log_parameters for search in searches])


def _find_informative_rows(points: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the (row,) mask that omits the repeats of a point, if the outputs are mostly a function of the points.

    Exact repeats would drive the noise variance to zero, also where they are no copies, as with a rare binary output.
    """
    frame = pd.DataFrame({"point": hash_rows(points), "outputs": hash_rows(targets)})
    is_constant = frame.groupby("point")["outputs"].transform("nunique").to_numpy() == 1
    is_repeat = frame["point"].duplicated().to_numpy()
    if 2 * frame["point"][is_repeat & is_constant].nunique() <= frame["point"][is_repeat].nunique():
        return np.ones(len(points), bool)
    return ~(is_repeat & is_constant)


def create_shared_kernel(log_parameters: np.ndarray) -> MaternKernel:
    """Return one kernel for all tasks. The relevances are root mean squares, so that any task keeps its features."""
    log_relevance = np.log(np.exp(2 * log_parameters[:, :-3]).mean(0)) / 2
    return MaternKernel.from_log_parameters(np.r_[log_relevance, log_parameters[:, -3:].mean(0)])


@register_state("gaussian_process.basis")
@dataclass(frozen=True)
class KernelBasis:
    """Functions whose sum, with independent standard normal weights, approximates a Gaussian process.

    They are the leading principal components, over the training rows, of the process at `inducing_points`.
    """

    kernel: MaternKernel
    inducing_points: np.ndarray
    projection: np.ndarray

    @classmethod
    def from_points(
        cls, kernel: MaternKernel, points: np.ndarray, function_count: int, rng: np.random.Generator
    ) -> KernelBasis:
        """Return a basis for the training `points`. Functions beyond the number of distinct points are zero."""
        inducing_points = select_inducing_points(kernel, points, max(2 * function_count, 100), rng)
        whitening = kernel.compute_whitening(inducing_points)
        whitened_basis = (
            kernel(points[:: -(-len(points) // _MAX_PRINCIPAL_COMPONENT_ROWS)], inducing_points) @ whitening
        )
        projection = whitening @ np.linalg.eigh(whitened_basis.T @ whitened_basis)[1][:, ::-1][:, :function_count]
        return cls(kernel, inducing_points, np.pad(projection, ((0, 0), (0, function_count - projection.shape[1]))))

    def __call__(self, points: np.ndarray) -> np.ndarray:
        basis_values = np.empty((len(points), self.projection.shape[1]))
        for row_slice in iterate_row_chunks(points, len(self.inducing_points)):
            basis_values[row_slice] = self.kernel(points[row_slice], self.inducing_points) @ self.projection
        return basis_values


@register_state("gaussian_process.noise_basis")
@dataclass(frozen=True)
class NoiseBasis:
    """Bounded, centred functions of the features, whose sum with standard normal weights is of order one."""

    encoding: FeatureEncoding
    smooth_basis: KernelBasis
    term_means: np.ndarray

    @classmethod
    def from_features(
        cls, encoding: FeatureEncoding, X: np.ndarray, relevance: np.ndarray, rng: np.random.Generator
    ) -> NoiseBasis:
        X = X[:: -(-len(X) // _MAX_NOISE_BASIS_ROWS)]
        # With few features, the data can resolve finer and larger changes.
        amplitude = 1 + 1 / len(relevance)
        kernel = MaternKernel(amplitude**0.5 * relevance / np.linalg.norm(relevance), amplitude**2, 0.0, 0.0)
        smooth_basis = KernelBasis.from_points(kernel, encoding(X).compressed, _NOISE_FUNCTION_COUNT, rng)
        uncentred_basis = cls(encoding, smooth_basis, np.zeros(1))
        return cls(encoding, smooth_basis, uncentred_basis(X).mean(0))

    def __call__(self, X: np.ndarray) -> np.ndarray:
        encoded_features = self.encoding(X)
        linear_terms = encoded_features.scale_terms / encoded_features.scale_terms.shape[1] ** 0.5
        return np.c_[linear_terms, self.smooth_basis(encoded_features.compressed)] - self.term_means


def compute_noise_terms(noise_basis: NoiseBasis | None, X: np.ndarray) -> np.ndarray:
    """Return the (row, term) values of `noise_basis`. Constant noise has no terms."""
    return np.zeros((len(X), 0)) if noise_basis is None else noise_basis(X)


@register_state("gaussian_process.kernel_features")
@dataclass(frozen=True)
class KernelFeatures:
    """A map from (row, column) features to (row, function) values of basis functions, the smoothest first."""

    encoding: FeatureEncoding
    basis: KernelBasis

    def __call__(self, X: np.ndarray) -> dict[str, np.ndarray]:
        return {"basis": self.basis(self.encoding(X).compressed)}


def fit_kernel_features(X: Table, targets: np.ndarray, function_count: int, rng: np.random.Generator) -> KernelFeatures:
    """Return basis functions under one kernel that suits all the standardised (row, task) `targets`.

    They are nearly orthogonal over the training rows, and standard normal weights give the Gaussian process prior.
    """
    encoding = FeatureEncoding.from_table(X)
    points = encoding(X.values).compressed
    kernel = create_shared_kernel(estimate_log_parameters(points, targets, rng))
    return KernelFeatures(encoding, KernelBasis.from_points(kernel, points, function_count, rng))
