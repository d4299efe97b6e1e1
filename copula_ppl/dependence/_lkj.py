"""The LKJ prior of a correlation that is inferred with the marginals."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.tree_util import Partial
from scipy import stats

from copula_ppl._data.tables import TableSchema
from copula_ppl._runtime.validation import check_count, check_number
from copula_ppl.dependence._base import JointDependence
from copula_ppl.dependence._edges import Edges, Rescore, compute_partial_correlations
from copula_ppl.dependence.copulas._gaussian import Gaussian
from copula_ppl.storage import register_state

TASK_PAIR_DIM = "_task_pair"
"""The axis of the Cholesky factor's unconstrained parameters."""

_MAX_UNIFORM_TASKS = 8
"""With more tasks, a uniform prior over matrices has a standard deviation below 1/3 for each correlation."""


@register_state("dependence.lkj")
class LKJ(JointDependence):
    """A Gaussian copula whose correlation is inferred in one NumPyro model with the marginals, by NUTS or SVI.

    The correlation is dense and does not change with the input. The marginals may be `cp.Linear`, which `"auto"` then
    stands for, a `cp.Mixture` of linear components, or your own NumPyro function.

    Parameters
    ----------
    concentration
        The LKJ prior's density is proportional to `det(correlation) ** (concentration - 1)`. One is uniform over
        matrices, which shrinks the correlations of many tasks toward zero, and larger values shrink more. None makes
        each correlation uniform on (-1, 1) instead, so that intervals keep their coverage with many tasks.
        `"auto"` is one for up to 8 tasks, and None for more.
    num_points
        Where two or more tasks are discrete or censored, the likelihood is a normal rectangle probability, which this
        many fixed quasi-random points integrate. Time grows in proportion. Other data do not use it.

    Attributes
    ----------
    correlation_draws_
        The (draw, task, task) posterior draws, with the chains merged.
    correlation_, precision_
        The posterior mean and its inverse. `correlation`, `precision` and `log_density` use these.
    """

    def __init__(self, concentration: float | str | None = "auto", num_points: int = 32) -> None:
        self.concentration = concentration
        self.num_points = num_points

    def check(self, tasks: TableSchema) -> None:
        self._resolve_concentration(len(tasks))
        check_count("num_points", self.num_points, 8)

    def _resolve_concentration(self, task_count: int) -> float | None:
        if isinstance(self.concentration, str) and self.concentration == "auto":
            return 1.0 if task_count <= _MAX_UNIFORM_TASKS else None
        if self.concentration is None:
            return None
        check_number("concentration", self.concentration)
        return float(self.concentration)

    def create_prior(self, task_count: int) -> Partial:
        return Partial(_sample_cholesky_factor, self._resolve_concentration(task_count))

    def sample_prior(self, task_count: int, draw_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return (draw, task, task) prior draws: the correlations of Wishart or inverse Wishart matrices."""
        if (concentration := self._resolve_concentration(task_count)) is None:
            prior = stats.invwishart(task_count + 1, np.eye(task_count))
        else:
            prior = stats.wishart(task_count - 1 + 2 * concentration, np.eye(task_count))
        covariances = np.reshape(prior.rvs(draw_count, rng), (draw_count, task_count, task_count))
        scales = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2))
        return np.where(np.eye(task_count, dtype=bool), 1.0, covariances / (scales[:, :, None] * scales[:, None]))

    def copula(self, X_values: np.ndarray) -> Gaussian:
        return Gaussian(self.precision_, self.correlation_, len(X_values))

    def edge_summary(self, X_values: np.ndarray | None, level: float = 0.9, rescore: Rescore | None = None) -> Edges:
        """Return posterior means and central intervals, and the highest level whose interval excludes zero."""
        check_number("level", level, high=1.0)
        draws = compute_partial_correlations(np.linalg.inv(self.correlation_draws_))
        bounds = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
        statistics = draws.mean(0), *bounds, np.abs(np.sign(draws).mean(0))
        return Edges(*(np.tile(values, (1 if X_values is None else len(X_values), 1)) for values in statistics))


def compute_pairwise_uniform_log_density(cholesky_factor: Array) -> Array:
    """Return the log density, up to a constant, of a correlation whose every entry is uniform on (-1, 1).

    It is the correlation of an inverse Wishart matrix with one degree of freedom more than there are tasks.
    """
    size = len(cholesky_factor)
    precisions = (solve_triangular(cholesky_factor, jnp.eye(size), lower=True) ** 2).sum(0)
    return -(size + 1) * (2 * jnp.log(jnp.diagonal(cholesky_factor)) + jnp.log(precisions) / 2).sum()


def _sample_cholesky_factor(concentration: Array | None, site_name: str, task_count: int) -> Array:
    prior = dist.LKJCholesky(task_count, 1.0 if concentration is None else concentration, validate_args=False)
    cholesky_factor = numpyro.sample(site_name, prior, infer={"dims": (TASK_PAIR_DIM,)})
    if concentration is None:
        numpyro.factor("_pairwise", compute_pairwise_uniform_log_density(cholesky_factor))
    return cholesky_factor
