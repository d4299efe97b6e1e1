"""The migration from format 3 to format 4. A change adds an entry to `RENAMED_FIELDS` or to `RECORD_MIGRATIONS`."""

from collections.abc import Callable

import numpy as np

from copula_ppl.storage._records import Content, Record

RENAMED_FIELDS: dict[str, dict[str, str | None]] = {
    "forecasting.model": {"is_differenced": None},
    "forecasting.point_regression": {"own_weights": "lag_weights"},
}
"""By tag, the new name of each renamed field or private attribute, or None for one that was removed."""


def _migrate_predictor_group(record: Record) -> None:
    if record.fields["source"] == "own":
        record.fields["source"] = "lags"


def _migrate_forecast_fit(record: Record) -> None:
    derived = record.fields["marginals"].fields["inputs"].fields["derived"]
    derived["lags"] = derived.pop("own")
    derived["offset"] = record.fields["filter"].fields["is_differenced"] * derived.pop("level")


def _create_intercept_state(task_count: int) -> Record:
    fields = {"shifts": np.zeros((task_count, 1)), "probabilities": np.ones((task_count, 1))}
    return Record("forecasting.intercept_state", False, fields)


def _migrate_filter(record: Record) -> None:
    """Add the filter of a constant intercept."""
    task_count = len(record.fields["unit"])
    fields = {
        "gains": np.zeros(1),
        "initial_state": _create_intercept_state(task_count),
        "switch_probabilities": np.zeros((task_count, 1)),
    }
    record.fields["intercept"] = Record("forecasting.intercept_filter", False, fields)


def _migrate_filter_state(record: Record) -> None:
    record.fields["intercept"] = _create_intercept_state(len(record.fields["level"]))


RECORD_MIGRATIONS: dict[str, Callable[[Record], None]] = {
    "conformal_region": lambda record: record.attributes.update(_calibration_tables=None),
    "forecasting.filter": _migrate_filter,
    "forecasting.filter_state": _migrate_filter_state,
    "forecasting.fit": _migrate_forecast_fit,
    "forecasting.predictor_group": _migrate_predictor_group,
}
"""By tag, a function that rewrites a record in place. All records have their new field names by then."""


def migrate_content(content: Content) -> None:
    """Rewrite the records that differ in format 4."""
    for record in content.records:
        record.rename_fields(RENAMED_FIELDS.get(record.tag, {}))
    for record in content.records:
        if record.tag in RECORD_MIGRATIONS:
            RECORD_MIGRATIONS[record.tag](record)
