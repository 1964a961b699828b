"""Which store a path is in."""

import functools
import os
from typing import Any

import pyarrow as pa
import pyarrow.fs

from dataset_core.errors import SourceError, redact
from dataset_core.sources.addresses import Address
from dataset_core.sources.stores.base import Store
from dataset_core.sources.stores.local import LocalStore
from dataset_core.sources.stores.native import ArrowStore

LOCAL = LocalStore()
_NATIVE_SCHEMES = ("s3", "gs", "gcs", "hdfs", "viewfs", "abfs", "abfss")


def checked(filesystem: Any) -> Any:
    if not (filesystem is None or isinstance(filesystem, pyarrow.fs.FileSystem) or hasattr(filesystem, "cat_file")):
        raise TypeError(f"filesystem must be a pyarrow.fs or fsspec filesystem, got {redact(repr(filesystem))}")
    return filesystem


def resolve(address: Address, filesystem: Any) -> tuple[Store, str]:
    """The store and the path within it. What follows a URI's bucket is taken as it is written."""
    scheme, is_uri, rest = address.name.partition("://")
    if filesystem is not None:
        store, root = _adopt(_Given(filesystem), os.getpid())
        if isinstance(filesystem, pyarrow.fs.FileSystem):
            path = rest if is_uri else address.name
            return store, root + path.lstrip("/") if root else path
        return store, filesystem._strip_protocol(address.url)
    if not is_uri or scheme == "file":
        return LOCAL, rest if is_uri else address.name
    if scheme.lower() in ("http", "https"):
        return _http(), address.url
    if scheme not in _NATIVE_SCHEMES:
        return resolve(address, _from_fsspec(address))
    bucket, _, path = rest.partition("/")
    store, root = _connect(address._replace(name=f"{scheme}://{bucket}"), os.getpid())
    return store, f"{root.rstrip('/')}/{path}"


class _Given:
    """A filesystem as the key of a cache. pyarrow's have no hash."""

    def __init__(self, filesystem: Any) -> None:
        self.filesystem = filesystem

    def __hash__(self) -> int:
        return id(self.filesystem)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Given) and other.filesystem is self.filesystem


@functools.lru_cache(64)
def _adopt(given: _Given, process: int) -> tuple[Store, str]:
    """The store under any wrappers, and what they put before a path."""
    filesystem, root = given.filesystem, ""
    while isinstance(filesystem, pyarrow.fs.SubTreeFileSystem):
        filesystem, root = filesystem.base_fs, filesystem.base_path + root.lstrip("/")
    if isinstance(filesystem, pyarrow.fs.PyFileSystem) and type(filesystem.handler) is pyarrow.fs.FSSpecHandler:
        filesystem = filesystem.handler.fs
    if isinstance(filesystem, pyarrow.fs.FileSystem):
        return LOCAL if isinstance(filesystem, pyarrow.fs.LocalFileSystem) else ArrowStore(filesystem), root
    from dataset_core.sources.stores.wrapped import FsspecStore

    return FsspecStore(filesystem), root


@functools.cache
def _http() -> Store:
    from dataset_core.sources.stores.http import HttpStore

    return HttpStore()


@functools.lru_cache(16)
def _connect(bucket: Address, process: int) -> tuple[Store, str]:
    """Making a client looks up credentials and the bucket's region, so it is done once in a process."""
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if endpoint and bucket.name.startswith("s3://") and "endpoint_override=" not in bucket.query:
        # Amazon must not be asked for the region of another server's bucket.
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
        bucket = bucket.with_defaults(endpoint_override=endpoint, region=region)
    try:
        filesystem, root = pyarrow.fs.FileSystem.from_uri(bucket.url)
    except (OSError, pa.ArrowException) as error:
        kind = OSError if isinstance(error, OSError) else SourceError
        raise kind(f"cannot connect to {bucket.name}: {redact(str(error), whole_queries=True)}") from None
    return ArrowStore(filesystem), root


def _from_fsspec(address: Address) -> Any:
    try:
        import fsspec

        return fsspec.core.url_to_fs(address.url)[0]
    except Exception as error:
        missing = isinstance(error, ImportError | ValueError)
        advice = " Install fsspec and its package for this scheme on every worker." * missing
        raise SourceError(f"cannot open {address.name}: {redact(str(error), whole_queries=True)}.{advice}") from None
