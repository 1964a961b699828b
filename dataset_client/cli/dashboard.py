"""Prints a link that opens the dashboard and signs in. The link holds the token."""

import argparse
from urllib.parse import urlencode

from dataset_client.cli.status import service_of
from dataset_core import health, settings
from dataset_core.net import addresses, rpc


def configure(parser: settings.Parser) -> None:
    parser.setting("--http-port", "the port at which this machine reaches it", settings.HTTP_PORT, type=int)


def run(flags: argparse.Namespace) -> None:
    address, credentials = addresses.of_service(service_of(flags)), rpc.Credentials.of(None, settings.tls_of(flags))
    place = addresses.join(addresses.split(address)[0], addresses.check_port(flags.http_port))
    health.check(address, credentials, ready=False)
    print(f"{'https' if credentials.tls else 'http'}://{place}/#{urlencode({'token': credentials.token})}")
