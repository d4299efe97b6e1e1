"""The `Rule` of each class of distribution, beside the classes that NumPyro lacks.

Importing a module enters its rules in `RULES`, so a new module must be imported here.
"""

from copula_ppl.distributions.rules import (  # noqa: F401
    _bounded,
    _categorical,
    _continuous,
    _counts,
    _mixtures,
    _point_masses,
    _reshaped,
    _transformed,
    _user_defined,
    _warped,
)
