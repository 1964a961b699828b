"""Reading and writing network addresses."""

import ipaddress

from dataset_core import checks

WILDCARDS = ("0.0.0.0", "::")


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split(address: str) -> tuple[str, int]:
    host, _, port = checks.text("the address", address).rpartition(":")
    if not host or "/" in host or not (port.isascii() and port.isdigit()) or not 0 < int(port) < 65536:
        raise ValueError(f"an address must be HOST:PORT, such as 'localhost:5050', got {address!r}")
    return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def of_service(service: str | tuple[str, str]) -> str:
    """HOST:PORT from "HOST:PORT", "grpc://HOST:PORT" or ("grpc", "HOST:PORT")."""
    if isinstance(service, tuple) and len(service) == 2:
        protocol, address = service
    elif "://" in checks.text("service", service):
        protocol, address = str(service).split("://", 1)
    else:
        protocol, address = "grpc", str(service)
    checks.choice("protocol", protocol, ("grpc",))
    return join(*split(address))


def check_port(port: int) -> int:
    if checks.integer("port", port) > 65535:
        raise ValueError(f"port must be at most 65535, got {port}")
    return port


def member_name(client: str, reader: int) -> str:
    """What one iterator of a client is known by in a shared job."""
    return f"{client}/{reader}"
