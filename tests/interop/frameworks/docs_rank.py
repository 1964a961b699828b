"""One rank of the first program in docs/pytorch.md, which test_docs.py starts."""

import json
import os
import sys

import torch

from tests.docs import pages, reader


def main(folder):
    os.chdir(folder)
    model, rows = torch.nn.Linear(1, 1, bias=False), []

    def row_losses(model, batch):
        rows.append(int(batch["_valid"].sum()))
        return (model(batch["dense"][:, None])[:, 0] - batch["label"]) ** 2

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    given = {"model": model, "optimizer": optimizer, "device": "cpu", "row_losses": row_losses}
    pages.run("docs/pytorch.md", "PyTorch", featurize=reader.featurize, **given)
    print(json.dumps({"rows": sum(rows), "slope": model.weight.item()}))


if __name__ == "__main__":
    main(sys.argv[1])
