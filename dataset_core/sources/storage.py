"""Which filesystem a path is on: one of pyarrow's, or any of fsspec's."""

import functools
import os
from typing import Any

import pyarrow.fs

from dataset_core.errors import SourceError

_LOCAL = pyarrow.fs.LocalFileSystem()
_NATIVE_SCHEMES = ("s3", "gs", "gcs", "hdfs", "viewfs", "abfs", "abfss")


def checked(filesystem: Any) -> Any:
    if not (filesystem is None or isinstance(filesystem, pyarrow.fs.FileSystem) or hasattr(filesystem, "cat_file")):
        raise TypeError(f"filesystem must be a pyarrow.fs or fsspec filesystem, got {filesystem!r}")
    return filesystem


def locate(file: str, filesystem: Any) -> tuple[pyarrow.fs.FileSystem, str]:
    """The filesystem and the path within it. What follows a URI's bucket is taken as it is written."""
    scheme, is_uri, rest = file.partition("://")
    if isinstance(filesystem, pyarrow.fs.FileSystem):
        return filesystem, rest if is_uri else file
    if filesystem is not None:
        return pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(filesystem)), filesystem._strip_protocol(file)
    if not is_uri or scheme == "file":
        return _LOCAL, rest if is_uri else file
    if scheme not in _NATIVE_SCHEMES:
        return locate(file, _from_fsspec(file))
    bucket, _, path = rest.partition("/")
    native, root = _connect(f"{scheme}://{bucket}", os.getpid())
    return native, f"{root.rstrip('/')}/{path}"


@functools.lru_cache(16)
def _connect(root: str, process: int) -> tuple[pyarrow.fs.FileSystem, str]:
    """Making a client looks up credentials and the bucket's region, so it is done once in a process."""
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if endpoint and root.startswith("s3://"):  # Amazon must not be asked for the region of another server's bucket
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
        return pyarrow.fs.S3FileSystem(endpoint_override=endpoint, region=region), root.removeprefix("s3://")
    return pyarrow.fs.FileSystem.from_uri(root)  # type: ignore[no-any-return]


def _from_fsspec(uri: str) -> Any:
    try:
        import fsspec

        return fsspec.core.url_to_fs(uri)[0]
    except (ImportError, ValueError) as error:
        raise SourceError(
            f"cannot open {uri}: {error}. Install fsspec and its package for this scheme on every worker."
        ) from error
