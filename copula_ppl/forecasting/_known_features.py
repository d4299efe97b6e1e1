"""The predictors that are known ahead of their step: the user's features, their previous values, and Fourier terms."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from copula_ppl._data.design import Design
from copula_ppl._data.tables import TableSchema
from copula_ppl.forecasting._timeline import Season, Steps
from copula_ppl.storage import register_state


@register_state("forecasting.known_features")
class KnownFeatures(NamedTuple):
    """The map from features and times to the known predictors.

    `includes_previous` adds each feature's value at the step before, which a differenced or autoregressive series needs
    for an effect that lasts one step.
    """

    schema: TableSchema
    design: Design
    seasons: tuple[Season, ...]
    includes_previous: bool

    def get_names(self) -> list[str]:
        names = [str(self.schema.names[index]) for index in self.design.numeric_indices]
        for label, index, _ in self.design.categorical_features:
            names += [f"{label}[{level}]" for level in self.schema.levels[index] or ()]
        if self.includes_previous:
            names += [f"{name} (lag 1)" for name in names]
        return names + [f"{season.name} ({wave.__name__} {order})" for season, wave, order in self._iterate_terms()]

    def compute_predictors(self, features: np.ndarray, previous_features: np.ndarray, steps: Steps) -> np.ndarray:
        """Return the (step, predictor) matrix. `previous_features` is the (column,) row before the first step."""
        rows = np.vstack([previous_features, features])
        indicators = [rows[:, [index]] == np.arange(count) for _, index, count in self.design.categorical_features]
        encoded = np.hstack([self.design.standardise_features(rows), *indicators])
        waves = [wave(order * compute_phase(season, steps)) for season, wave, order in self._iterate_terms()]
        return np.column_stack([encoded[1:], *[encoded[:-1]] * self.includes_previous, *waves])

    def _iterate_terms(self) -> Iterator[tuple[Season, np.ufunc, int]]:
        for season in self.seasons:
            for order in range(1, season.harmonic_count + 1):
                yield season, np.cos, order
                if 2 * order < season.period:
                    yield season, np.sin, order


def compute_phase(season: Season, steps: Steps) -> np.ndarray:
    """Return the (step,) angle within `season`."""
    return 2 * np.pi * ((steps.times if season.follows_calendar else steps.positions) / season.period % 1)
