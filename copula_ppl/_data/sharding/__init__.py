"""Training tables whose rows are divided among the processes of a mesh."""

from copula_ppl._data.sharding._shard import LocalTables, Shard

__all__ = ["LocalTables", "Shard"]
