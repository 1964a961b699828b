"""A consumer of a shared job that is killed before it can report."""

import json
import subprocess
import sys

import pytest

import dataset_client as dc
from tests.support import ids

CONSUMER = """
import itertools, os, signal, sys
import dataset_client as dc

pipeline = dc.range(300_000).shuffle().batch(100)
batches = iter(dc.distribute(pipeline, sys.argv[1], job_name="job", data_transfer_protocol=sys.argv[2]))
print([int(row) for batch in itertools.islice(batches, 701) for row in batch["id"]], flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("protocol", ["shm", "tcp"])
def test_the_others_get_exactly_the_rows_that_it_had_not_delivered(cluster, protocol):
    cluster.worker()
    survivor = cluster.read(dc.range(300_000).shuffle().batch(100), job_name="job")
    killed = subprocess.run([sys.executable, "-c", CONSUMER, cluster.target, protocol], stdout=subprocess.PIPE)
    assert sorted(json.loads(killed.stdout) + ids(survivor)) == list(range(300_000))
