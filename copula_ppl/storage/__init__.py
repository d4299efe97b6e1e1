"""Fitted models in netCDF files. Any layer may import this package, and it imports only `_runtime`."""

from copula_ppl.storage._persistence import PROBE_ROW_COUNT, Savable, load
from copula_ppl.storage._plain_values import decode_plain_value, encode_plain_value
from copula_ppl.storage._redaction import Redactor, RemovedRows, raise_rows_needed
from copula_ppl.storage._registry import register_state

__all__ = [
    "PROBE_ROW_COUNT",
    "Redactor",
    "RemovedRows",
    "Savable",
    "decode_plain_value",
    "encode_plain_value",
    "load",
    "raise_rows_needed",
    "register_state",
]
