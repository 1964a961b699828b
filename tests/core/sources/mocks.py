"""Drives the mocks of servers.py in a process of their own, since some calls of pyarrow wait with the GIL held."""

import contextlib
import pickle
import subprocess
import sys
from pathlib import Path

import pyarrow.fs


@contextlib.contextmanager
def mock_process():
    command = [sys.executable, "-P", Path(__file__).with_name("servers.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process


class Mock:
    """A new, empty store of this kind: S3, Gcs or Web. It takes the place of the process's last one."""

    def __init__(self, process, kind):
        self._process, self.kind = process, kind
        self.host = self._call("start", kind)

    def _call(self, *message):
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def __getattr__(self, name):
        return self._call("__getattribute__", name)

    def set(self, **settings):
        for setting in settings.items():
            self._call("__setattr__", *setting)

    def put(self, name, content):
        self._call("put", name, content.encode() if isinstance(content, str) else content)

    def upload(self, folder, prefix):
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())

    def place(self, path):
        """The path and the filesystem to give a reader."""
        if self.kind == "Web":
            return f"http://{self.host}/{path}", None
        server = {"scheme": "http", "endpoint_override": self.host}
        if self.kind == "Gcs":
            return f"bucket/{path}", pyarrow.fs.GcsFileSystem(anonymous=True, **server)
        return f"bucket/{path}", pyarrow.fs.S3FileSystem(access_key="a", secret_key="b", region="us-east-1", **server)

    def read(self, reader, path, **options):
        place, filesystem = self.place(path)
        return reader(place, filesystem=filesystem, **options)
