"""The Ray program in docs/deployment.md. As in test_ray.py, it gets a namespace with only loopback."""

import os
import sys
from pathlib import Path

import pytest

import dataset_client as dc
from benchmarks.harness.isolation import run_isolated
from tests.docs import pages
from tests.support import ids


@pytest.mark.timeout(240)
def test_ray(tmp_path):
    run_isolated([sys.executable, "-m", __name__, tmp_path], timeout=200)
    assert (tmp_path / "ids").read_text() == str(list(range(100)))


def main(home):
    assert os.getppid() == 1, "run it through pytest"
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # so Ray asks no metadata server
    os.environ.update(HOME=str(home), TPU_VISIBLE_CHIPS="", RAY_OVERRIDE_RESOURCES='{"CPU": 4, "GPU": 0}')
    os.environ["RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES"] = str(100 * 2**20)
    batches = []
    pages.run("docs/deployment.md", pipeline=dc.range(100).batch(10), step=batches.append)
    (home / "ids").write_text(str(ids(batches)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
