"""A frame's columns in a user's model: as a matrix, and as indices."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import copula_ppl as cp
from copula_ppl.marginals.custom._features import FeatureColumns

RNG = np.random.default_rng(0)
X = pd.DataFrame({"b": RNG.normal(size=60), "a": np.arange(60) % 3, "clinic": ["north", "south"] * 30})
Y = pd.DataFrame({"y": 2 * X.b - X.a + 0.1 * RNG.normal(size=60)})


@pytest.mark.parametrize(
    "multiply",
    [
        lambda X, W: X @ W,
        jnp.dot,
        lambda X, W: (W.T @ X.T).T,
        lambda X, W: jnp.asarray(X) @ W,
        jax.jit(lambda X, W: X @ W),
        lambda X, W: X[["a", "b"]] @ W[::-1],
    ],
)
def test_columns_multiply_in_the_order_of_the_frame(multiply):
    columns = FeatureColumns({name: jnp.asarray(X[name].to_numpy(float)) for name in ("b", "a")})
    weights = np.arange(6.0).reshape(2, 3)
    assert columns.shape == (60, 2)
    np.testing.assert_allclose(multiply(columns, weights), X[["b", "a"]].to_numpy() @ weights, atol=1e-5)


def sample_regression(X):
    weights = numpyro.sample("weights", dist.Normal(0, 10).expand([X.shape[1]]))
    numpyro.sample("y", dist.Normal(X @ weights, 0.1))


def test_matrix_product_of_a_frame_matches_least_squares():
    features = X[["b", "a"]]
    model = cp.MultiTaskCopula(sample_regression).fit(features, Y)
    expected = features.to_numpy() @ np.linalg.lstsq(features, Y)[0]
    np.testing.assert_allclose(model.predict(features[["a", "b"]]), expected, atol=0.02)


def test_matrix_product_names_a_categorical_column():
    with pytest.raises(ValueError, match=r"\['clinic'\] are categorical.*X\[\['b', 'a'\]\]"):
        cp.MultiTaskCopula(sample_regression).fit(X, Y)


@pytest.mark.parametrize("column", ["a", "clinic"])
@pytest.mark.parametrize(
    "select",
    [
        lambda effects, index: effects[index],
        lambda effects, index: effects[:, None][index, 0],
        lambda effects, index: np.ones(3)[index],
        jnp.take,
    ],
)
def test_indexing_by_a_column_points_to_group_effect(column, select):
    def sample_outputs(X):
        effects = numpyro.sample("effects", dist.Normal().expand([3]))
        numpyro.sample("y", dist.Normal(select(effects, X[column])))

    with pytest.raises((ValueError, TypeError), match=r"cp\.group_effect"):
        cp.MultiTaskCopula(sample_outputs).fit(X, Y)
