"""A trainer reads a remote service in a Python that lacks what Windows lacks."""

from tests.support import run_script, write_ids

PROGRAM = """
import mmap, os, select, signal, socket, sys, time

# These have their own code for Windows, and choose it by other signs.
import asyncio, concurrent.futures.thread, logging, multiprocessing, random, selectors, ssl, subprocess, tempfile, uuid
import cloudpickle, grpc, numpy, pyarrow, pyarrow.compute, pyarrow.dataset, tenacity, tqdm

sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios", "_posixshmem"]))
for module, names in {
    os: "fork forkpty register_at_fork getuid geteuid getgid setsid killpg getpgid setpgid memfd_create pread preadv "
    "readv writev pipe2 sched_getaffinity sched_setaffinity sysconf statvfs uname pidfd_open posix_fallocate "
    "posix_fadvise eventfd waitid wait4 WNOHANG O_CLOEXEC O_NONBLOCK O_DIRECTORY O_NOFOLLOW MFD_CLOEXEC",
    signal: "SIGKILL SIGPIPE SIGHUP SIGCHLD SIGALRM SIGUSR1 SIGUSR2 SIGSTOP SIGXFSZ pthread_sigmask pthread_kill alarm",
    socket: "AF_UNIX SCM_RIGHTS SO_PEERCRED MSG_DONTWAIT send_fds recv_fds",
    mmap: "MAP_SHARED MAP_PRIVATE MAP_ANONYMOUS PROT_READ PROT_WRITE MADV_DONTNEED MADV_REMOVE",
    select: "poll epoll",
    time: "clock_gettime CLOCK_MONOTONIC",
}.items():
    for name in names.split():
        delattr(module, name)
os.environ["DATASET_SERVICE_HOST_ID"] = "a-laptop"

import dataset_client as dc
import dataset_client.cli
import dataset_client.launch.shared_cluster  # as the PyTorch and JAX feeds do

pipeline = dc.read_parquet(URI).shuffle(seed=0).map(lambda row: {"id": 2 * row["id"]}).batch(10)
with dc.distribute(pipeline, SERVICE) as first, dc.distribute(pipeline, SERVICE) as second:
    head = next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    assert sorted(id for batch in [head, *second] for id in batch["id"]) == list(range(0, 200, 2))
    assert set(second.stats()["protocols"].values()) == {"tcp"}
try:
    dc.distribute(pipeline)
except dc.UnavailableError as error:
    print(error)
sys.argv[1:] = ["status", "--dispatcher", SERVICE]
dataset_client.cli.main()
"""


def test_a_trainer_without_posix_reads_a_remote_service(cluster, tmp_path):
    cluster.worker(processes=1)
    uri = write_ids(tmp_path / "data", [50, 50]).as_uri()
    output = run_script(tmp_path, f"URI, SERVICE = {uri!r}, {cluster.target!r}{PROGRAM}").stdout
    assert "pass service=" in output and "Workers: 1" in output
