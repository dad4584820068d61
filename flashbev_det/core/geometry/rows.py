"""A dataclass of arrays becomes a table by deriving from `Rows`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import numpy as np

AnyRows = TypeVar("AnyRows", bound="Rows")

SHARED = {"shared": True}  # The metadata of a field that belongs to the whole table, and has no rows.


@dataclass(frozen=True)
class Rows:
    """A table's arrays have one row for each item. Indexing it selects the same rows of every array."""

    def __getitem__(self: AnyRows, rows: np.ndarray | slice) -> AnyRows:
        if not isinstance(rows, np.ndarray) or rows.ndim != 1:
            return replace(self, **{name: values[rows] for name, values in self._columns()})
        # On a million rows, `take` is several times faster than indexing, above all with a mask.
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        taken = {name: v[rows] if isinstance(v, Rows) else v.take(rows, 0) for name, v in self._columns()}
        return replace(self, **taken)

    def _columns(self) -> list[tuple[str, Any]]:
        return [(field.name, getattr(self, field.name)) for field in fields(self) if field.metadata != SHARED]

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def __add__(self: AnyRows, other: AnyRows) -> AnyRows:
        """Give the rows of both tables in turn, with the shared fields of this one."""
        return self.joined([self, other])

    @staticmethod
    def joined(tables: Sequence[AnyRows]) -> AnyRows:
        """Give the rows of one or more tables in turn, with the shared fields of the first."""
        columns = {}
        for name, first in tables[0]._columns():
            parts = [getattr(table, name) for table in tables]
            columns[name] = Rows.joined(parts) if isinstance(first, Rows) else np.concatenate(parts)
        return replace(tables[0], **columns)
