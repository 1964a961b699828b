"""The stored form of a plan: a JSON header that a worker can read, and parts that only executors open.

Large arrays are parts of their own, so that all processes of a worker can use one mapping of them.
Releases before 0.3 stored a bare pickle.
"""

import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dataset_core.errors import ShippingError

FORMAT_VERSION = 1
_MAGIC = b"plan"
_START = struct.Struct("<4sII")  # the magic, the version and the header's length
_ALIGNMENT = 64

Bytes = bytes | memoryview


@dataclass(frozen=True, repr=False)
class Parcel:
    pickle: Bytes
    modules: Bytes = b""  # the user's own, as `own_modules` packs them
    buffers: Sequence[Bytes] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    libraries: Sequence[str] = ()  # that loading it will import
    numpy: str = ""  # the version that it was built with

    def to_bytes(self) -> bytes:
        parts = [self.pickle, self.modules, *self.buffers]
        fields = {"env": dict(self.env), "libraries": self.libraries, "numpy": self.numpy}
        header = json.dumps({**fields, "sizes": list(map(len, parts))}).encode()
        parts.insert(0, _START.pack(_MAGIC, FORMAT_VERSION, len(header)) + header)
        return b"".join(piece for part in parts for piece in (part, bytes(-len(part) % _ALIGNMENT)))

    @classmethod
    def of(cls, data: Bytes) -> "Parcel":
        """Its parts are views of `data`."""
        view = memoryview(data)
        if view[: len(_MAGIC)] != _MAGIC:
            return cls(view)
        try:
            _, version, length = _START.unpack_from(view)
            if version != FORMAT_VERSION:
                raise ValueError(f"it has format version {version}, and this release reads {FORMAT_VERSION}")
            stop = _START.size + length
            header, parts = json.loads(bytes(view[_START.size : stop])), []
            for size in header.pop("sizes"):
                start = stop + -stop % _ALIGNMENT
                parts.append(view[start : (stop := start + size)])
            return cls(parts[0], parts[1], parts[2:], **header)
        except (struct.error, LookupError, TypeError, ValueError) as error:
            raise ShippingError(f"the worker cannot read the stored pipeline: {error}. Register it again.") from None
