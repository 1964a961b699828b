"""The base of formats that are read from the start, perhaps through a decompressor, and not counted beforehand."""

import abc
import contextlib
import io
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, cast

import pyarrow as pa
from isal import igzip, isal_zlib

from dataset_core.errors import SourceError
from dataset_core.limits import MIB
from dataset_core.sources import files
from dataset_core.sources.base import Listing, Source, Split
from dataset_core.sources.files import File, FileSet

CHUNK_BYTES = 4 * MIB
RANGE_BYTES = 32 * MIB
LEAST_SAMPLE_BYTES = MIB // 8

SUFFIXES = {".gz": "gzip", ".gzip": "gzip", ".tgz": "gzip", ".zlib": "zlib", ".bz2": "bz2", ".xz": "xz"}
SUFFIXES |= {".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
_DAMAGE = ("inflate", "decompress", "compressed stream")  # Arrow reports these as OSError, like a lost connection


class _Content(io.RawIOBase):
    """A file's bytes from `start` on, decompressed and in UTF-8. If `quick`, ISA-L inflates, not Arrow's zlib."""

    def __init__(self, handle: pa.NativeFile, start: int, codec: str | None, encoding: str, quick: bool) -> None:
        self._handle, self._position, self.codec, self._encoding = handle, start, codec, encoding
        self._failures: tuple[type[Exception], ...] = (OSError,)
        handle.seek(start)
        stream = handle
        if codec == "xz":
            import lzma  # Arrow lacks it

            stream = pa.PythonFile(lzma.LZMAFile(handle), "r")  # noqa: SIM115
            self._failures = (OSError, lzma.LZMAError, EOFError)
        elif codec == "gzip" and quick:
            stream = igzip.IGzipFile(fileobj=handle, mode="rb")
            stream = stream if encoding == "utf-8" else pa.PythonFile(stream, "r")  # which copies each byte once more
            self._failures = (OSError, cast(type[Exception], isal_zlib.error), EOFError)
        elif codec:
            stream = pa.CompressedInputStream(handle, "gzip" if codec == "zlib" else codec)
        self._stream = pa.transcoding_input_stream(stream, encoding, "utf-8")

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self._stream.readinto(buffer)
        except UnicodeError as error:
            raise pa.ArrowInvalid(f"it is not {self._encoding} text ({error}); pass its encoding=") from error
        except self._failures as error:
            damaged = isinstance(error, igzip.BadGzipFile) or any(sign in str(error).lower() for sign in _DAMAGE)
            if isinstance(error, OSError) and not damaged:
                raise
            raise pa.ArrowInvalid(
                f"it is truncated, corrupt, or not {self.codec} (then pass compression=): {error}"
            ) from error
        self._position += count
        return count

    def stored_bytes(self, content_bytes: int) -> float:
        """About how much of the file this much of its content takes."""
        return float(content_bytes * self._handle.tell() / max(1, self._position))


@dataclass(frozen=True)
class Opened:
    stream: io.BufferedReader
    split: Split
    chunk_bytes: int  # about how much of the content goes into a batch
    stop: float = math.inf  # records that start at this byte or later belong to the next split


class _Sample(NamedTuple):
    batch: pa.RecordBatch | None
    stored_bytes: float


@dataclass(frozen=True, eq=False)
class StreamSource(Source):
    """Subclasses cut a stream into `records`, `learn` the schema from samples of them, and `decode` them."""

    counted = False
    suffixes: ClassVar[tuple[str, ...]] = ()

    paths: FileSet
    compression: str | None = "infer"
    columns: tuple[str, ...] | None = None
    declared: Mapping[str, pa.DataType] = field(default_factory=dict)
    encoding: str = "utf-8"

    @abc.abstractmethod
    def records(self, opened: Opened) -> Iterator[pa.RecordBatch]:
        """A row for each record, with no more parsing than it takes to tell them apart."""

    @abc.abstractmethod
    def learn(self, samples: dict[str, pa.RecordBatch]) -> pa.Schema:
        """The dataset's schema, from the first records of some files."""

    @property
    def cuttable(self) -> bool:
        """Whether `records` can start at any byte of an uncompressed file."""
        return False

    def cuts(self, file: File) -> bool:
        """Whether it can in this large file, given that the format is `cuttable`."""
        return True

    def options(self) -> dict[str, object]:
        """Those that change the rows. Checkpoints hold a hash of them, so a new one is left out at its default."""
        return {name: value for name, value in vars(self).items() if name not in ("paths", "columns", "declared")}

    def is_data(self, name: str) -> bool:
        return files.data_files(*self.suffixes)(name)

    def files(self) -> list[str]:
        return [file.name for file in self._find()]

    def inspect(self) -> Listing:
        found = self._find()
        filled = [file for file in found if file.size]
        samples = self._sample(files.spread(filled))
        if not any(sample.batch for sample in samples.values()):
            samples = self._sample(filled)
        batches = {file.name: sample.batch for file, sample in samples.items() if sample.batch is not None}
        if not batches:
            raise SourceError(f"{found[0].name} is empty, and no other file has rows, so the columns are unknown")
        density = sum(map(len, batches.values())) / max(1.0, sum(each.stored_bytes for each in samples.values()))
        parts = {file: round(file.size / RANGE_BYTES) for file in filled if self.cuttable and not self._codec(file)}
        large = [file for file, count in parts.items() if count > 1]
        cut = set(itertools.compress(large, files.inspect_each(large, self.cuts)))
        splits = []
        for file in filled:
            sample = samples.get(file)
            rows_per_byte = len(sample.batch) / sample.stored_bytes if sample and sample.batch else density
            ranges = parts[file] if file in cut else 1
            edges = [file.size * i // ranges for i in range(ranges)]
            rows = max(1, round(rows_per_byte * file.size / ranges))
            for start, stop in itertools.pairwise([*edges, math.inf]):
                size = 0 if self._codec(file) else file.size // ranges
                splits.append(Split(rows, file.name, (file, stop), first_byte=int(start), size=size))
        # The estimates shape a shuffle's windows, so a checkpoint depends on them too.
        fingerprint = self.paths.identify(found, sum(split.rows for split in splits), self.options())
        largest = max(file.size * (8 if self._codec(file) else 1) for file in filled)
        schema, held = self.learn(batches), 3 * min(largest, CHUNK_BYTES)
        contents, stamps = self.paths.contents(found), [repr(self.options())] * len(found)
        return Listing(schema, splits, fingerprint, held, contents, found, stamps, density=density)

    def read(self, split: Split, schema: pa.Schema, batch_rows: int) -> Iterator[pa.RecordBatch]:
        file, stop = split.locator
        with self._open(file, max(0, split.first_byte - 1), quick=True) as content:
            size = CHUNK_BYTES if content.codec else min(CHUNK_BYTES, file.size)
            yield from self.records(Opened(io.BufferedReader(content, files.SMALL_FILE_BYTES), split, size, stop))

    def _find(self) -> list[File]:
        return self.paths.find(self.is_data)

    def _codec(self, file: File) -> str | None:
        if self.compression != "infer":
            return self.compression
        return SUFFIXES.get("." + file.name.rpartition(".")[2].lower())

    @contextlib.contextmanager
    def _open(self, file: File, start: int, *, quick: bool) -> Iterator[_Content]:
        with self.paths.open(file) as handle:
            yield _Content(handle, start, self._codec(file), self.encoding, quick)

    def _sample(self, chosen: list[File]) -> dict[File, _Sample]:
        size = max(LEAST_SAMPLE_BYTES, CHUNK_BYTES // max(1, len(chosen)))

        def sample(file: File) -> _Sample:
            # Checkpoints hold the estimates, which depend on how far ahead the decompressor reads.
            with self._open(file, 0, quick=False) as content:
                stream: io.BufferedReader = io.BufferedReader(content)
                batch = None
                for batch in self.records(Opened(stream, Split(1, file.name), size)):
                    if len(batch):
                        break
                return _Sample(batch, content.stored_bytes(stream.tell()))

        return dict(zip(chosen, files.inspect_each(chosen, sample), strict=True))
