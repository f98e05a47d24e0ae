"""Parquet tables that carry their kind and format version."""

import io
import json
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from histoaudit.core.errors import InputError
from histoaudit.core.store import FORMAT, Store, check_format

if TYPE_CHECKING:
    import pandas as pd

METADATA_KEY = b"histoaudit"


def describe(kind: str, **facts: Any) -> dict[bytes, bytes]:
    return {METADATA_KEY: json.dumps({"format": FORMAT, "kind": kind, **facts}).encode()}


def encode_table(frame: pd.DataFrame, kind: str, **facts: Any) -> bytes:
    table = pa.Table.from_pandas(frame, preserve_index=False).combine_chunks()
    buffer = io.BytesIO()
    pq.write_table(table.replace_schema_metadata(describe(kind, **facts)), buffer, compression="zstd")
    return buffer.getvalue()


def put_table(store: Store, frame: pd.DataFrame, kind: str, slide: str | None = None, **facts: Any) -> str:
    return store.put(encode_table(frame, kind, **facts), "parquet", slide)


def get_table_and_facts(store: Store, key: str, kind: str) -> tuple[pd.DataFrame, dict[str, Any]]:
    facts: dict[str, Any] = {}
    if key.endswith(".parquet"):
        file = pq.ParquetFile(pa.BufferReader(store.get(key)))
        facts = json.loads((file.schema_arrow.metadata or {}).get(METADATA_KEY, b"{}"))
    if facts.get("kind") != kind:
        raise InputError(f"{key}: is not a table of kind '{kind}'.", "wrong_kind")
    check_format(facts["format"], key)
    return file.read(use_threads=False).to_pandas(), facts


def get_table(store: Store, key: str, kind: str) -> pd.DataFrame:
    return get_table_and_facts(store, key, kind)[0]
