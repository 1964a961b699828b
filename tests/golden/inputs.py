"""The files that the golden pipelines read. They are the same on every machine, in their bytes and their dates.

Parquet's bytes depend on its writer, so those files are stored.
"""

import io
import os
import shutil
import struct
import tarfile
from pathlib import Path

import numpy as np

GOLDEN = Path(__file__).parent
TINY_FILES = 2100
#: Stored plans hold this many characters of path, so that another folder can be put in its place.
FOLDER_LENGTH = 200
_TINY_IDS = struct.pack("<2q", 0x1122334455667788, 0x2233445566778899)


def write_inputs(parent):
    """Returns the folder that it made in `parent`."""
    folder = Path(f"{parent.resolve()}/".ljust(FOLDER_LENGTH, "_"))
    for name in ("data", "groups", "large"):
        shutil.copytree(GOLDEN / name, folder / name)
    for name in ("csv", "json", "text", "tar", "npy", "files", "tiny-json", "tiny-parquet"):
        (folder / name).mkdir()
    for number, rows in enumerate([range(900), range(900, 1100), range(1100, 2000)]):
        (folder / f"csv/{number}.csv").write_text("id,x\n" + "".join(f"{i},{i % 7}.5\n" for i in rows))
        (folder / f"json/{number}.jsonl").write_bytes(_json_lines(rows))
        (folder / f"text/{number}.txt").write_text("".join(f"line {i}\n" for i in rows))
        _write_tar(folder / f"tar/{number}.tar", rows[:60])
        header = f"{{'descr': '<i8', 'fortran_order': False, 'shape': ({len(rows)},), }}".ljust(117) + "\n"
        content = b"\x93NUMPY\x01\x00\x76\x00" + header.encode() + np.array(rows, "<i8").tobytes()
        (folder / f"npy/{number}.npy").write_bytes(content)
    for number in range(50):
        (folder / f"files/{number:02}.bin").write_bytes(b"%d" % number)
    template = (GOLDEN / "tiny.parquet").read_bytes()
    for n in range(TINY_FILES):
        (folder / f"tiny-json/{n:04}.jsonl").write_bytes(_json_lines(range(3 * n, 3 * n + 1 + n % 3)))
        content = template.replace(_TINY_IDS, struct.pack("<2q", 2 * n, 2 * n + 1))
        (folder / f"tiny-parquet/{n:04}.parquet").write_bytes(content)
    for file in folder.glob("*/*"):
        os.utime(file, (1e9, 1e9))
    return folder


def _json_lines(ids):
    return b"".join(b'{"id": %d}\n' % i for i in ids)


def _write_tar(path, ids):
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for i in ids:
            member = tarfile.TarInfo(f"{i:04}.cls")
            member.size = len(content := b"%d" % i)
            archive.addfile(member, io.BytesIO(content))
