"""Pin the stored states in `schema.json`, and save the corpus models that have no file yet.

    python tests/storage/regenerate.py

Run it after adding a stored class, a field or a corpus model. It only adds: it never replaces a saved model, and it
raises an error if a pinned state changed without a new format version.
"""

import inspect
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from copula_ppl.storage._registry import CLASS_BY_TAG, get_field_defaults, get_private_attribute_names
from copula_ppl.storage._versions import FORMAT_VERSION

DIRECTORY = Path(__file__).parent
SCHEMA_PATH = DIRECTORY / "schema.json"
CORPUS = runpy.run_path(str(DIRECTORY / "corpus.py"))


def compute_schema():
    """Return the names of the stored fields and private attributes, by tag."""
    return {
        tag: sorted([*get_field_defaults(cls), *get_private_attribute_names(cls)])
        for tag, cls in sorted(CLASS_BY_TAG.items())
    }


def find_incompatible_tags(pinned_states):
    """Return the pinned tags that are gone, that lost a name, or that gained a name without a default."""
    schema = compute_schema()

    def is_compatible(tag, pinned_names):
        if not set(pinned_names) <= set(schema.get(tag, ())) or tag not in schema:
            return False
        defaults = get_field_defaults(CLASS_BY_TAG[tag])
        added_names = set(schema[tag]) - set(pinned_names)
        return all(defaults.get(name, inspect.Parameter.empty) is not inspect.Parameter.empty for name in added_names)

    return [tag for tag, names in pinned_states.items() if not is_compatible(tag, names)]


def save_case(case, path):
    model = case.estimator.fit(case.X, case.Y, **(case.fit_options or {}))
    model.save(path, case.include_training_data)
    if not case.include_training_data:
        model = model._remove_training_rows()
    X, Y = (table.to_dict("list") for table in CORPUS["create_probe_tables"](case.X, case.Y))
    predictions = CORPUS["record_predictions"](model, pd.DataFrame(X), pd.DataFrame(Y), None)
    expected = {name: np.asarray(values).tolist() for name, values in predictions.items()}
    path.with_suffix(".json").write_text(json.dumps({"X": X, "Y": Y, "expected": expected}) + "\n")


def main():
    if SCHEMA_PATH.exists():
        pinned = json.loads(SCHEMA_PATH.read_text())
        if pinned["format_version"] == FORMAT_VERSION and (tags := find_incompatible_tags(pinned["states"])):
            sys.exit(f"The stored states {tags} changed. See copula_ppl/storage/_versions.py.")
    lines = ",\n".join(f"{json.dumps(tag)}: {json.dumps(names)}" for tag, names in compute_schema().items())
    SCHEMA_PATH.write_text(f'{{"format_version": {FORMAT_VERSION}, "states": {{\n{lines}\n}}}}\n')

    output_directory = DIRECTORY / f"format_{FORMAT_VERSION}"
    output_directory.mkdir(exist_ok=True)
    for name, case in CORPUS["generate_cases"]():
        if not any(DIRECTORY.glob(f"format_*/{name}.nc")):
            save_case(case, output_directory / f"{name}.nc")


if __name__ == "__main__":
    main()
