"""The user's function, subclasses and learners, which a file only names and `load` must be passed again."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sklearn.base import BaseEstimator

from copula_ppl.storage._registry import format_class_signature, is_package_member


def get_function_name(function: Callable[..., object]) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def find_learners(learners: object) -> list[BaseEstimator]:
    """Return the estimators in the `learners` argument of `cp.Stack`, in order."""
    if isinstance(learners, list | tuple):
        return [learner for item in learners for learner in find_learners(item)]
    return [learners] if isinstance(learners, BaseEstimator) else []


def describe_learner(learner: BaseEstimator) -> str:
    """Return the class and the settings of `learner` on one line, for error messages."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", " ".join(repr(learner).split()))


@dataclass(frozen=True)
class UserCode:
    """A NumPyro function or None, subclasses of the package's estimators by signature, and a stack's regressors."""

    function: Callable[..., object] | None
    classes: dict[str, type]
    learners: list[BaseEstimator]

    @classmethod
    def from_arguments(cls, marginals: object, learners: object) -> UserCode:
        """Return the code in the arguments of `load`. A stack in `marginals` may supply the `learners`."""
        function = None
        classes: dict[str, type] = {}
        for item in marginals if isinstance(marginals, list | tuple) else [marginals]:
            if isinstance(item, BaseEstimator) or (isinstance(item, type) and issubclass(item, BaseEstimator)):
                learners = getattr(item, "learners", None) if learners is None else learners
                user_classes = (candidate for candidate in _find_classes(item) if not is_package_member(candidate))
                classes |= {format_class_signature(user_class): user_class for user_class in user_classes}
            elif callable(item) and not isinstance(item, type):
                function = item
            elif item is not None:
                raise ValueError(
                    f"marginals must be your NumPyro function, or your own family or prior, got {item!r:.80}."
                )
        return cls(function, classes, find_learners(learners))

    def check_complete(self, required_code: dict[str, Any], source: Path) -> None:
        """Raise a ValueError unless this is the `required_code` of the file `source`."""
        subject = f"The model in {str(source)!r}"
        if "function" in required_code and self.function is None:
            raise ValueError(
                f"{subject} was fitted with your function {required_code['function']!r}, and a file holds no code. "
                "Pass it again: cp.load(path, marginals=function)."
            )
        if "function" not in required_code and self.function is not None:
            raise ValueError(f"{subject} was not fitted with a function of yours, so marginals must not be one.")
        descriptions = required_code.get("learners", [])
        if self.learners and not descriptions:
            raise ValueError(f"{subject} was not fitted with learners of yours, so learners must be None.")
        if len(self.learners) != len(descriptions):
            raise ValueError(
                f"{subject} was fitted with your learners, and a file holds no code. Pass them again, in this order "
                f"and with these settings: cp.load(path, learners=[{', '.join(descriptions)}]). They may be unfitted, "
                "as load refits clones on the stored training rows."
            )
        if missing_class_names := [name for name in required_code.get("classes", ()) if name not in self.classes]:
            raise ValueError(
                f"{subject} was fitted with your own {' and '.join(missing_class_names)}, and a file holds no code. "
                "Pass each class again, with that name and those settings: cp.load(path, marginals=[Class, ...])."
            )


def _find_classes(value: object) -> Iterator[type]:
    """Yield the class of an estimator, and the classes of the estimators among its settings."""
    if isinstance(value, type) and issubclass(value, BaseEstimator):
        yield value
    elif isinstance(value, BaseEstimator):
        yield type(value)
        yield from _find_classes(value.get_params(deep=False))
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _find_classes(item)
