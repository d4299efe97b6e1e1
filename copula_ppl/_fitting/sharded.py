"""The fit of a table whose rows are divided among processes.

All processes gather the working rows, and make every choice on them. The other rows enter through sums: the stack's
Gaussian processes take their statistics, and any other model their log likelihoods and then their scores' moments.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.sharding import LocalTables, Shard
from copula_ppl._data.tables import TableLike
from copula_ppl._fitting.informative_missingness import extend_auxiliary_indices
from copula_ppl._fitting.stages import FitResult, fit_first_stage, fit_second_stage
from copula_ppl._numerics.cross_validation import disable_row_selection
from copula_ppl._runtime.executor import get_executor, use_executor
from copula_ppl._runtime.mesh import get_mesh_executor
from copula_ppl._runtime.settings import describe_settings
from copula_ppl._runtime.validation import check_flag
from copula_ppl.dependence import Dependence, JointDependence, refit_on_shards
from copula_ppl.inference import NUTS, Inference
from copula_ppl.marginals import (
    FittedMarginals,
    GaussianProcess,
    Linear,
    Marginals,
    Scores,
    UserMarginals,
    add_sharded_rows,
    compute_new_scores,
    infer_on_shards,
    is_stack,
)


def read_training_rows(
    read_dataset: Callable[..., tuple[Dataset, np.ndarray]],
    tables: dict[str, TableLike | None],
    sharded: bool,
    marginals: Marginals,
    rng: np.random.Generator,
) -> tuple[tuple[Dataset, np.ndarray], Shard | None]:
    """Return `read_dataset` of the rows that all processes hold, and this one's shard unless those are all rows."""
    check_flag("sharded", sharded)
    get_executor().check_consistent(sharded=sharded)
    executor = get_mesh_executor()
    if sharded and executor is None:
        raise ValueError(
            "sharded=True needs the mesh whose processes hold the rows, such as "
            "MultiTaskCopula(mesh=jax.sharding.Mesh(jax.devices(), 'rows'))."
        )
    if not sharded or executor is None or len(executor.process_group) == 1:
        return read_dataset(**tables), None
    executor.check_consistent(marginals=describe_settings(marginals), random_state=rng.bit_generator.state)
    has_numeric_levels = isinstance(marginals, UserMarginals) or getattr(marginals, "formula", None) is not None
    local_tables = LocalTables(executor.process_group, tables, has_numeric_levels, rng)
    working_tables = local_tables.gather_working_rows()
    with local_tables.working_rows.locate_errors():
        dataset, raw_features = read_dataset(**working_tables)
    return (dataset, raw_features), local_tables.create_shard(dataset)


def check_sharded_settings(
    marginals: Marginals, dependence: Dependence | JointDependence, inference: Inference, warm_start: bool, shard: Shard
) -> None:
    """Raise a ValueError for a setting that needs all rows in one process."""
    is_penalised = inference.is_point_estimate and not (
        isinstance(marginals, UserMarginals) or (isinstance(marginals, Linear) and marginals.formula is not None)
    )
    alternatives = {
        "warm_start=True": (warm_start, "warm_start=False"),
        "inference='nuts'": (isinstance(inference, NUTS), "inference='svi'"),
        "inference='map' without a formula or a function": (is_penalised, "inference='svi'"),
        "cp.GaussianProcess": (isinstance(marginals, GaussianProcess), "cp.Stack()"),
        f"cp.{type(dependence).__name__}": (isinstance(dependence, JointDependence), "cp.StaticGraph()"),
    }
    for setting, (is_used, alternative) in alternatives.items():
        if is_used:
            rows = shard.working_rows
            raise ValueError(
                f"{setting} needs all rows in each process, and sharded=True gathers only {len(rows.global_indices):,} "
                f"of the {rows.global_row_count:,}. Use {alternative}, or pass all rows in every process."
            )


def fit_sharded(
    marginals: Marginals,
    dependence: Dependence | JointDependence,
    dataset: Dataset,
    shard: Shard,
    inference: Inference,
    rng: np.random.Generator,
) -> FitResult:
    """Fit `marginals`, and `dependence` in place, to every process's `shard`. `dataset` holds the working rows."""
    executor = get_mesh_executor()
    assert executor is not None
    assert isinstance(dependence, Dependence)
    dependence.check_features(dataset.features)
    with disable_row_selection(), shard.working_rows.locate_errors():
        fitted, dataset = fit_first_stage(marginals, dependence, dataset, inference, rng)
    local_scores: Scores | None = None
    if is_stack(fitted):
        if dataset.outputs.index_moments is None:  # Informatively missing outputs would bias the processes.
            fitted = add_sharded_rows(fitted, dataset, shard, rng, executor)
    elif not fitted.is_flexible_choice:  # As in one process, the default's mixture uses the working rows alone.
        seed = int(rng.integers(2**31))
        if dataset.outputs.index_moments is not None:
            with use_executor(executor.local_executor):
                shard = _add_index_moments(fitted, dataset, shard, np.random.default_rng(seed))
        fitted, local_scores = infer_on_shards(fitted, dataset, shard, inference, rng, executor)

    working_fraction = 1.0 if local_scores is None else len(dataset) / shard.working_rows.global_row_count
    fitted = fit_second_stage(fitted, dependence, dataset, working_fraction=working_fraction)
    if local_scores is not None:
        features, frequencies = shard.dataset.features.values, shard.dataset.outputs.frequencies
        refit_on_shards(dependence, features, local_scores, frequencies, seed, executor.process_group)
    return FitResult(replace(fitted, rows=shard.working_rows.global_indices), dataset)


def _add_index_moments(fitted: FittedMarginals, dataset: Dataset, shard: Shard, rng: np.random.Generator) -> Shard:
    """Return `shard` with the auxiliary indices of the tasks that have one in the working rows `dataset`."""
    Y = shard.dataset.outputs
    inputs = fitted.compute_inputs(shard.dataset.features.values)
    scores = compute_new_scores(fitted.model, fitted.predictive, inputs, Y)[0]
    index_moments = extend_auxiliary_indices(fitted.scores, dataset, scores, shard.dataset.observed_mask, rng)
    return replace(shard, dataset=replace(shard.dataset, outputs=replace(Y, index_moments=index_moments)))
