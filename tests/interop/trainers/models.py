"""Models of a few weights that say which rows they saw, and a Trainer around them."""

import numpy as np
import torch
import transformers

import dataset_client as dc
from dataset_client.torch.transformers import Trainer


def rows(count):
    """No id is 0, as a filler's is."""
    ids = np.arange(1, count + 1)
    return dc.from_numpy({"ids": ids.astype(np.int32), "labels": np.sin(ids), "unused": ids.astype(str)})


def filtered(count):
    """Its length is not known."""
    return rows(count).filter(lambda row: row["ids"] % 4)


class Line(torch.nn.Module):
    def __init__(self, crash_at=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(0.5))
        self.seen, self.crash_at = [], crash_at

    def forward(self, ids, labels=None):
        if self.training:
            if len(self.seen) == self.crash_at:
                raise InterruptedError
            self.seen.append(ids.tolist())
        logits = self.weight * ids / 32
        return {"loss": self.loss(logits, labels), "logits": logits} if labels is not None else {"logits": logits}

    def loss(self, logits, labels):
        return ((logits - labels) ** 2).mean()


class SummedLine(Line):
    """Its loss is divided by the count of the whole step, as a language model's is."""

    def forward(self, ids, labels=None, **kwargs):
        self.items = kwargs["num_items_in_batch"]
        return super().forward(ids, labels)

    def loss(self, logits, labels):
        return ((logits - labels) ** 2).sum() / self.items


def trainer(folder, model, train=None, kind=Trainer, *, evaluate=None, given=None, **arguments):
    defaults = {
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "save_strategy": "no",
        "label_names": ["labels"],
        "use_cpu": True,
        "disable_tqdm": True,
    }
    arguments = transformers.TrainingArguments(str(folder), **defaults | arguments)
    made = kind(model, arguments, train_dataset=train, eval_dataset=evaluate, **given or {})
    made.remove_callback(transformers.PrinterCallback)
    return made


def row_losses(model, batch):
    return (model(batch["ids"])["logits"] - batch["labels"]) ** 2
