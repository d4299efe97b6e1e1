"""The graphical lasso of small matrices in NumPy, by projected Newton steps on the dual (Bertsekas 1982).

A step costs the sixth power of the task count, but needs no compilation, and few steps converge.
"""

import numpy as np

MAX_NEWTON_TASK_COUNT = 8
_MAX_STEP_COUNT = 40
_MAX_HALVING_COUNT = 20
_BOUND_TOLERANCE = 1e-3
"""An entry within this fraction of its penalty from a bound, whose gradient points outward, is moved to the bound."""


def solve_by_newton(
    covariance: np.ndarray, penalty: np.ndarray, initial_offset: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (matrix,) duality gaps and the precisions. The arguments are (matrix, task, task).

    A matrix whose line search stalls has a gap above `tolerance`.
    """
    first, second = np.triu_indices(covariance.shape[-1], 1)
    offset = initial_offset.copy()
    precision = np.empty_like(covariance)
    duality_gaps = np.full(len(covariance), np.inf)
    log_determinants = _compute_log_determinants(covariance + offset)
    active_indices = np.arange(len(covariance))
    for _ in range(_MAX_STEP_COUNT):
        dual_matrix = covariance[active_indices] + offset[active_indices]
        inverse = np.linalg.inv(dual_matrix)
        inverse = (inverse + inverse.mT) / 2
        signed_offsets, bounds = np.sign(inverse) * offset[active_indices], penalty[active_indices]
        inactive_entries = np.where(signed_offsets >= bounds, 0.0, inverse)
        product = dual_matrix @ inactive_entries
        duality_gaps[active_indices] = np.einsum("bij,bji->b", product, product) / 2
        precision[active_indices] = inverse - inactive_entries
        if not (unconverged_mask := duality_gaps[active_indices] > tolerance).any():
            break
        active_indices = active_indices[unconverged_mask]
        inverse, signed_offsets, bounds = (array[unconverged_mask] for array in (inverse, signed_offsets, bounds))

        free_mask = (signed_offsets < (1 - _BOUND_TOLERANCE) * bounds)[:, first, second]
        first_rows, second_rows = inverse[:, first], inverse[:, second]
        hessian = first_rows[..., first] * second_rows[..., second] + first_rows[..., second] * second_rows[..., first]
        hessian *= (free_mask[:, :, None] & free_mask[:, None]) | np.eye(len(first), dtype=bool)
        np.einsum("bii->bi", hessian)[...] *= 1 + 1e-13
        direction = np.zeros_like(inverse)
        direction[:, first, second] = np.linalg.solve(hessian, inverse[:, first, second, None])[..., 0]
        direction += direction.mT

        search_indices = active_indices
        for _ in range(_MAX_HALVING_COUNT):
            candidates = np.clip(offset[search_indices] + direction, -penalty[search_indices], penalty[search_indices])
            values = _compute_log_determinants(covariance[search_indices] + candidates)
            accepted_mask = values >= log_determinants[search_indices] - 1e-12
            offset[search_indices[accepted_mask]] = candidates[accepted_mask]
            log_determinants[search_indices[accepted_mask]] = values[accepted_mask]
            search_indices, direction = search_indices[~accepted_mask], direction[~accepted_mask] / 2
            if not len(search_indices):
                break
        active_indices = np.setdiff1d(active_indices, search_indices, assume_unique=True)
    return duality_gaps, precision


def _compute_log_determinants(matrices: np.ndarray) -> np.ndarray:
    """Return the log determinants of symmetric `matrices`, or `-inf` for one that is not positive definite."""
    try:
        return 2 * np.log(np.diagonal(np.linalg.cholesky(matrices), 0, 1, 2)).sum(1)
    except np.linalg.LinAlgError:
        with np.errstate(divide="ignore"):
            return np.log(np.maximum(np.linalg.eigvalsh(matrices), 0)).sum(1)
