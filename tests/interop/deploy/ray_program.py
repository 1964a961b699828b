"""The driver that test_ray.py runs in isolation."""

import os
import socket
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray

import dataset_client as dc
import dataset_client.ray

ROWS = 4_000_000  # far more than the stores and the client hold


def servers(module):
    """This namespace has only this program's processes."""
    return [each for each in psutil.process_iter(["cmdline"]) if module in (each.info["cmdline"] or ())]


def main(home):
    assert os.getppid() == 1 and "eth0" not in dict(map(reversed, socket.if_nameindex())), "run it through test_ray.py"
    # Even with usage statistics off, Ray asks cloud metadata servers where it runs, unless this file says.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(HOME=str(home), TPU_VISIBLE_CHIPS="")
    with pytest.raises(dc.UnavailableError, match=r"ray\.init"):
        dc.ray.start(1)
    ray.init(address="local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=100 * 2**20)

    address = dc.ray.start(2, worker_flags=["--store-bytes=3000000"])
    pipeline = dc.range(ROWS).batch(100_000)
    with dc.distribute(pipeline, address, max_outstanding_requests=1, timeout=90) as dataset:
        batches = iter(dataset)
        found, before = next(batches)["id"], set(dataset.stats()["workers"])
        # Neither is left, so the epoch can end only if Ray restarts them: one loses its actor, one its command.
        first, second = servers("worker.cli")
        first.parent().kill()
        second.kill()
        assert np.array_equal(np.concatenate([found, *(batch["id"] for batch in batches)]), np.arange(ROWS))
        while len(set(dataset.stats()["workers"]) - before) < 2:
            next(iter(dataset))

        servers("dispatcher.cli")[0].kill()  # it comes back at the same address
        assert sum(len(batch["id"]) for batch in dataset) == ROWS

    running = servers("worker.cli") + servers("dispatcher.cli")
    dc.ray.stop(address)
    while any(each.pid in {other.pid for other in servers("--exit-with-stdin")} for each in running):
        psutil.wait_procs(running, timeout=0.2)
    with pytest.raises(dc.DeadlineError, match=r"1 more worker\(s\) of 64 CPU"):
        dc.ray.start(1, processes=64, timeout=12)
    ray.shutdown()
    (home / "finished").touch()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
