"""A group of rows as a Parquet or an Arrow file."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

FORMATS = ("parquet", "arrow")


def encode(table: pa.Table, file_format: str) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    if file_format == "parquet":
        pq.write_table(table, sink, write_page_checksum=True)
    else:
        with pa.ipc.new_file(sink, table.schema, options=pa.ipc.IpcWriteOptions(allow_64bit=True)) as writer:
            writer.write_table(table)
    return sink.getvalue()


def expanded_bytes(handle: pa.NativeFile) -> int:
    """A Parquet file's size without compression."""
    metadata = pq.read_metadata(handle)
    return sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))


def read(handle: pa.NativeFile, file_format: str, names: list[str], batch_rows: int) -> Iterator[pa.RecordBatch]:
    if file_format == "parquet":
        reader = pq.ParquetFile(handle, page_checksum_verification=True)
        yield from reader.iter_batches(batch_rows, columns=names, use_threads=False)
    else:
        table = pa.ipc.open_file(handle).read_all().select(names)
        table.validate(full=True)  # the format has no checksums, and bad offsets would crash whoever follows them
        yield from table.to_batches()
