"""An equally weighted mixture of elliptical copulas. Its marginals are uniform, because those of each component are."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from scipy.special import logsumexp, softmax

from copula_ppl._numerics.linear_algebra import invert_positive_definite
from copula_ppl.dependence.copulas._copula import Copula
from copula_ppl.dependence.copulas._gaussian import Gaussian
from copula_ppl.dependence.copulas._student import StudentT

_MIN_LEVEL = 2.0**-53
"""A rescaled uniform number stays this far from 0 and 1."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class CopulaMixture(Copula):
    """For each row, the mean of `component_count` Gaussian or Student-t copulas.

    `correlation` is the mean of the components' correlations, and `precision` its inverse.

    Attributes
    ----------
    components
        One copula with (row x component, task, task) matrices, in which a row's components are consecutive.
    """

    components: Gaussian | StudentT
    component_count: int = field(metadata={"static": True})

    @property
    def degrees_of_freedom(self) -> float:
        return self.components.degrees_of_freedom

    def log_density(self, z: ArrayLike) -> jax.Array:
        return self._average_densities(self.components.log_density(self._repeat_rows(z)))

    def observed_log_density(self, z: ArrayLike, observed: ArrayLike) -> jax.Array:
        return self._average_densities(self.components.observed_log_density(*map(self._repeat_rows, (z, observed))))

    def log_measure(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        return logsumexp(self._compute_log_measures(lower, upper), 1) - np.log(self.component_count)

    def propose(self, lower: np.ndarray, upper: np.ndarray, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_measures = self._compute_log_measures(lower, upper)
        probabilities = _normalise_measures(log_measures)
        # The first uniform number selects the component, and its position within that stratum is uniform again.
        uniforms = np.array(np.broadcast_to(uniforms, (len(lower), *uniforms.shape[1:])))
        edges = probabilities.cumsum(1)
        labels = (uniforms[..., :1] > edges[:, None, :-1]).sum(2)
        edges, widths, log_measures = (
            np.take_along_axis(array, labels, 1) for array in (edges, probabilities, log_measures)
        )
        uniforms[..., 0] = np.clip(1 - (edges - uniforms[..., 0]) / (widths + 1e-300), _MIN_LEVEL, 1 - _MIN_LEVEL)
        component_rows, point_indices = self._assign_points(labels)
        grouped_uniforms = np.full((probabilities.size, point_indices.max(initial=0) + 1, lower.shape[1]), 0.5)
        grouped_uniforms[component_rows, point_indices] = uniforms
        z, log_weights = self.components.propose(*self._repeat_box(lower, upper), grouped_uniforms)
        # A component's weights have its measure as their mean.
        with np.errstate(invalid="ignore"):
            log_weights = log_weights[component_rows, point_indices] - log_measures
        return z[component_rows, :, point_indices].mT, log_weights

    def given(self, z: np.ndarray, exact: np.ndarray) -> Gaussian:
        """Return the components' conditional correlations, averaged under their conditional probabilities."""
        probabilities = _normalise_measures(
            self._compute_log_measures(np.where(exact, z, -np.inf), np.where(exact, z, np.inf))
        )
        correlations = self._split_rows(self.components.given(*self._repeat_box(z, exact)).correlation())
        correlation = np.einsum("rc,rcij->rij", probabilities, correlations)
        return Gaussian(invert_positive_definite(correlation), correlation, len(z))

    def split_components(self, lower: np.ndarray, upper: np.ndarray) -> tuple[Copula, np.ndarray]:
        (probabilities,) = _normalise_measures(self._compute_log_measures(lower, upper))
        component_indices = np.flatnonzero(probabilities)
        return self.components.take(component_indices), probabilities[component_indices]

    def take(self, rows: np.ndarray) -> CopulaMixture:
        component_rows = np.asarray(rows)[:, None] * self.component_count + np.arange(self.component_count)
        return replace(self, components=self.components.take(component_rows.ravel()))

    def sample(self, rng: np.random.Generator, num_draws: int) -> np.ndarray:
        row_count = len(self.components.correlation()) // self.component_count
        labels = rng.integers(self.component_count, size=(row_count, num_draws))
        component_rows, draw_indices = self._assign_points(labels)
        return self.components.sample(rng, draw_indices.max(initial=0) + 1)[draw_indices.T, component_rows.T]

    def kendall_tau(self) -> np.ndarray:
        # The difference of draws from two components is normal given their scales, with a weighted mean correlation.
        # The weight is Beta(df / 2, df / 2), which a two-point Gauss rule integrates over the ordered pairs.
        weight = (1 + 1 / np.sqrt(self.degrees_of_freedom + 1)) / 2
        correlations = self._split_rows(self.components.correlation())
        angles = sum(
            np.arcsin(np.clip(weight * correlations[:, [index]] + (1 - weight) * correlations, -1, 1)).mean(1)
            for index in range(self.component_count)
        )
        return np.where(np.eye(correlations.shape[-1], dtype=bool), 1.0, 2 / np.pi * angles / self.component_count)

    def correlation(self) -> np.ndarray:
        return self._split_rows(self.components.correlation()).mean(1)

    def precision(self) -> np.ndarray:
        return invert_positive_definite(self.correlation())

    def _split_rows(self, array: np.ndarray | jax.Array) -> np.ndarray:
        return np.asarray(array).reshape(-1, self.component_count, *array.shape[1:])

    def _repeat_rows(self, array: ArrayLike) -> jax.Array:
        return jnp.repeat(jnp.asarray(array), self.component_count, -2)

    def _repeat_box(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return lower.repeat(self.component_count, 0), upper.repeat(self.component_count, 0)

    def _average_densities(self, log_densities: jax.Array) -> jax.Array:
        log_densities = log_densities.reshape(*log_densities.shape[:-1], -1, self.component_count)
        return jax.nn.logsumexp(log_densities, -1) - np.log(self.component_count)

    def _compute_log_measures(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """Return the (row, component) log measures of a box."""
        return self._split_rows(self.components.log_measure(*self._repeat_box(lower, upper)))

    def _assign_points(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the row of `components` of each of the (row, point) `labels`, and its index among equal labels."""
        point_indices = np.zeros_like(labels)
        for component in range(self.component_count):
            component_mask = labels == component
            point_indices += component_mask * (component_mask.cumsum(1) - 1)
        return labels + self.component_count * np.arange(len(labels))[:, None], point_indices


def _normalise_measures(log_measures: np.ndarray) -> np.ndarray:
    """Return the probabilities of (row, component) `log_measures`, which are equal in a row of measure zero."""
    return softmax(np.fmax(log_measures, -1e300), 1)


def map_correlations(
    copula: Gaussian | StudentT | CopulaMixture, row_mask: np.ndarray, transform: Callable[[np.ndarray], np.ndarray]
) -> Copula:
    """Return `copula` with `transform` applied to the (row, component, task, task) correlations inside `row_mask`."""
    elliptical = copula.components if isinstance(copula, CopulaMixture) else copula
    correlation, precision = (
        np.array(matrix).reshape(len(row_mask), -1, *matrix.shape[1:])
        for matrix in (elliptical.correlation(), elliptical.precision())
    )
    correlation[row_mask] = transform(correlation[row_mask])
    precision[row_mask] = invert_positive_definite(correlation[row_mask])
    shape = -1, *correlation.shape[2:]
    gaussian = Gaussian(precision.reshape(shape), correlation.reshape(shape), len(row_mask) * correlation.shape[1])
    elliptical = replace(elliptical, gaussian=gaussian) if isinstance(elliptical, StudentT) else gaussian
    return replace(copula, components=elliptical) if isinstance(copula, CopulaMixture) else elliptical
