"""Related time series: marginals and a graph with state, paths, and backtests."""

from copula_ppl.forecasting._backtest import backtest
from copula_ppl.forecasting._forecaster import Forecaster
from copula_ppl.forecasting._timeline import read_time_index

__all__ = ["Forecaster", "backtest", "read_time_index"]
