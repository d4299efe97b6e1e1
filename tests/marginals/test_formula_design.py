"""The design matrices of formulas, and the rejection of everything outside their syntax."""

import formulaic
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import CubicSpline

import copula_ppl as cp
from copula_ppl._data.features import read_features
from copula_ppl._data.tables import TableSchema
from copula_ppl.marginals.linear.formula._design import create_design

ROW_COUNT = 120
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "x": RNG.uniform(1, 5, ROW_COUNT),
        "z": RNG.normal(size=ROW_COUNT),
        "arm": RNG.choice(["control", "drug", "placebo"], ROW_COUNT),
        "sex": RNG.choice(["f", "m"], ROW_COUNT),
        "dose": RNG.choice([0, 0.5, 2], ROW_COUNT),
        "site": RNG.integers(4, size=ROW_COUNT),
    }
)
TASKS = TableSchema(("y",), (None,), True)


def create_matrix(formula, frame=FRAME):
    """Return the design of `formula`, and its population-level columns in the user's units."""
    X = read_features(frame, len(frame), "Y", derive_columns=False)
    design, structure = create_design(formula, X, TASKS)
    columns = design.population
    matrix = pd.DataFrame(columns.evaluate(X.values)[0] * columns.scale + columns.center, columns=columns.names)
    return design, matrix.assign(Intercept=1.0) if structure.coefficient_mask[0, 0] else matrix


@pytest.mark.parametrize(
    "formula",
    [
        "arm * sex + x",
        "0 + arm + arm:x",
        "(x + z + sex)**2 - x:z",
        "arm / x",
        "log(x) + I(x ** 2) + center(z) + scale(x)",
        "poly(x, 3)",
        "C(dose) + C(site):z",
    ],
)
def test_columns_agree_with_formulaic(formula):
    expected = pd.DataFrame(formulaic.model_matrix(formula, FRAME))
    expected.columns = [name.replace(".0]", "]") for name in expected.columns]
    actual = create_matrix(formula)[1]
    assert set(actual) == set(expected)
    np.testing.assert_allclose(actual[expected.columns], expected, atol=1e-9)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.sets(st.sampled_from(["x", "z", "arm", "sex"]), min_size=1), min_size=1, max_size=4), st.booleans())
def test_any_terms_have_full_rank_and_the_span_of_their_indicators(terms, has_intercept):
    formula = " + ".join([str(int(has_intercept)), *(":".join(sorted(term)) for term in terms)])
    actual = create_matrix(formula)[1].to_numpy()
    indicators = formulaic.model_matrix(formula, FRAME, ensure_full_rank=False).to_numpy(float)
    ranks = {np.linalg.matrix_rank(matrix) for matrix in (actual, indicators, np.c_[actual, indicators])}
    assert ranks == {actual.shape[1]}


def test_names_references_and_r_syntax():
    frame = FRAME.rename(columns={"x": "body mass | kg", "z": "Sepal.Length", "site": "log"})
    formula = "~ `body mass | kg` + I(Sepal.Length^2) + log(log + 1) + C(arm, Treatment('drug')) + I(sex == 'm')"
    matrix = create_matrix(formula, frame)[1]
    expected = [FRAME.x, FRAME.z**2, np.log(FRAME.site + 1), FRAME.arm == "control", FRAME.arm == "placebo"]
    np.testing.assert_allclose(matrix.iloc[:, :6], np.column_stack([*expected, FRAME.sex == "m"]), atol=1e-12)
    assert matrix.columns[0] == "body mass | kg"
    assert create_matrix("C(arm, Sum)")[1].iloc[:, :2][FRAME.arm == "placebo"].round().eq(-1).all(axis=None)
    assert list(create_matrix(". - arm + (1 | site)")[1]) == ["x", "z", "sex[T.m]", "dose", "Intercept"]


def test_nested_and_uncorrelated_group_terms():
    X = read_features(FRAME, ROW_COUNT, "Y")
    design, structure = create_design("(1 + x || site / sex) + (1 + arm | dose)", X, TASKS)
    assert [(item.label, len(item.keys)) for item in design.groupings] == [("dose", 3), ("site", 4), ("site:sex", 8)]
    assert [group.components for group in structure.groups] == [((0, 1, 2),), ((0,), (1,)), ((0,), (1,))]
    assert design.groupings[2].format_labels(X.columns)[:2] == ["0:f", "0:m"]


def test_missing_numeric_labels_are_no_levels():
    frame = FRAME.assign(site=FRAME.site.mask(np.arange(ROW_COUNT) < 7))
    assert list(create_matrix("0 + C(site)", frame)[1]) == [f"C(site)[{level}]" for level in range(4)]


def test_smooth_weights_have_the_penalty_of_a_smoothing_spline():
    design, matrix = create_matrix("s(x, k=6)")
    assert list(matrix) == ["x", "Intercept"]
    (smooth,) = design.smooths["s(x, k=6)"]
    curvatures = CubicSpline(smooth.nodes, smooth.matrix, bc_type="natural")(
        np.linspace(*smooth.nodes[[0, -1]], 20_000), 2
    )
    penalty = curvatures.T @ curvatures
    np.testing.assert_allclose(penalty / penalty[0, 0], np.eye(4), atol=2e-3)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("x + print(z)", r"'print\(z\)'.*may use only"),
        ("I(x.__class__)", r"I\(x.__class__\)"),
        ("{[z for z in (1, 2)]}", "not valid"),
        ("C(arm, contrasts=len('a'))", "Treatment"),
        ("(1 | len(arm))", r"len\(arm\)"),
        ("log(z)", r"'log\(z\)'.*nan in row"),
        ("log(arm)", "arm is categorical"),
        ("x + weight", "'weight' is not one of the columns"),
        ("`no such`", "'no such'"),
        ("y ~ x", "right-hand side"),
        ("x + 1 | site", "parentheses"),
        ("x:(1 | site)", "group term"),
        ("x +* z", "not valid"),
        ("s(x):z", r"s\(\) cannot"),
        ("s(x, k=1)", "k must be"),
        ("C(arm, reference='none')", "'none' is not one of the levels"),
        ("(1 | site) + (x | site)", "repeat an effect"),
        ({"other": "x"}, "formula names 'other'"),
        ({}, r"no entry for the outputs \['y'\]"),
        (3, "must be a string"),
    ],
)
def test_invalid_formulas_raise_an_error_that_names_the_term(formula, message, capsys):
    with pytest.raises(ValueError, match=message):
        cp.MultiTaskCopula(cp.Linear("normal", formula=formula)).fit(FRAME, {"y": FRAME.z})
    assert not capsys.readouterr().out


def test_smooths_by_level_with_different_knot_counts_stay_separate():
    design, _ = create_matrix("s(x, by=sex, k=4) + s(x, by=sex, k=6)")
    assert [smooth.matrix.shape[1] for smooth, _ in design.smooths.values()] == [2, 2, 4, 4]


def test_a_name_that_normalises_to_a_placeholder_is_rejected():
    with pytest.raises(ValueError, match="not one of the columns"):
        create_matrix("I(_\N{FULLWIDTH LOW LINE}column_99__)")
