"""One of two ranks, which test_two_ranks.py starts once. It runs every scenario, and writes down what it saw."""

import contextlib
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

import dataset_client as dc
from dataset_client.torch import IterableDataset
from dataset_client.torch.accelerate import Loader
from dataset_client.torch.transformers import Trainer
from tests.docs import pages
from tests.interop.trainers.models import Line, SummedLine, filtered, row_losses, rows, trainer

#: Each has a last step in which rank 1 has no row: 35 and 27 rows, in steps of 8.
RUNS = {
    "known": (rows(35).shuffle(seed=1), {"num_train_epochs": 2, "save_steps": 1}, [3, 5, 7, 10]),
    "unknown": (
        filtered(36).shuffle(seed=1),
        {"max_steps": 4, "save_steps": 1, "gradient_accumulation_steps": 3},
        [1, 2, 3, 4],
    ),
}


def training():
    found = {}
    for name, (pipeline, arguments, steps) in RUNS.items():
        for step in [None, *steps]:
            model = SummedLine()
            saving = {"save_strategy": "no" if step else "steps", "eval_strategy": "no" if step else "epoch"}
            made = trainer(name, model, pipeline, evaluate=rows(5), **arguments, **saving)
            made.train(step and f"{name}/checkpoint-{step}")
            found[f"{name} {step}"] = {"seen": model.seen, "weight": model.weight.item(), "epoch": made.state.epoch}
            dist.barrier()
    return found


def prediction():
    found = {}
    sources = {
        "35": rows(35),
        "38": rows(38),
        "2": rows(2),
        "unknown": filtered(36),
        "own batches": rows(35).batch(3, "pad"),
        "dataset": IterableDataset(rows(35).batch(5, "pad")),
        "padded twice": rows(5).batch(2, "pad").repeat(2),
    }
    for name, source in sources.items():
        given = {"compute_metrics": lambda each: {"rows": len(each.label_ids), "losses": len(each.losses)}}
        made = trainer("predict", SummedLine(), given=given, include_for_metrics=["loss"])
        output = made.predict(source)
        found[name] = {"ids": (output.predictions * 64).round().tolist(), **output.metrics, **made.evaluate(source)}
    return found


def language_model():
    """Real models and collators, with ranks whose batches differ in width."""
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    model = transformers.LlamaForCausalLM(config)
    documents = [[1 + (i + j) % 15 for j in range(2 + i % 5)] for i in range(11)]
    pipeline = dc.range(11).map(lambda row: {"input_ids": documents[row["id"]], "labels": documents[row["id"]]})

    def collate(rows):
        pad = torch.nn.utils.rnn.pad_sequence
        return {
            name: pad([row[name] for row in rows], batch_first=True, padding_value=value)
            for name, value in (("input_ids", 0), ("labels", -100))
        }

    reference = transformers.LlamaForCausalLM(config)
    reference.load_state_dict(model.state_dict())
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    for step in (documents[:8], documents[8:]):
        optimizer.zero_grad()
        reference(
            **collate([dict.fromkeys(("input_ids", "labels"), torch.tensor(each)) for each in step])
        ).loss.backward()
        optimizer.step()
    made = trainer("llama", model, pipeline, given={"data_collator": collate}, num_train_epochs=1)
    made.train()
    labels = made.predict(pipeline).label_ids
    pairs = zip(model.parameters(), reference.parameters(), strict=True)
    return {
        "error": max((ours - theirs).abs().max().item() for ours, theirs in pairs),
        "labels": [row[row >= 0].tolist() for row in labels] == documents,
    }


def docs():
    found = {}
    for name, crashes in {"whole": [None], "resumed": [2, 3, 2, None]}.items():
        Path(name).mkdir(exist_ok=True)
        seen = []
        with contextlib.chdir(name):
            for crash_at in crashes:
                model = Line(crash_at)  # just after a save; the second ends an epoch of five steps
                given = {"model": model, "train": filtered(47), "test": rows(11), "row_losses": row_losses}
                with contextlib.suppress(InterruptedError):
                    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
                    page = pages.run("docs/hugging-face.md", "Accelerate", optimizer=optimizer, **given)
                seen += model.seen
                dist.barrier()
            found[name] = {"seen": seen, "weight": model.weight.item(), "losses": page.losses.tolist()}
    return found


def gathering():
    """Fillers in the middle of the epoch."""
    accelerator, found = Accelerator(cpu=True), {"tensors": [], "strings": [], "sums": []}
    with Loader(accelerator, rows(5).batch(2, "pad").repeat(2)) as loader:
        for batch in loader:
            found["tensors"] += accelerator.gather_for_metrics([batch["ids"]] * 4)[3].tolist()
            found["strings"] += accelerator.gather_for_metrics(batch["unused"])
            found["sums"] += accelerator.gather_for_metrics(batch["ids"].sum()).tolist()
    return found


def other_ways():
    class Own(torch.utils.data.IterableDataset):
        def __init__(self, batches):
            self.batches = batches

        def __iter__(self):
            yield from self.batches

    class Unprepared(transformers.Trainer):
        def get_test_dataloader(self, batches):
            return batches

    def prepared(dataset, **configuration):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**configuration))
        return list(accelerator.prepare(DataLoader(dataset, batch_size=1 if configuration else None)))

    accelerator, pipeline = Accelerator(cpu=True), rows(64).select("ids", "labels").batch(4, "pad")
    dataset, loader = IterableDataset(pipeline), Loader(accelerator, pipeline)
    ways = {
        "prepared": lambda: prepared(dataset),
        "not dispatched": lambda: prepared(dataset, dispatch_batches=False),
        "inside another": lambda: prepared(Own(dataset), dispatch_batches=False),
        "loader inside another": lambda: prepared(Own(loader), dispatch_batches=False),
        "skipped": lambda: list(accelerator.skip_first_batches(DataLoader(dataset, batch_size=None), 1)),
        "loader skipped": lambda: accelerator.skip_first_batches(loader, 1),
        "train": lambda: trainer("other", Line(), dataset, transformers.Trainer).train(),
        "predict": lambda: trainer("other", Line(), kind=transformers.Trainer).predict(dataset),
        "unprepared": lambda: trainer("other", Line(), kind=Unprepared).predict(DataLoader(dataset, batch_size=None)),
        "loader": lambda: trainer("other", Line(), kind=Unprepared).predict(loader),
        "a share inside another": lambda: prepared(Own(dataset.dataset), dispatch_batches=False),
        "a share": lambda: trainer("other", Line(), dataset.dataset, transformers.Trainer).train(),
        "a pipeline": lambda: trainer("other", Line(), pipeline, transformers.Trainer, max_steps=1).train(),
        "undivided": lambda: Loader(accelerator, dc.distribute(pipeline)),
    }
    found = dict.fromkeys(ways, "")
    for name, way in ways.items():
        try:
            way()
        except (dc.ConflictError, TypeError) as error:
            found[name] = str(error)
    assert accelerator.prepare(loader) is loader
    return found


def one_model():
    class Divided(Trainer):
        def get_tp_size(self):
            return 2

    predicted = trainer("divided", Line(), kind=Divided).predict(rows(6)).predictions * 64
    with Loader(Accelerator(cpu=True), rows(6).batch(4), model_ranks=2) as loader:
        return [[batch["ids"].tolist() for batch in loader], predicted.tolist()]


def main(folder):
    os.environ["LOCAL_RANK"] = rank = os.environ["RANK"]
    dist.init_process_group("gloo", f"file://{folder}/store", rank=int(rank), world_size=2)
    os.chdir(folder)
    scenarios = (training, prediction, language_model, docs, gathering, other_ways, one_model)
    Path(f"{rank}.json").write_text(json.dumps({each.__name__: each() for each in scenarios}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
