"""Fits a line with DistributedDataParallel, on filtered rows that the ranks cannot share equally.

torchrun --standalone --nproc-per-node 2 examples/torch_ddp.py
"""

import argparse
import os

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import dataset_client as dc
from dataset_client.torch import IterableDataset, local_cluster


def featurize(batch, rng):
    x = rng.normal(size=(len(batch["id"]), 3)).astype(np.float32)
    return {"x": x, "y": x @ np.float32([1, -2, 3]) + 0.5}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--init-method", default="env://", help="as for init_process_group")
    flags = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun, as --help shows")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", flags.init_method, rank=rank, world_size=size)
    local_cluster()  # unless DATASET_SERVICE_ADDRESS names a real one

    rows = dc.range(5003).filter(lambda row: row["id"] % 7).shuffle(seed=0).map_batches(featurize)
    model = DistributedDataParallel(torch.nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    with IterableDataset(rows.batch(64, remainder="pad")) as dataset:
        for epoch in range(3):
            totals = torch.zeros(2)
            for batch in dataset:  # every rank gets the same number; a rank's last one may be all padding
                errors = (model(batch["x"]).squeeze(1) - batch["y"]) ** 2 * batch["_valid"]
                optimizer.zero_grad()
                errors.mean().backward()
                optimizer.step()
                totals += torch.stack([errors.detach().sum(), batch["_valid"].sum()])
            dist.all_reduce(totals)
            if rank == 0:
                print(f"epoch {epoch}: {totals[1]:.0f} rows, loss {totals[0] / totals[1]:.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
