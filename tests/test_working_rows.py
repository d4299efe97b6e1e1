"""The working subset of a large table."""

import numpy as np

from copula_ppl._numerics.cross_validation import select_working_rows


def test_working_rows_keep_the_frequency_of_a_point_mass():
    rng = np.random.default_rng(0)
    body_mask = rng.random((400_000, 2)) < [0.01, 0.002]
    row_indices = select_working_rows(np.ones(body_mask.shape, bool), rng, body_mask)
    assert len(row_indices) < 150_000
    assert body_mask[row_indices].sum(0).min() >= 200
    np.testing.assert_allclose(body_mask[row_indices].mean(0), [0.01, 0.002], rtol=0.2)
