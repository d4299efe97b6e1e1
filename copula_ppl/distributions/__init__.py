"""CDFs and quantiles of NumPyro distributions that are accurate in the far tails, and copulas over them.

`_cdf` dispatches to the `rules` of each class of distribution. `_copula` joins scalar distributions, and
`_gaussian_copula` and `archimedean` define its copulas.
"""

from copula_ppl.distributions._cdf import RULES as RULES
from copula_ppl.distributions._cdf import RuleDistribution as RuleDistribution
from copula_ppl.distributions._cdf import (
    check_has_cdf,
    from_normal_score,
    has_atoms,
    is_discrete,
    log_cdf,
    log_density,
    log_likelihood,
    log_sf,
    log_tails,
    log_tails_below,
    mean,
    normal_score,
    quantile,
    round_down,
    score_interval,
    support_bounds,
)
from copula_ppl.distributions._cdf import estimate_center as estimate_center
from copula_ppl.distributions._cdf import get_atom_values as get_atom_values
from copula_ppl.distributions._cdf import get_body_bounds as get_body_bounds
from copula_ppl.distributions._cdf import has_outer_tails as has_outer_tails
from copula_ppl.distributions._cdf import split_log_mass as split_log_mass
from copula_ppl.distributions._gaussian_copula import GaussianCopula, LKJCholesky, gaussian_copula_factor
from copula_ppl.distributions._gaussian_measure import (
    compute_gaussian_log_dependence as compute_gaussian_log_dependence,
)
from copula_ppl.distributions._gaussian_measure import gaussian_log_density, gaussian_log_measure, standardise_precision
from copula_ppl.distributions._gaussian_measure import invert_by_cholesky as invert_by_cholesky
from copula_ppl.distributions._gaussian_rectangle import (
    compute_rectangle_log_dependence as compute_rectangle_log_dependence,
)
from copula_ppl.distributions._intervals import apply_bounded_link, invert_bounded_link
from copula_ppl.distributions._intervals import compute_adjacent_value as compute_adjacent_value
from copula_ppl.distributions._log_space import compute_normal_log_mass as compute_normal_log_mass
from copula_ppl.distributions._log_space import get_array_module as get_array_module
from copula_ppl.distributions._log_space import score_from_tails, tails_from_score
from copula_ppl.distributions._probabilities import MIN_PROBABILITY as MIN_PROBABILITY
from copula_ppl.distributions._probabilities import split_mass as split_mass
from copula_ppl.distributions._root_finding import invert_scores
from copula_ppl.distributions.archimedean._box_measure import MAX_INTERVAL_COUNT as MAX_INTERVAL_COUNT
from copula_ppl.distributions.archimedean._box_measure import GeneratorBox as GeneratorBox
from copula_ppl.distributions.archimedean._box_measure import compute_derivative_ratio as compute_derivative_ratio
from copula_ppl.distributions.archimedean._box_measure import compute_log_box_measure as compute_log_box_measure
from copula_ppl.distributions.archimedean._box_measure import create_generator_box as create_generator_box
from copula_ppl.distributions.archimedean._box_measure import reflect_negative_theta as reflect_negative_theta
from copula_ppl.distributions.archimedean._distribution import ArchimedeanCopula
from copula_ppl.distributions.archimedean._generators import GENERATORS as GENERATORS
from copula_ppl.distributions.archimedean._generators import ArchimedeanGenerator as ArchimedeanGenerator
from copula_ppl.distributions.archimedean._generators import ClaytonGenerator as ClaytonGenerator
from copula_ppl.distributions.archimedean._generators import sample_archimedean_scores as sample_archimedean_scores
from copula_ppl.distributions.archimedean._log_neg_log import compute_log_complement as compute_log_complement
from copula_ppl.distributions.archimedean._log_neg_log import compute_log_neg_log as compute_log_neg_log
from copula_ppl.distributions.archimedean._log_neg_log import compute_log_odds_against as compute_log_odds_against
from copula_ppl.distributions.archimedean._log_neg_log import (
    convert_score_to_log_neg_log as convert_score_to_log_neg_log,
)
from copula_ppl.distributions.rules._bounded import Bounded, BoundedCount
from copula_ppl.distributions.rules._categorical import Ordinal
from copula_ppl.distributions.rules._mixtures import MixtureRule as MixtureRule
from copula_ppl.distributions.rules._point_masses import Censored, Hurdle, ZeroInflated
from copula_ppl.distributions.rules._reshaped import RESHAPED_KNOT_SCORES as RESHAPED_KNOT_SCORES
from copula_ppl.distributions.rules._reshaped import ReshapedDistribution as ReshapedDistribution
from copula_ppl.distributions.rules._user_defined import register_cdf
from copula_ppl.distributions.rules._warped import HyperbolicWarp as HyperbolicWarp
from copula_ppl.distributions.rules._warped import JohnsonSU
from copula_ppl.distributions.rules._warped import WarpedDistribution as WarpedDistribution

__all__ = [
    "ArchimedeanCopula",
    "Bounded",
    "BoundedCount",
    "Censored",
    "GaussianCopula",
    "Hurdle",
    "JohnsonSU",
    "LKJCholesky",
    "Ordinal",
    "ZeroInflated",
    "apply_bounded_link",
    "check_has_cdf",
    "from_normal_score",
    "gaussian_copula_factor",
    "gaussian_log_density",
    "gaussian_log_measure",
    "has_atoms",
    "invert_bounded_link",
    "invert_scores",
    "is_discrete",
    "log_cdf",
    "log_density",
    "log_likelihood",
    "log_sf",
    "log_tails",
    "log_tails_below",
    "mean",
    "normal_score",
    "quantile",
    "register_cdf",
    "round_down",
    "score_from_tails",
    "score_interval",
    "standardise_precision",
    "support_bounds",
    "tails_from_score",
]
