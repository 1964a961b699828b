"""How the hosts of one program meet, compare what they hold and fail together."""

import json
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
from jax._src import distributed

from dataset_client.jax.arguments import check_int
from dataset_client.jax.errors import HostFailedError, HostMismatchError
from dataset_client.launch.rendezvous import gather
from dataset_core import checks
from dataset_core.errors import shortened
from dataset_core.net.security import TLS


def runtime_address() -> str | None:
    """Returns the address that `jax.distributed` joined this process at, or None if it is on its own."""
    return distributed.global_state.coordinator_address  # JAX has no public accessor.


@dataclass(frozen=True, kw_only=True)
class HostGroup:
    """The hosts of one program and the dispatcher at which they meet. One host needs no dispatcher.

    Attributes:
        service: The dispatcher; by default `DATASET_SERVICE_ADDRESS`.
        name: Tells this program from others on the dispatcher; by default its JAX coordinator's address.
        timeout: Seconds to wait for the slowest host.
        index: This host's place in the group; by default its JAX process index.
        size: The number of hosts; by default JAX's process count.
        host: What messages call this host; by default its host name.
        token: The service's shared secret, as for a dataset.
        tls: The service's TLS settings, as for a dataset.
    """

    service: str | None = None
    name: str = field(default_factory=lambda: runtime_address() or "jax")
    timeout: float = 300.0
    index: int = field(default_factory=jax.process_index)
    size: int = field(default_factory=jax.process_count)
    host: str = field(default_factory=socket.gethostname)
    token: str | None = field(default=None, repr=False)
    tls: TLS | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_int("HostGroup size", self.size, 1)
        check_int("HostGroup index", self.index, 0, self.size - 1)
        checks.seconds("HostGroup timeout", self.timeout)

    @property
    def label(self) -> str:
        """This host's index and name: several hosts may run on one machine."""
        return f"host {self.index} ({self.host})"

    def exchange(self, step: str, value: Any, error: Exception | None = None) -> dict[str, Any]:
        """Sends a JSON value, or this host's failure, and returns all values by host label, in index order.

        If any host sent a failure, it raises its own `error` and all others raise `HostFailedError`.
        """
        failure = None if error is None else shortened(f"{type(error).__name__}: {error}")
        payloads = [json.dumps([self.label, value, failure]).encode()]
        try:
            if self.size > 1:
                payloads = gather(
                    f"{self.name}/{step}",
                    payloads[0],
                    index=self.index,
                    size=self.size,
                    service=self.service,
                    timeout=self.timeout,
                    host=self.host,
                    token=self.token,
                    tls=self.tls,
                )
        finally:
            # This host's own failure matters more than a meeting that it may have caused to fail.
            if error is not None:
                raise error
        replies = [json.loads(payload) for payload in payloads]
        if failures := [f"{label}: {failure}" for label, _, failure in replies if failure is not None]:
            raise HostFailedError(f"Stopping, because {step} failed on " + "\nand on ".join(failures))
        return {label: value for label, value, _ in replies}

    @contextmanager
    def reporting(self, step: str) -> Iterator[None]:
        """Guards the work before `exchange(step)`: if it raises, the hosts waiting there learn why."""
        try:
            yield
        except Exception as error:
            self.exchange(step, None, error)


def require_equal(what: str, settings: Mapping[str, Mapping[str, Any]], remedy: str) -> None:
    """Raises `HostMismatchError`, naming the first setting that differs and who holds which value."""
    for key in dict.fromkeys(key for held in settings.values() for key in held):
        holders: dict[str, list[str]] = {}
        for label, held in settings.items():
            holders.setdefault(str(held.get(key, "absent")), []).append(label)
        if len(holders) > 1:
            values = "; ".join(f"{value} on {_some(labels)}" for value, labels in holders.items())
            raise HostMismatchError(f"Hosts disagree on {what}: {key} is {values}. {remedy}")


def _some(labels: Sequence[str], limit: int = 8) -> str:
    return ", ".join(labels[:limit]) + (f" and {len(labels) - limit} more" if len(labels) > limit else "")
