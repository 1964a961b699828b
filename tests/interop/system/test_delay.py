"""The benchmark's delayed link. It needs Linux, `unshare`, `nsenter`, `ip` and /dev/net/tun."""

import os

import pytest

from tests.cluster.test_scale import benchmark


@pytest.mark.skipif(not os.access("/dev/net/tun", os.W_OK), reason="it needs TUN devices")
def test_a_trainer_reads_from_workers_across_a_delayed_link():
    (row,) = benchmark("delay", "--workloads", "small batches")
    assert row["Workload"] == "small batches" and not row["Rows/s"].startswith("0")
