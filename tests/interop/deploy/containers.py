"""Enough of a container engine, from namespaces and chroot, to run the Dockerfile and the services as written.

It needs root. The base image is this machine's /usr, /etc and Python; nothing else of the machine is visible.
"""

import contextlib
import json
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.support import DEADLINE, ROOT

PYTHON = Path(sys.base_prefix)
BASE = ["/usr", "/etc", *([] if PYTHON.is_relative_to("/usr") else [str(PYTHON)])]


@dataclass
class Image:
    root: Path
    environment: dict = field(default_factory=lambda: {"PATH": f"/base:{PYTHON}/bin:/usr/sbin:/usr/bin:/sbin:/bin"})
    user: str = "0:0"

    def command(self, arguments, environment=(), mounts=(), user=None, capabilities=None):
        """The command line that runs `arguments` in it. `mounts` holds (source, target, read_only)."""
        root, q = self.root, shlex.quote
        steps = [f"mount -t proc proc {q(str(root))}/proc", f"mount -t tmpfs tmpfs {q(str(root))}/tmp"]
        steps.append(f"mount --rbind /dev {q(str(root))}/dev")
        for source, target, read_only in [*((path, path, True) for path in BASE), *mounts]:
            inside = q(f"{root}{target}")
            create = f"mkdir -p {inside}" if Path(source).is_dir() else f"install -D /dev/null {inside}"
            steps.append(f"[ -e {inside} ] || {create}")
            steps.append(f"mount --bind {'-o ro' * bool(read_only)} {q(str(source))} {inside}")
        uid, gid = (user or self.user).split(":")
        identity = ["setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups"]
        if capabilities is not None:
            identity.append("--bounding-set=" + ",".join(["-all", *(f"+{name.lower()}" for name in capabilities)]))
        variables = [f"{name}={value}" for name, value in {**self.environment, **dict(environment)}.items()]
        # The shell stays as the first process: one that changed its user would not die with `unshare`.
        steps += [shlex.join(["chroot", str(root), *identity, "env", "-i", *variables, *arguments]), "exit"]
        return ["unshare", "--mount", "--pid", "--fork", "--kill-child", "sh", "-ec", "\n".join(steps)]


def build(root, arguments):
    """Follows the Dockerfile, whose RUN steps fetch packages as this machine's pip would."""
    image, variables = Image(root), {}
    for name in ("proc", "tmp", "dev", "base"):
        (root / name).mkdir(parents=True)
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    (root / "base/python").symlink_to(Path(sys.executable).resolve())
    pip = {name: value for name, value in os.environ.items() if re.match(r"(?i)pip_|ssl_|\w+_proxy$", name)}
    pip_files = [(path, path, True) for path in ("/opt",) if Path(path).exists() and path not in BASE]
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        match line.split(maxsplit=1):
            case ["ARG", text]:
                name, _, default = shlex.split(text)[0].partition("=")
                variables[name] = arguments.get(name, default)
            case ["COPY", text]:
                *sources, target = text.split()
                for source in sources:
                    _copy(source, root / target.lstrip("/"))
            case ["RUN", text]:
                subprocess.run(image.command(["sh", "-c", text], pip | variables, pip_files), check=True)
            case ["ENV", text]:
                pairs = shlex.split(text.replace("$PATH", image.environment["PATH"]))
                image.environment.update(pair.split("=", 1) for pair in pairs)
            case ["USER", text]:
                image.user = text
            case [word, *_]:
                assert word in ("#", "FROM", "CMD"), f"this stand-in for Docker cannot follow {line!r}"
    return image


def _copy(source, target):
    assert f"!{source}" in (ROOT / ".dockerignore").read_text().splitlines(), f".dockerignore hides {source}"
    if (ROOT / source).is_dir():
        shutil.copytree(ROOT / source, target, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        target.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / source, target)


class Network:
    """Hosts on one bridge. `engine` holds the bridge, so it reaches them as a Linux host reaches containers."""

    def __init__(self, folder):
        self._stack, self._folder, self._prefix = contextlib.ExitStack(), folder, f"ds{secrets.token_hex(3)}"
        self.addresses = {}
        self.hosts_file = folder / "hosts"
        self.hosts_file.write_text("127.0.0.1 localhost\n")

    def __enter__(self):
        with self._stack as stack:
            self.isolated("engine")
            self._ip("engine", "link add bridge0 up type bridge", "address add 172.30.0.1/24 dev bridge0")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def isolated(self, name):
        subprocess.run(["ip", "netns", "add", self._name(name)], check=True)
        self._stack.callback(subprocess.run, ["ip", "netns", "delete", self._name(name)], check=True)
        self._ip(name, "link set lo up")

    def attach(self, name):
        self.isolated(name)
        number = len(self.addresses) + 2
        self.addresses[name] = f"172.30.0.{number}"
        peer = f"peer name eth0 netns {self._name(name)}"
        self._ip("engine", f"link add port{number} up master bridge0 type veth {peer}")
        self._ip(name, f"address add {self.addresses[name]}/24 dev eth0", "link set eth0 up")
        with self.hosts_file.open("a") as hosts:
            hosts.write(f"{self.addresses[name]} {name}\n")

    def behind_a_black_hole(self, name):
        """A host whose packets to the containers vanish unanswered, as they do with Docker Desktop."""
        self.isolated(name)
        self._ip(
            name,
            "link add eth0 up type veth peer name nowhere",
            "link set nowhere up",
            "address add 192.168.65.2/24 dev eth0",
            "neighbour add 192.168.65.1 lladdr 02:00:00:00:00:01 dev eth0",
            "route add default via 192.168.65.1",
        )

    def publish(self, host, interface, port, container, target):
        """Forwards a port of `host` to one of a container."""
        link = self._folder / f"{host}-{port}"
        for name, ends in (
            ("engine", [f"UNIX-LISTEN:{link},fork", f"TCP:{self.addresses[container]}:{target},nodelay"]),
            (host, [f"TCP-LISTEN:{port},bind={interface},fork,reuseaddr,nodelay", f"UNIX-CONNECT:{link}"]),
        ):
            self.start(name, ["unshare", "--pid", "--fork", "--kill-child", "socat", *ends])

    def start(self, name, command):
        process = self._stack.enter_context(subprocess.Popen(["ip", "netns", "exec", self._name(name), *command]))
        self._stack.callback(_end, process)
        return process

    def run(self, name, command, check=True, timeout=DEADLINE, **options):
        inside = ["ip", "netns", "exec", self._name(name), *map(str, command)]
        done = subprocess.run(inside, capture_output=True, text=True, timeout=timeout, **options)
        assert done.returncode == 0 or not check, done.stderr
        return done

    def await_health(self, name, probe, server):
        while self.run(name, probe, check=False).returncode:
            assert server.poll() is None, f"{name} has exited"

    def _name(self, name):
        return f"{self._prefix}-{name}"

    def _ip(self, name, *commands):
        for command in commands:
            subprocess.run(["ip", "-n", self._name(name), *command.split()], check=True)


def _end(unshare):
    """Kills the first process of its namespace, whose end `unshare` awaits with that of all the others."""
    children = psutil.Process(unshare.pid).children() if unshare.poll() is None else []
    for each in children or [unshare]:
        each.kill()


def reader(source):
    """The arguments of a `python` that reads an epoch of `source`, for `report_of`."""
    script = f"""
import json, dataset_client as dc
dataset = dc.distribute({source}.map(lambda row: {{"id": 2 * row["id"]}}).shuffle(seed=0).batch(64), timeout=30)
ids = sorted(int(each) // 2 for batch in dataset for each in batch["id"])
print(json.dumps({{"ids": ids, **dataset.stats()}}))
"""
    return ["-c", script]


def report_of(done):
    return json.loads(done.stdout)
