"""Real `torch.distributed` ranks, and the local cluster that they share."""

import contextlib
import json
import os
import re
import select

import dataset_client as dc
from tests.support import DEADLINE
from tests.tpu import ranks

JOIN = """
import json, os, sys
import psutil
import torch.distributed as dist
import dataset_client as dc
from dataset_client.torch import IterableDataset, local_cluster

rank = int(os.environ["RANK"])
dist.init_process_group("gloo", sys.argv[1], rank=rank, world_size=2)
"""


def program(text, folder):
    return [["-c", f"{JOIN}{text}dist.destroy_process_group()", f"file://{folder}/store"]] * 2


def test_the_example_finishes_uneven_data(tmp_path):
    output = ranks.run([["examples/torch_ddp.py", "--init-method", f"file://{tmp_path}/store"]] * 2)[0]
    rows, losses = zip(*re.findall(r"(\d+) rows, loss (\S+)", output), strict=True)
    assert rows == ("4288",) * 3  # 67 batches of 64 for two ranks
    assert float(losses[-1]) < 0.01 * float(losses[0])


def test_the_cluster_lasts_until_the_slowest_rank_has_ended(tmp_path):
    text = """
local_cluster()
dataset = IterableDataset(dc.range(1003).batch(10, "pad"))
print(json.dumps([child.pid for child in psutil.Process().children()]), flush=True)
sys.stdin.read()
print(json.dumps([id for batch in dataset for id in batch["id"][batch["_valid"]].tolist()]))
"""
    (tmp_path / "temporary").mkdir()
    with ranks.started(program(text, tmp_path), TMPDIR=str(tmp_path / "temporary")) as (first, last):
        servers = [os.pidfd_open(pid) for pid in json.loads(first.stdout.readline())]
        assert len(servers) == 2
        assert json.loads(last.stdout.readline()) == []
        first.kill()
        first.wait()
        assert json.loads(last.communicate(timeout=DEADLINE)[0]) == [id for id in range(1003) if id // 10 % 2]
        first.communicate(timeout=DEADLINE)  # the worker holds this pipe until it ends
    for server in servers:
        with open(server) as ended:
            assert select.select([ended], [], [], DEADLINE)[0]
    assert not list((tmp_path / "temporary").glob("dataset-service*"))


def test_unrelated_runs_with_one_master_address_have_a_job_each(cluster, tmp_path):
    text = """
step = int(os.environ["STEP"])
dataset = IterableDataset(dc.range(8).map(lambda row: {"id": step * row["id"]}).batch(2, "drop"))
print(json.dumps([id for batch in dataset for id in batch["id"].tolist()]), flush=True)
sys.stdin.read()
"""
    cluster.worker()
    shared = {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500", "DATASET_SERVICE_ADDRESS": cluster.target}
    with contextlib.ExitStack() as stack:
        for step in (1, 10):
            (folder := tmp_path / str(step)).mkdir()
            run = stack.enter_context(ranks.started(program(text, folder), STEP=str(step), **shared))
            found = [json.loads(rank.stdout.readline()) for rank in run]
            assert found == [[step * id for id in ids] for ids in ([0, 1, 4, 5], [2, 3, 6, 7])]
        assert [job.clients for job in cluster.dispatcher.status().jobs] == [2, 2]


def test_all_ranks_learn_why_there_can_be_no_cluster(tmp_path):
    text = """
for name, value in [("HOST_ID", "elsewhere"), ("ADDRESS", "127.0.0.1:1"), ("PROCESSES", "many")]:
    if rank == 0:
        os.environ["DATASET_SERVICE_" + name] = value
    try:
        local_cluster()
    except dc.DataServiceError as error:
        print(error)
    os.environ.pop("DATASET_SERVICE_" + name, None)
"""
    for output in ranks.run(program(text, tmp_path)):
        machines, addresses, start = output.splitlines()
        assert "serves one machine" in machines
        assert "for all ranks or for none" in addresses
        assert "rank 0 could not start" in start


def test_lightning_ranks_resume_mid_epoch(tmp_path):
    text = f"""
os.environ["LOCAL_RANK"] = str(rank)
from lightning.pytorch.callbacks import ModelCheckpoint
from dataset_client.torch.lightning import DataPosition
from tests.interop.frameworks.test_lightning import Recorder, fit

Recorder.setup = lambda self, stage: local_cluster()
pipeline = dc.range(40).filter(lambda row: row["id"] % 3).shuffle(seed=0).batch(4, "pad")
saving = ModelCheckpoint("{tmp_path}", "{{step}}", save_top_k=-1, every_n_train_steps=6)
for callbacks, checkpoint in [([saving], None), ([], "{tmp_path}/step=6.ckpt")]:
    with IterableDataset(pipeline) as dataset:
        print(fit(dataset, [*callbacks, DataPosition(dataset)], checkpoint, devices=2, strategy="ddp").seen)
"""
    pipeline = dc.range(40).filter(lambda row: row["id"] % 3).shuffle(seed=0).batch(8, "pad")
    steps = [batch["id"].reshape(2, 4).tolist() for epoch in range(3) for batch in pipeline.iterate(epoch=epoch)]
    host, port = ranks.free_address().split(":")
    for rank, output in enumerate(ranks.run(program(text, tmp_path), MASTER_ADDR=host, MASTER_PORT=port)):
        whole, resumed = map(json.loads, output.splitlines())
        assert whole == [step[rank] for step in steps]
        assert resumed == whole[6:]
