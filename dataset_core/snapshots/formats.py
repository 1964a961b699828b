"""A group of rows as a Parquet, an Arrow or a JSON Lines file."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from dataset_core.snapshots import json_lines

FORMATS = ("parquet", "arrow", "jsonl")


def check(schema: pa.Schema, file_format: str) -> None:
    """Refuses a column that the format cannot hold."""
    for field in schema if file_format == "jsonl" else ():
        json_lines.written_type(field)


def encode(table: pa.Table, file_format: str) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    if file_format == "parquet":
        pq.write_table(table, sink, write_page_checksum=True)
    elif file_format == "jsonl":
        sink.write(json_lines.encode(table))
    else:
        with pa.ipc.new_file(sink, table.schema, options=pa.ipc.IpcWriteOptions(allow_64bit=True)) as writer:
            writer.write_table(table)
    return sink.getvalue()


def expanded_bytes(handle: pa.NativeFile) -> int:
    """A Parquet file's size without compression."""
    metadata = pq.read_metadata(handle)
    return sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))


def read(handle: pa.NativeFile, file_format: str, schema: pa.Schema, batch_rows: int) -> Iterator[pa.RecordBatch]:
    if file_format == "parquet":
        reader = pq.ParquetFile(handle, page_checksum_verification=True)
        yield from reader.iter_batches(batch_rows, columns=schema.names, use_threads=False)
    elif file_format == "jsonl":
        yield from json_lines.read(handle.read(), schema, batch_rows)
    else:
        table = pa.ipc.open_file(handle).read_all().select(schema.names)
        table.validate(full=True)  # the format has no checksums, and bad offsets would crash whoever follows them
        yield from table.to_batches()
