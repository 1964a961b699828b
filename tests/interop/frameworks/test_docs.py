"""The code in the docs that needs PyTorch, Lightning or Orbax."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch.distributed as dist

import dataset_client as dc
from tests.docs import jax_reader, pages, reader
from tests.docs.reader import as_a_reader  # noqa: F401
from tests.interop.frameworks.test_lightning import Recorder
from tests.support import DEADLINE, ROOT
from tests.tpu import ranks

pytestmark = [pytest.mark.usefixtures("as_a_reader"), pytest.mark.filterwarnings("ignore:::lightning")]


def test_pytorch_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.delenv("DATASET_SERVICE_ADDRESS")
    reader.write_clicks()
    # The ranks meet at a store of their launcher's, as under torchrun. This one listens only on loopback.
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    launcher = {"MASTER_ADDR": host, "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    outputs = ranks.run([["-m", "tests.interop.frameworks.docs_rank", tmp_path]] * 2, **launcher)
    first, second = map(json.loads, outputs)
    assert first["rows"] + second["rows"] == 3 * reader.ROWS
    assert first["slope"] == second["slope"] == pytest.approx(reader.SLOPE, abs=0.01)


def test_the_example_says_how_to_start_it(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    script = ROOT / "examples" / "torch_ddp.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == 2 and "start it with torchrun" in done.stderr


def test_lightning_continues_after_a_crash():
    class Crashing(Recorder):
        def training_step(self, batch):
            if len(self.seen) == 30:
                raise RuntimeError("a crash")
            return super().training_step(batch)

    pipeline, resumed = dc.range(80).shuffle().batch(4), Recorder()
    with pytest.raises(RuntimeError, match="a crash"):
        pages.run("docs/pytorch.md", "Lightning", pipeline=pipeline, module=Crashing())
    pages.run("docs/pytorch.md", "Lightning", pipeline=pipeline, module=resumed)
    assert resumed.seen == [batch["id"].tolist() for epoch in range(3) for batch in pipeline.iterate(epoch=epoch)][25:]


def test_jax_continues_from_its_checkpoint():
    reader.write_clicks()
    first = pages.run("docs/jax.md", "JAX", "Checkpoints", **jax_reader.model())
    assert Path("checkpoints/20").is_dir() and not hasattr(first, "saved")
    second = pages.run("docs/jax.md", "JAX", "Checkpoints", **jax_reader.model())
    assert second.saved.data["epoch"] == 9
    assert (second.steps, second.params) == (first.steps, first.params)


def test_tpu_restores_its_tables():
    reader.write_clicks()
    reader.write_impressions()
    page = pages.run("docs/tpu.md", loss=jax_reader.loss, **jax_reader.model())
    assert page.restored.step == 3
    jax.tree.map(np.testing.assert_array_equal, page.restored.state_dict(), page.tables.state_dict())
