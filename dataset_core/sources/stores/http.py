"""HTTP and HTTPS. It sends only GET, which is all that a signed URL allows. A folder is a page of links."""

import base64
import contextlib
import email.message
import email.utils
import html.parser
import http.client
import re
import ssl
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow.fs

from dataset_core.errors import redact
from dataset_core.limits import MIB
from dataset_core.sources.addresses import Address
from dataset_core.sources.retries import Busy, Refused
from dataset_core.sources.stores import handles
from dataset_core.sources.stores.base import FOLDER, SECOND, Bytes, Entry, File, Reader, Store, tag

TIMEOUT_SECONDS = 10  # of silence
WHOLE_BYTES = 64 * MIB  # the largest file to take from a server that cannot send a part of it


def status_error(status: int, retry_after: str = "") -> OSError:
    text = f"the server answered {status} {http.client.responses.get(status, '')}"
    if status in (404, 410):
        return FileNotFoundError(text)
    if status in (401, 403):
        return PermissionError(f"{text}. Check the credentials, and that a signed URL has not expired.")
    if status < 500 and status not in (408, 429):
        return Refused(text)
    error = Busy(text)
    error.seconds = float(retry_after) if retry_after.isdecimal() else 0.0
    return error


class _Redirects(urllib.request.HTTPRedirectHandler):
    """A password goes only to the server that it was given for."""

    def redirect_request(self, req: urllib.request.Request, *arguments: Any) -> Any:
        onward = super().redirect_request(req, *arguments)
        if onward and (onward.type, onward.host) != (req.type, req.host):
            onward.remove_header("Authorization")
        return onward


class _Links(html.parser.HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.targets: list[str] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for name, value in attrs if (tag, name) == ("a", "href") and value]


class _Reader(Reader):
    store: "HttpStore"
    _whole: bytes | None = None  # from a server that ignores ranges

    def gather(self, pieces: Sequence[tuple[int, int]], in_turn: bool = False) -> list[Bytes]:
        first = super().gather(pieces[:1])  # which may turn out to bring all the others
        return first + super().gather(pieces[1:], in_turn)

    def fetch(self, start: int, size: int) -> Bytes:
        if self._whole is None:
            with self.store.get(self.path, range(start, start + size)) as reply:
                self.file.expect(_entry(reply))
                if reply.status != 200:
                    return _part(reply, start, size)
                self._whole = _body(reply)
                self.file.expect(Entry(len(self._whole)))
        return memoryview(self._whole)[start : start + size]

    def check(self) -> None:
        """Each reply has told its version."""

    def close(self) -> None:
        self._whole = None


class _Handler(handles.Handler):
    def get_type_name(self) -> str:
        return "http"

    def get_file_info(self, paths: list[str]) -> list[pyarrow.fs.FileInfo]:
        """Snapshots have recorded these files as having no date."""
        return [pyarrow.fs.FileInfo(path, pyarrow.fs.FileType.Unknown) for path in paths]


class HttpStore(Store):
    """A path is the whole URL."""

    def __init__(self) -> None:
        self.arrow = pyarrow.fs.PyFileSystem(_Handler(self, None))
        secure = urllib.request.HTTPSHandler(context=ssl.create_default_context())  # loads the certificates once
        self._opener = urllib.request.build_opener(secure, _Redirects)

    @contextlib.contextmanager
    def get(self, url: str, part: range | None = None) -> Iterator[Any]:
        address = Address.of(url)
        headers = {"User-Agent": "dataset-service", "Accept-Encoding": "identity"}
        if part:
            headers["Range"] = f"bytes={part[0]}-{part[-1]}"
        if address.user:
            user, _, password = address.user.partition(":")
            pair = urllib.parse.unquote_to_bytes(f"{user}:{password}")
            headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        try:
            try:
                reply = self._opener.open(
                    urllib.request.Request(_quoted(address.name + address.query), headers=headers),
                    timeout=TIMEOUT_SECONDS,
                )
            except urllib.error.HTTPError as error:
                reply = error
            with reply:
                if reply.status not in (200, 206, 416):
                    raise status_error(reply.status, reply.headers.get("Retry-After", ""))
                yield reply
        except (urllib.error.URLError, http.client.HTTPException, ValueError) as error:
            cause = getattr(error, "reason", error)
            kind = Refused if isinstance(cause, ValueError | http.client.InvalidURL) else Busy  # or a bad certificate
            raise kind(redact(f"{type(cause).__name__}: {cause}")) from None

    def stat(self, path: str) -> Entry | None:
        try:
            with self.get(path, range(1)) as reply:
                if reply.status != 416 and _is_index(reply):
                    return FOLDER
                if (entry := _entry(reply)).size is not None:
                    return entry
            with self.get(path) as reply:
                entry = _entry(reply)
                return entry._replace(size=len(_body(reply))) if entry.size is None else entry
        except FileNotFoundError:
            return None

    def entries(self, folder: str, deep: bool) -> Iterator[tuple[str, Entry]]:
        try:
            with self.get(folder) as reply:
                base, page = reply.url.partition("?")[0].rstrip("/") + "/", _body(reply).decode(errors="replace")
        except FileNotFoundError:
            return
        steps = urllib.parse.unquote(base).split("/")[:-1]
        for link in _Links(page).targets:
            target = urllib.parse.urljoin(base, re.split("[?#]", link)[0])
            *above, name = target.removesuffix("/").split("/")
            if list(map(urllib.parse.unquote, above)) == steps:
                yield re.sub("(?i)%3d", "=", name), FOLDER if target.endswith("/") else Entry()

    def reader(self, path: str, file: File) -> Reader:
        return _Reader(self, path, file)

    def make_folder(self, path: str) -> None:
        raise Refused("HTTP can only be read. Save to a disk or a bucket.")


def _quoted(url: str) -> str:
    """Leaves what is quoted already, since a signature covers it as it is."""
    return urllib.parse.quote(url, safe="%/:?#[]@!$&'()*+,;=")


def _is_index(reply: Any) -> bool:
    name = urllib.parse.urlsplit(reply.url).path.rpartition("/")[2]
    return reply.headers.get_content_type() == "text/html" and "." not in name


def _entry(reply: Any) -> Entry:
    headers: email.message.Message = reply.headers
    size = headers.get("Content-Length" if reply.status == 200 else "Content-Range", "").rpartition("/")[2]
    version = 0
    if reply.status != 416:  # its headers are those of an error page
        if etag := headers.get("ETag"):
            version = tag(etag)
        elif date := email.utils.parsedate_tz(headers.get("Last-Modified", "")):
            version = email.utils.mktime_tz(date) * SECOND
    return Entry(int(size) if size.isdecimal() else None, version)


def _part(reply: Any, start: int, size: int) -> bytes:
    sent = reply.headers.get("Content-Range", f"bytes {start}-")
    if reply.status != 206 or not re.match(rf"bytes[ =]{start}-", sent):
        raise Refused(f"the server answered {reply.status} with {sent!r} when asked for bytes from {start}")
    data: bytes = reply.read(size)
    return data


def _body(reply: Any) -> bytes:
    data: bytes = b"" if (reply.length or 0) > WHOLE_BYTES else reply.read(WHOLE_BYTES + 1)
    if len(data) + (reply.length or 0) > WHOLE_BYTES:
        raise Refused(
            f"it has more than {WHOLE_BYTES:,} bytes, and the server ignores requests for a range of them. "
            "Download it, or use a server that answers them."
        )
    if reply.length:
        raise Busy(f"the reply ended {reply.length:,} bytes early")
    return data
