"""Writes rows in each format, with nothing but the standard library, NumPy and pyarrow."""

import io
import json
import struct
import tarfile

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import dataset_client as dc


def rows_of(pipeline):
    return [row for batch in pipeline.batch(4096).iterate(batch_format="arrow") for row in batch.to_pylist()]


def schema_of(pipeline):
    schema = next(pipeline.batch(1).iterate(batch_format="arrow")).schema
    return {field.name: field.type for field in schema}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def compress(content, codec):
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, codec) as stream:
        stream.write(content)
    return sink.getvalue().to_pybytes()


def varint(number):
    number &= 2**64 - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return bytes([number << 3 | 2]) + varint(len(content)) + content


def feature(values):
    values = values if isinstance(values, list) else [values]
    if values and isinstance(values[0], bytes):
        return field(1, b"".join(field(1, value) for value in values))
    if values and isinstance(values[0], float):
        return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
    return field(3, field(1, b"".join(map(varint, values))) if values else b"")


def example(row, encode=feature):
    return field(1, b"".join(field(1, field(1, key.encode()) + field(2, encode(row[key]))) for key in row))


def tfrecord(records):
    def checked(content):
        crc = google_crc32c.value(content)
        return content + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    return b"".join(checked(struct.pack("<Q", len(record))) + checked(record) for record in records)


def tar(members):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return sink.getvalue()


def arrow(table, new=pa.ipc.new_stream, rows=7, **options):
    sink = pa.BufferOutputStream()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return sink.getvalue().to_pybytes()


def saved(save, value):
    sink = io.BytesIO()
    save(sink, value)
    return sink.getvalue()


def _table(ids):
    return pa.table({"id": pa.array(ids, pa.int64())})


#: For each format: its reader, the column that holds the ids, and the bytes of a file with these ids.
FORMATS = {
    "csv": (dc.read_csv, "id", lambda ids: ("id,note\n" + "".join(f'{i},"a\nb"\n' for i in ids)).encode()),
    "jsonl": (dc.read_json, "id", lambda ids: "".join(json.dumps({"id": i}) + "\n" for i in ids).encode()),
    "txt": (dc.read_text, "text", lambda ids: "".join(f"{i}\n" for i in ids).encode()),
    "tfrecord": (dc.read_tfrecord, "id", lambda ids: tfrecord(example({"id": i}) for i in ids)),
    "tar": (dc.read_webdataset, "cls", lambda ids: tar((f"{i}.cls", b"%d" % i) for i in ids)),
    "arrow": (dc.read_arrow, "id", lambda ids: arrow(_table(ids))),
    "feather": (dc.read_arrow, "id", lambda ids: arrow(_table(ids), pa.ipc.new_file, compression="lz4")),
    "parquet": (dc.read_parquet, "id", lambda ids: saved(lambda to, t: pq.write_table(t, to, 9), _table(ids))),
    "npy": (dc.read_numpy, "data", lambda ids: saved(np.save, np.array(ids, np.int64))),
}


def write_format(folder, suffix, sizes):
    """Files of these sizes, whose ids count through all of them. Returns the reader, the id column and its values."""
    read, key, encode = FORMATS[suffix]
    for number, size in enumerate(sizes):
        start = sum(sizes[:number])
        write(folder / f"{number:03}.{suffix}", encode(range(start, start + size)))
    return read, key, [str(i) if key == "text" else i for i in range(sum(sizes))]
