"""The stored states are pinned, and a file that would predict differently is rejected."""

import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import copula_ppl as cp
from copula_ppl.storage import _file, _versions
from copula_ppl.storage._format_1 import TAG_BY_SIGNATURE

DIRECTORY = Path(__file__).parent
TOOLS = runpy.run_path(str(DIRECTORY / "regenerate.py"))
PINNED = json.loads((DIRECTORY / "schema.json").read_text())


def test_no_stored_state_changes_without_a_migration():
    assert not TOOLS["find_incompatible_tags"](PINNED["states"]), "See copula_ppl/storage/_versions.py."
    assert TOOLS["compute_schema"]() == PINNED["states"], "Run tests/storage/regenerate.py."


def test_every_version_has_a_migration():
    assert PINNED["format_version"] == _versions.FORMAT_VERSION, "Run tests/storage/regenerate.py."
    assert sorted(_versions.MIGRATIONS) == list(range(1, _versions.FORMAT_VERSION))


def test_schema_detects_a_removed_field_and_a_new_field_without_default():
    states = {"data.table": ["values"], "inference.svi": ["max_steps"], "inference.map": ["removed"], "gone": []}
    assert TOOLS["find_incompatible_tags"](states) == ["data.table", "inference.map", "gone"]


def test_corpus_holds_every_stored_state():
    tags = set()
    for path in DIRECTORY.glob("format_*/*.nc"):
        tags |= {record.tag for record in _versions.read_content(*_file.read_file(path)).records}
    assert tags == set(PINNED["states"])
    assert set(TAG_BY_SIGNATURE.values()) <= set(PINNED["states"])


@pytest.fixture
def resaved_path(tmp_path):
    cp.load(DIRECTORY / "format_1" / "stack.nc").save(tmp_path / "stack.nc")
    return tmp_path / "stack.nc"


def test_migrated_model_is_saved_in_the_current_format(resaved_path):
    case = json.loads((DIRECTORY / "format_1" / "stack.json").read_text())
    log_density = cp.load(resaved_path).predict_dist(pd.DataFrame(case["X"])).log_prob(pd.DataFrame(case["Y"]))
    np.testing.assert_allclose(log_density, case["expected"]["log_prob"], atol=1e-5)
    assert _file.read_file(resaved_path)[0] == _versions.FORMAT_VERSION


@pytest.mark.parametrize(
    ("tag", "field", "description"),
    [
        ("stacking.stack_model", "noise_scales", "log density of output"),
        ("stacking.ensemble", "log_scale_means", "derived input"),
    ],
)
def test_fingerprint_detects_a_changed_meaning(resaved_path, tag, field, description):
    _, document, arrays = _file.read_file(resaved_path)
    [entry] = [entry for entry in document["objects"] if entry["tag"] == tag]
    arrays[entry["fields"][field]["array"]] += 0.1
    _file.write_file(resaved_path, document, arrays, {})
    with pytest.raises(ValueError, match=f"does not predict as it did when it was saved: the {description}"):
        cp.load(resaved_path)


def test_site_without_draws_is_not_sampled_from_its_prior(resaved_path):
    _, document, arrays = _file.read_file(resaved_path)
    _file.write_file(resaved_path, json.loads(json.dumps(document).replace('"bias_raw"', '"renamed_raw"')), arrays, {})
    with pytest.raises(ValueError, match="no posterior draws of the site 'bias_raw'"):
        cp.load(resaved_path)
