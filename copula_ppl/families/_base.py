"""The interface of a family of distributions, and the lookup of families by name."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import ClassVar, NamedTuple

import numpy as np
from jax import Array
from numpyro.distributions import Distribution
from sklearn.base import clone

from copula_ppl._runtime.programs import watch_registry
from copula_ppl._runtime.settings import Settings
from copula_ppl._runtime.validation import check_choice


class Shape(NamedTuple):
    """A shape parameter, with one value for each task.

    Attributes
    ----------
    function
        The map from standard normal variables to the parameter, which defines its prior.
    size
        The number of those variables, or None for a scalar.
    varies
        Whether a regression on the features is added to the parameter.
    is_positive
        Whether that regression is added to its logarithm instead.
    """

    function: Callable[[Array], Array]
    size: int | None = None
    varies: bool = False
    is_positive: bool = False


class LinkedValues(NamedTuple):
    """A task's (row,) values on the scale of its location, and the centre and scale that standardise that location.

    A value that is uninformative about the location, such as one at a point mass, is NaN.
    """

    values: np.ndarray
    centre: float
    scale: float


class Family(Settings, ABC):
    """A map from a task's predictors to its distribution.

    The predictors are a location and a scale, both on the scale of `link` and in the user's units. A subclass sets
    `name` and implements `distribution`. It overrides `shapes` if it has more parameters, and `link`, `accepts` and
    `support` unless it is a density on the real line. Defining the subclass makes its `name` a valid `family` argument.
    """

    name: ClassVar[str]
    """The string that selects this family, and labels it in summaries."""

    support: ClassVar[str] = "real numbers"
    """A description, for error messages, of the values that `accepts` allows."""

    is_default_continuous: ClassVar[bool] = False
    """Whether `family="auto"` selects it for a continuous output without bounds, point masses or outliers."""

    is_transformable: ClassVar[bool] = False
    """Whether it may be the `base` of `Bounded` or `Warped`, which apply it to a monotone map of the output."""

    @abstractmethod
    def distribution(self, location: Array, scale: Array, shapes: Mapping[str, Array]) -> Distribution:
        """Return the scalar distribution of each entry. The arguments broadcast against each other."""

    def shapes(self) -> dict[str, Shape]:
        """Return the parameters other than the location and the scale, by name."""
        return {}

    def link(self, y: np.ndarray) -> np.ndarray:
        """Return a task's values `y` on the scale of the location. They set its units and the initial estimates."""
        return y

    def accepts(self, y: np.ndarray) -> np.ndarray:
        """Return the mask of the values `y` that are in the support."""
        return np.ones(y.shape, bool)

    def check(self) -> None:
        """Raise a ValueError that names any invalid setting."""
        return

    @property
    def has_scale(self) -> bool:
        """Whether `distribution` uses the scale."""
        return True

    @property
    def has_log_link(self) -> bool:
        """Whether the mean grows exponentially with the location."""
        return False

    @property
    def is_transformed_normal(self) -> bool:
        """Whether a monotone map of the output is normal, so that a Gaussian process has a closed-form posterior."""
        return False

    @property
    def offset(self) -> Hashable | None:
        """The feature, if any, whose logarithm is added to the location. It is no predictor of the task."""
        return None

    @property
    def has_trials_column(self) -> bool:
        """Whether `offset` counts trials instead. `link_outputs` then gets it as it is, and `shapes` as "trials"."""
        return False

    @property
    def support_maximum(self) -> float:
        """The upper bound of the support."""
        return np.inf

    @property
    def body(self) -> Family:
        """The family of the continuous part, without any inferred bounds and point masses."""
        return self

    def replace_body(self, body: Family) -> Family:
        """Return the family with the same bounds and point masses around another `body`."""
        return body

    def get_point_masses(self) -> dict[str, float]:
        """Return the value of each point mass, by the name of the shape that is its log odds."""
        return {}

    def get_log_slope(self, location: float) -> float:
        """Return the derivative of the log output in the location, if the link is logarithmic there, and else zero."""
        return float(self.has_log_link)

    def link_outputs(self, y: np.ndarray, offset: np.ndarray) -> LinkedValues:
        """Return `link(y)` less the (row,) `offset`, with its centre and scale."""
        linked_values = self.link(y) - offset
        return LinkedValues(linked_values, linked_values.mean(), linked_values.std())

    def find_interval_points(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """Return an accepted value in each finite interval `(lower, upper]`, central if possible, or NaN."""
        points = np.full(lower.shape, np.nan)
        midpoints = (lower + upper) / 2
        candidates = (
            midpoints,
            np.ceil(midpoints),
            upper,
            np.floor(upper),
            np.floor(lower + 1),
            np.nextafter(lower, upper),
        )
        for candidate in reversed(candidates):
            points = np.where((lower < candidate) & (candidate <= upper) & self.accepts(candidate), candidate, points)
        return points

    def bind_levels(self, levels: tuple[float, ...]) -> Family:
        """Return this family for a task whose distinct values are `levels`."""
        return self

    def compute_constants(self, y: np.ndarray) -> dict[str, np.ndarray]:
        """Return the arrays that a task's values `y` fix. `distribution` gets them in `shapes`, with the task first."""
        return {}

    def get_template(self) -> Family:
        """Return this family without the settings that are among its constants. Tasks with one template are batched."""
        return self

    def bind_constants(self, constants: Mapping[str, np.ndarray]) -> Family:
        """Return the family of a task from its template and its `constants`: the inverse of `get_template`."""
        return self


def create_family(family: str | Family) -> Family:
    """Return a validated copy of a `family` object, or the family of that name with its default settings."""
    if not isinstance(family, Family):
        class_by_name = get_family_classes()
        check_choice("family", family, class_by_name)
        family = class_by_name[family]()
    family.check()
    return clone(family)


def check_transformable(base: str | Family, excluded_name: str | None = None) -> None:
    """Raise a ValueError unless `base` is a valid family that `is_transformable`, other than `excluded_name`."""
    transformable_names = [
        name for name, cls in get_family_classes().items() if cls.is_transformable and name != excluded_name
    ]
    check_choice("base", base.name if isinstance(base, Family) else base, transformable_names)
    create_family(base)


def get_family_classes() -> dict[str, type[Family]]:
    """Return every subclass of `Family` that sets a `name`, by that name."""
    return {cls.name: cls for cls in _iterate_subclasses(Family) if "name" in vars(cls)}


watch_registry(get_family_classes)


def _iterate_subclasses(cls: type) -> Iterator[type[Family]]:
    subclasses: list[type[Family]] = cls.__subclasses__()
    for subclass in subclasses:
        yield subclass
        yield from _iterate_subclasses(subclass)
