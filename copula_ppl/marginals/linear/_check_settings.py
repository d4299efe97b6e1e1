"""Which sites of a linear model the approximation check covers, and when NUTS is affordable for it."""

from collections.abc import Collection

from copula_ppl.inference import CheckSettings

_MAX_NUTS_COST = 2**12
_MAX_MULTILEVEL_NUTS_COST = 2**13
"""The gradient costs up to which NUTS replaces a poor guide. More rows repair the guide, except for group effects."""

_NUISANCE_NAMES = ("skew", "tail")


def create_check_settings(regression_prefixes: Collection[str], is_multilevel: bool) -> CheckSettings:
    """Return the settings that check the location's coefficients and group effects, and the families' parameters.

    The shrinkage prior's hyperparameters, the skew, the tail weight, and the regressions with `regression_prefixes` are
    left out. The data hardly identify most of them, so a Gaussian guide nearly always misses their tails. Where that
    matters, it also shows in the checked sites.
    """
    effect_suffixes = ("effect", "effect_scale")
    nuisance_suffixes = tuple(f"_{prefix}{suffix}" for prefix in regression_prefixes for suffix in effect_suffixes)

    def is_checked(name: str) -> bool:
        if name.endswith(effect_suffixes):
            return not name.endswith(nuisance_suffixes)
        is_hyperparameter = name.startswith("weight_") or name.endswith(("_typical_scale", "_spread"))
        return not (is_hyperparameter or name in _NUISANCE_NAMES or name.startswith(tuple(regression_prefixes)))

    return CheckSettings(is_checked, _MAX_MULTILEVEL_NUTS_COST if is_multilevel else _MAX_NUTS_COST)
