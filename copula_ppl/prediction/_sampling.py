"""Independent draws at a block of rows, by the quantile function that is cheapest for their number."""

import numpy as np

from copula_ppl.dependence import Copula
from copula_ppl.prediction._conditional import ConditionalDistribution
from copula_ppl.prediction._grid_table import GridTable
from copula_ppl.prediction._marginal import MarginalPredictive
from copula_ppl.prediction._quantile_table import QuantileTable
from copula_ppl.prediction._region import Region

MAX_SEARCHED_DRAWS = 1
"""Up to this many draws, a root search for each value evaluates the marginals less often than a table does."""

MIN_GRID_DRAWS = 512
"""From this many draws, the lookups in a `GridTable` save more time than it takes to build."""

_LOOKUP_ELEMENTS = 2**18
"""The number of values that are drawn and looked up together."""


class RootSearch:
    """The exact quantile function, without a table."""

    def select_rows(self, rows: slice) -> RootSearch:
        return self

    def compute_values(self, marginals: MarginalPredictive, z: np.ndarray) -> np.ndarray:
        return np.stack(
            [marginals.invert_scores(scores, marginals.layout.center) for scores in np.unstack(z, axis=2)], 2
        )


def sample_block(
    result: np.ndarray,
    marginals: MarginalPredictive,
    quantile_function: RootSearch | QuantileTable | GridTable,
    copula: Copula,
    region: Region | None,
    rng: np.random.Generator,
) -> None:
    """Fill the (draw, row, task) `result` with draws given `region`. `copula` may have extra rows at its end."""
    draw_count, row_count, task_count = result.shape
    draws_per_chunk = min(draw_count, max(_LOOKUP_ELEMENTS // task_count, 1))
    rows_per_chunk = max(_LOOKUP_ELEMENTS // (task_count * max(draw_count, 64)), 1)
    for start in range(0, row_count, rows_per_chunk):
        rows = slice(start, start + rows_per_chunk)
        chunk_marginals = marginals.select_rows(rows)
        chunk_function = quantile_function.select_rows(rows)
        chunk_copula = copula.take(np.arange(row_count)[rows])
        for first_draw in range(0, draw_count, draws_per_chunk):
            destination = result[first_draw : first_draw + draws_per_chunk, rows]
            if region is None:
                z = chunk_copula.sample(rng, len(destination)).transpose(1, 2, 0)
                y = chunk_function.compute_values(chunk_marginals, z)
            else:
                conditional = ConditionalDistribution(chunk_marginals, chunk_copula, region.select_rows(rows))
                y = conditional.sample(chunk_function, rng, len(destination))
            destination[...] = y.transpose(2, 0, 1)
