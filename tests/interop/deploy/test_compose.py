"""compose.yaml as `docker-compose config` reads it, with each container in namespaces of its own."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.interop.deploy.containers import Network, reader, report_of
from tests.support import ROOT, command, write_ids

pytestmark = pytest.mark.timeout(400)

USER = 1234  # the host's user, who is not the containers'
ROWS = 6000


class Project:
    """What `docker compose up` would start, for a user who has never had a token."""

    def __init__(self, folder, images, network):
        self._folder, self._images, self.network = folder, images, network
        self.checkout, self.home = folder / "checkout", folder / "home"
        write_ids(self.checkout / "data", [ROWS // 3] * 3)
        self.home.mkdir()
        os.chown(shutil.copy(ROOT / "compose.yaml", self.checkout), USER, USER)
        self._shell = {"PATH": os.environ["PATH"], "HOME": str(self.home), "PWD": str(self.checkout)}
        config = ["docker-compose", "--profile=example", "config", "--format=json"]
        self.services = json.loads(subprocess.check_output(config, cwd=self.checkout, env=self._shell))["services"]

    def up(self):
        network = self.network
        assert self.services["token"]["network_mode"] == "none"
        network.isolated("token")
        network.run("token", self.container("token"))
        workers = [f"worker{number}" for number in range(self.services["worker"]["deploy"]["replicas"])]
        for name, service in {"dispatcher": "dispatcher", **dict.fromkeys(workers, "worker")}.items():
            network.attach(name)
            kind, *probe = self.services[service]["healthcheck"]["test"]
            assert kind == "CMD"
            network.await_health(name, self.container(service, probe), network.start(name, self.container(service)))
        network.attach("example")
        network.behind_a_black_hole("desktop")
        for host in ("engine", "desktop"):
            for port in self.services["dispatcher"]["ports"]:
                network.publish(host, port["host_ip"], port["published"], "dispatcher", port["target"])

    def container(self, name, arguments=None):
        service = self.services[name]
        image = self._images(**service["build"]["args"])
        mounts = [(self.network.hosts_file, "/etc/hosts", True)]
        for volume in service["volumes"]:
            source, mount_point = self._folder / volume["source"], Path(f"{image.root}{volume['target']}")
            if not source.exists():
                source.mkdir()
                if volume["type"] == "volume" and mount_point.exists():
                    shutil.copymode(mount_point, source)
            mounts.append((source, volume["target"], volume.get("read_only")))
        assert service["cap_drop"] == ["ALL"]
        arguments = arguments or service["command"]
        return image.command(arguments, service["environment"], mounts, service["user"], service.get("cap_add", ()))

    def on_host(self, host, *arguments, **variables):
        return self.network.run(host, arguments, cwd=self.checkout, env=self._shell | variables)


@pytest.fixture(scope="module")
def project(tmp_path_factory, images):
    folder = tmp_path_factory.mktemp("compose")
    with Network(folder) as network:
        project = Project(folder, images, network)
        project.up()
        yield project
    shutil.rmtree(folder)
    assert not psutil.Process().children(recursive=True)


@pytest.fixture(autouse=True)
def _nothing_left_behind():
    """In place of the check after each test: the containers outlive it, and `project` checks at their end."""


def test_only_the_dispatcher_is_published_and_only_on_loopback(project):
    published = {(name, port["host_ip"]) for name, each in project.services.items() for port in each.get("ports", ())}
    assert published == {("dispatcher", "127.0.0.1")}


def test_under_sudo_it_says_what_it_lacks_and_then_uses_the_users_token(tmp_path):
    shutil.copy(ROOT / "compose.yaml", tmp_path)

    def config():
        sudo = {"PATH": os.environ["PATH"], "HOME": str(tmp_path / "root"), "SUDO_USER": "user"}
        words = ["docker-compose", "config", "--format=json"]
        return subprocess.run(words, cwd=tmp_path, env=sudo, capture_output=True, text=True)

    remedy = re.search("Run `(.*)` without sudo", config().stderr)[1]
    subprocess.run(["/bin/sh", "-c", remedy], cwd=tmp_path, env={"HOME": "/home/user"}, check=True)
    services = json.loads(config().stdout)["services"]
    assert services["token"]["volumes"][0]["source"] == "/home/user/.config"
    assert services["worker"]["volumes"][-1]["target"] == str(tmp_path)


def test_the_generated_token_belongs_to_the_hosts_user(project):
    token = project.home / ".config/dataset-service/token"
    assert {path.stat().st_uid for path in (token, token.parent, token.parent.parent)} == {USER}
    assert token.stat().st_mode & 0o777 == 0o600
    before = token.read_text()
    project.network.run("token", project.container("token"))  # as at every later start
    assert token.read_text() == before


def test_a_container_reads_an_epoch(project):
    script = reader(f"dc.read_parquet('{project.checkout}/data')")
    arguments = ["env", "DATASET_SERVICE_ADDRESS=dispatcher:5050", "python", *script]
    found = report_of(project.network.run("example", project.container("worker", arguments)))
    assert found["ids"] == list(range(ROWS))
    assert len(found["workers"]) == 2 and set(found["protocols"].values()) == {"tcp"}


@pytest.mark.parametrize(("host", "protocol"), [("engine", "tcp"), ("desktop", "relay")])
def test_a_script_on_the_host_reads_an_epoch_with_its_own_paths_and_token(project, host, protocol):
    script = reader("dc.read_parquet('data/*.parquet')")
    found = report_of(project.on_host(host, sys.executable, *script, DATASET_SERVICE_ADDRESS="localhost:5050"))
    assert found["ids"] == list(range(ROWS))
    assert set(found["protocols"].values()) == {protocol}
    print(f"{host}: {found['seconds']:.2f} s for the epoch")


def test_the_host_sees_the_status_and_the_dashboard_without_flags(project):
    status = json.loads(project.on_host("desktop", command("dataset-client"), "status", "--json").stdout)
    assert [worker["executors"] for worker in status["workers"]] == [2, 2]
    url, token = project.on_host("desktop", command("dataset-client"), "dashboard").stdout.strip().split("#token=")
    request = f"Request('{url}metrics', headers={{'Authorization': 'Bearer {token}'}})"
    script = f"from urllib.request import *; print(urlopen({request}).read().decode())"
    assert "dataset_service_recommended_workers " in project.on_host("desktop", sys.executable, "-c", script).stdout


def test_the_example_profile_trains(project):
    done = project.network.run("example", project.container("example"), timeout=200)
    print(done.stdout)
    assert re.search(r"accuracy\D*(9\d|0\.9)", done.stdout)
