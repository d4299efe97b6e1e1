"""Gaussian process marginals: collapsed for normal noise, and a sum of basis functions for any other family."""

from copula_ppl.marginals.gaussian_process._basis import KernelFeatures, fit_kernel_features
from copula_ppl.marginals.gaussian_process._marginals import GaussianProcess

__all__ = ["GaussianProcess", "KernelFeatures", "fit_kernel_features"]
