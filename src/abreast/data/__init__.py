"""Files to rows to a token cache."""

from abreast.data.sources import open_dataset, open_table
from abreast.data.store import TokenStore, cached_store
from abreast.data.table import Row, Table, find_column

__all__ = ["Row", "Table", "TokenStore", "cached_store", "find_column", "open_dataset", "open_table"]
