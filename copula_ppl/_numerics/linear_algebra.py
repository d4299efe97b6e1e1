"""Inverses and rescalings of positive definite matrices, in NumPy."""

import numpy as np
from scipy.linalg import cholesky, lapack

MIN_LAPACK_SIZE = 14
"""From this matrix size, one LAPACK call per matrix is faster than NumPy operations on the whole batch."""


def scale_to_unit_diagonal(matrix: np.ndarray) -> np.ndarray:
    """Rescale (..., size, size) matrices to a unit diagonal. A precision gives minus the partial correlations."""
    scale = np.sqrt(np.maximum(np.diagonal(matrix, axis1=-2, axis2=-1), 1e-100))
    result = scale[..., :, None] * scale[..., None, :]
    np.divide(matrix, result, out=result)
    np.einsum("...ii->...i", result)[...] = 1.0
    return result


def invert_lower_triangular(factor: np.ndarray) -> np.ndarray:
    """Return the inverses of (..., size, size) lower triangular matrices, for which NumPy has no batched routine."""
    size = factor.shape[-1]
    if size >= MIN_LAPACK_SIZE:
        inverse = factor.copy()
        for transposed_matrix in inverse.reshape(-1, size, size).mT:
            lapack.dtrtri(transposed_matrix, overwrite_c=True)
        return inverse
    inverse = np.zeros_like(factor)
    for i in range(size):
        inverse[..., i, :i] = -(factor[..., i, None, :i] @ inverse[..., :i, :i])[..., 0, :] / factor[..., i, i, None]
        inverse[..., i, i] = 1 / factor[..., i, i]
    return inverse


def invert_positive_definite(matrix: np.ndarray) -> np.ndarray:
    """Return the exactly symmetric inverses of (..., size, size) positive definite matrices."""
    if matrix.shape[-1] < MIN_LAPACK_SIZE:
        inverse = np.linalg.inv(matrix)
        return (inverse + inverse.mT) / 2
    inverse_factor = invert_lower_triangular(np.linalg.cholesky(matrix))
    return inverse_factor.mT @ inverse_factor


def invert_with_log_determinant(matrix: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the inverse and the log determinant of one large positive definite `matrix`, which is overwritten."""
    factorise, invert = lapack.get_lapack_funcs(("potrf", "potri"), (matrix,))
    factor, error_code = factorise(matrix.T, lower=True, overwrite_a=True)
    if error_code:
        raise np.linalg.LinAlgError("The matrix is not positive definite.")
    log_determinant = 2 * np.log(factor.diagonal(), dtype=float).sum()
    lower_triangle = invert(factor, lower=True, overwrite_c=True)[0]
    inverse = lower_triangle + lower_triangle.T
    inverse.flat[:: len(inverse) + 1] /= 2
    return inverse.T if inverse.flags.f_contiguous else inverse, log_determinant


def compute_inverse_cholesky(covariance: np.ndarray) -> np.ndarray:
    """Return the inverse of the lower Cholesky factor of one `covariance`, which is overwritten."""
    return lapack.dtrtri(cholesky(covariance.T, lower=True, overwrite_a=True), lower=True, overwrite_c=True)[0]
