"""The joint mode: by proximal solvers for continuous marginals, and by pattern search with atoms or a condition."""

from copula_ppl.prediction.mode._pattern_search import find_mode_by_pattern_search
from copula_ppl.prediction.mode._proximal import SOLVERS, find_continuous_mode

__all__ = ["SOLVERS", "find_continuous_mode", "find_mode_by_pattern_search"]
