"""The shared token and TLS."""

import contextlib
import hmac
import os
import secrets
import ssl
import tempfile
from dataclasses import dataclass
from pathlib import Path

import grpc

from dataset_core import checks, limits
from dataset_core.errors import AuthenticationError
from dataset_core.net import addresses

REFUSAL = (
    "the token is missing or wrong. Give every process the same DATASET_SERVICE_TOKEN; by default each "
    "user of each machine has their own, in ~/.config/dataset-service/token"
)


def resolve_token(token: str | None) -> str:
    """The argument, else DATASET_SERVICE_TOKEN, else the token file, which is made on first use."""
    if token is None:
        token = os.environ.get("DATASET_SERVICE_TOKEN") or _token_from_file()
    if not isinstance(token, str):  # the message must not show the value
        raise TypeError(f"the token must be a string, got {type(token).__name__}")
    token = token.strip()
    if not (token.isascii() and token.isprintable() and 0 < len(token) <= limits.TOKEN_BYTES):
        raise ValueError(f"the token must be 1 to {limits.TOKEN_BYTES} printable ASCII characters")
    return token


def _token_from_file() -> str:
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    path = Path(os.environ.get("DATASET_SERVICE_TOKEN_FILE") or config / "dataset-service" / "token")
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Linked into place whole, so that processes starting together agree on one token.
            with (
                tempfile.NamedTemporaryFile("w", dir=path.parent) as draft,
                contextlib.suppress(FileExistsError),
            ):
                draft.write(secrets.token_urlsafe(32))
                draft.flush()
                os.link(draft.name, path)
        return path.read_text()
    except OSError as error:
        raise AuthenticationError(f"cannot use the token file {path}: {error}. Set DATASET_SERVICE_TOKEN.") from error


def token_matches(given: str, token: str) -> bool:
    return hmac.compare_digest(given.encode(), token.encode())


@dataclass(frozen=True)
class TLS:
    """Paths of PEM files. A server needs `cert` and `key`; so does a client of a `mutual` server.

    `ca` verifies the other side, and defaults to the system's authorities. `server_name` is the name to
    expect in servers' certificates where it is not the address that they are reached at.
    """

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    server_name: str | None = None
    mutual: bool = False

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise ValueError("TLS needs both cert and key, or neither")
        if self.mutual and self.ca is None:
            raise ValueError("mutual TLS needs ca, to verify clients against")
        if self.server_name is not None:
            checks.text("server_name", self.server_name)
        try:
            self.context(server=False)
        except OSError as error:
            raise ValueError(f"cannot load ca={self.ca}, cert={self.cert}, key={self.key}: {error}") from error

    def context(self, *, server: bool) -> ssl.SSLContext:
        purpose = ssl.Purpose.CLIENT_AUTH if server else ssl.Purpose.SERVER_AUTH
        context = ssl.create_default_context(purpose, cafile=self.ca)
        # As gRPC does, whatever the version of Python: any certificate in `ca` is trusted, a root or not.
        context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
        if self.cert is not None:
            context.load_cert_chain(self.cert, self.key)
        if server and self.mutual:
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(_read(self.ca) or _system_authorities(), _read(self.key), _read(self.cert))

    def server_credentials(self) -> grpc.ServerCredentials:
        key, cert = _read(self.key), _read(self.cert)
        if key is None or cert is None:
            raise ValueError("a server needs a TLS cert and key")
        return grpc.ssl_server_credentials([(key, cert)], _read(self.ca) if self.mutual else None, self.mutual)


def _read(path: str | os.PathLike[str] | None) -> bytes | None:
    return None if path is None else Path(path).read_bytes()


def _system_authorities() -> bytes:
    """Those that `ssl` trusts. Left to itself, gRPC would trust the list that it was built with."""
    paths = ssl.get_default_verify_paths()
    files = [paths.cafile, *(Path(paths.capath).glob("????????.[0-9]") if paths.capath else ())]
    stored = ssl.create_default_context().get_ca_certs(binary_form=True) if os.name == "nt" else []
    found = [_read(file) for file in files if file and os.path.isfile(file) and os.access(file, os.R_OK)]
    if roots := b"\n".join(filter(None, [*found, *(ssl.DER_cert_to_PEM_cert(each).encode() for each in stored)])):
        return roots
    raise ValueError("this system has no certificate authorities. Install them, or pass ca= (--tls-ca).")


def check_exposure(host: str, tls: TLS | None, plaintext: bool) -> None:
    if not (addresses.is_loopback(host) or tls or plaintext):
        raise ValueError(
            f"listening on {host} would send the token and the data unencrypted. Set up TLS (--tls-cert, "
            "--tls-key), or pass --plaintext on a network that you trust."
        )
