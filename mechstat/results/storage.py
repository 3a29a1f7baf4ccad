"""Tables as strict JSON, which has no NaN or infinity of its own, with their dtypes."""

import math
from typing import Any

import pandas as pd


def pack(table: pd.DataFrame) -> list[dict[str, Any]]:
    return [_pack_column(str(name), table[name]) for name in table]


def unpack(columns: list[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame({column["name"]: _unpack_column(column["type"], column["values"]) for column in columns})


def _pack_column(name: str, column: pd.Series) -> dict[str, Any]:
    if pd.api.types.is_float_dtype(column):
        return {"name": name, "type": "float", "values": [x if math.isfinite(x) else str(x) for x in column]}
    kind = "integer" if pd.api.types.is_integer_dtype(column) else "other"
    return {"name": name, "type": kind, "values": [None if pd.isna(x) else x for x in column.tolist()]}


def _unpack_column(kind: str, values: list[Any]) -> pd.Series:
    if kind == "float":
        return pd.Series([float(value) for value in values], dtype="float64")
    if kind == "integer":
        return pd.Series(values, dtype="Int64" if None in values else "int64")
    return pd.Series(values)
