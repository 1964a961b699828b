"""Network namespaces joined by a link with a delay. It needs Linux, `unshare`, `nsenter`, `ip` and /dev/net/tun.

The link is a process that passes IP packets between TUN devices, so it works without the kernel's netem. TCP
runs from end to end, and its handshakes and acknowledgements feel the delay.
"""

import contextlib
import fcntl
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

MTU = 65_000  # large packets keep the relay's own cost low
_TUNSETIFF = 0x400454CA
_TUN_WITHOUT_HEADER = 0x1001
_HOST_BYTE = 19  # the last of an IPv4 packet's destination


class Host(NamedTuple):
    address: str
    prefix: list[str]  # of a command that is to run there


@contextlib.contextmanager
def network(hosts: int, delay: float) -> Iterator[list[Host]]:
    """The first host is the caller's own namespace, which must be a new one. `delay` applies each way."""
    with contextlib.ExitStack() as stack:
        made, devices = [], []
        for number in range(1, hosts + 1):
            name, host = f"link{number}", Host(f"10.9.0.{number}", [])
            devices.append(os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK))
            stack.callback(os.close, devices[-1])
            fcntl.ioctl(devices[-1], _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADER))
            if made:
                hold = ["unshare", "--net", "sh", "-c", "echo; read _"]
                holder = stack.enter_context(subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
                assert holder.stdout is not None
                holder.stdout.readline()
                _ip(host, f"link set {name} netns {holder.pid}")
                host.prefix.extend(["nsenter", f"--net=/proc/{holder.pid}/ns/net"])
            _ip(host, f"address add {host.address}/24 dev {name}")
            _ip(host, f"link set {name} mtu {MTU} txqueuelen 10000 up")
            _ip(host, "link set lo up")
            made.append(host)
        line = [sys.executable, "-m", "benchmarks.scale.network", str(delay), *map(str, devices)]
        relay = stack.enter_context(subprocess.Popen(line, pass_fds=devices))
        stack.callback(relay.kill)
        yield made


def _ip(host: Host, line: str) -> None:
    subprocess.run([*host.prefix, "ip", *line.split()], check=True)


def _relay(delay: float, devices: list[int]) -> None:
    travelling: deque[tuple[float, bytes]] = deque()
    while True:
        timeout = max(0.0, travelling[0][0] - time.monotonic()) if travelling else None
        for device in select.select(devices, [], [], timeout)[0]:
            with contextlib.suppress(BlockingIOError):
                for _ in range(16):
                    travelling.append((time.monotonic() + delay, os.read(device, MTU)))
        while travelling and travelling[0][0] <= time.monotonic():
            _, packet = travelling.popleft()
            if packet[0] >> 4 == 4 and 1 <= packet[_HOST_BYTE] <= len(devices):
                os.write(devices[packet[_HOST_BYTE] - 1], packet)


if __name__ == "__main__":
    _relay(float(sys.argv[1]), list(map(int, sys.argv[2:])))
