"""Prints a link that opens the dashboard and signs in. The link holds the token."""

import argparse
from urllib.parse import urlencode

from dataset_client.cli.status import service_of
from dataset_client.registration import connect
from dataset_core import settings
from dataset_core.errors import UnavailableError
from dataset_core.net import addresses


def configure(parser: settings.Parser) -> None:
    parser.setting("--http-port", "the port that leads to it, if it is forwarded (default: the one served)", type=int)


def run(flags: argparse.Namespace) -> None:
    with connect(service_of(flags), tls=settings.tls_of(flags)) as connection:
        served, credentials = connection.status().http_port, connection.credentials
    if not served:
        raise UnavailableError(f"{connection.peer} serves no dashboard. Start it with --http-port, 0 for any free one.")
    place = addresses.join(addresses.split(connection.address)[0], addresses.check_port(flags.http_port or served))
    print(f"{'https' if credentials.tls else 'http'}://{place}/#{urlencode({'token': credentials.token})}")
