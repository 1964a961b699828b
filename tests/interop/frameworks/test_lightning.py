"""A Lightning run, resumed from each of its checkpoints."""

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

import dataset_client as dc
from dataset_client.torch import IterableDataset
from dataset_client.torch.lightning import DataPosition

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

KNOWN_LENGTH = dc.range(14).shuffle(seed=0).batch(4)
UNKNOWN_LENGTH = dc.range(21).filter(lambda row: row["id"] % 3).shuffle(seed=0).batch(4)
EPOCHS = 3


class Recorder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.seen.append(batch["id"].tolist())
        return (self.weight - batch["id"].float().mean()) ** 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(loader, callbacks, checkpoint=None, **options):
    model = Recorder()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(callback, pl.callbacks.ModelCheckpoint) for callback in callbacks)
    trainer = pl.Trainer(
        accelerator="cpu", max_epochs=EPOCHS, callbacks=callbacks, enable_checkpointing=saves, **quiet, **options
    )
    trainer.fit(model, loader, ckpt_path=checkpoint)
    return model


@pytest.mark.parametrize("every", [{"every_n_train_steps": 1}, {"every_n_epochs": 1}], ids=["step", "epoch"])
@pytest.mark.parametrize("wrap", [False, True], ids=["direct", "DataLoader"])
@pytest.mark.parametrize(
    ("pipeline", "limit"),
    [(KNOWN_LENGTH, None), (UNKNOWN_LENGTH, None), (UNKNOWN_LENGTH, 3)],
    ids=["known", "unknown", "limited"],
)
def test_a_run_resumes_on_the_right_batch(service, tmp_path, pipeline, limit, wrap, every):
    def run(callbacks, checkpoint=None):
        with IterableDataset(pipeline, service=service) as dataset:
            loader = DataLoader(dataset, batch_size=None) if wrap else dataset
            return fit(loader, [*callbacks, DataPosition(dataset)], checkpoint, limit_train_batches=limit)

    whole = run([pl.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **every)])
    epochs = [[batch["id"].tolist() for batch in pipeline.iterate(epoch=epoch)][:limit] for epoch in range(EPOCHS)]
    assert whole.seen == [batch for epoch in epochs for batch in epoch]
    stride = 1 if "every_n_train_steps" in every else len(epochs[0])
    for step in range(stride, len(whole.seen), stride):
        resumed = run([], tmp_path / f"step={step}.ckpt")
        assert resumed.seen == whole.seen[step:], f"from step {step}"
        assert resumed.weight == whole.weight


def test_a_checkpoint_without_the_callback_warns(service, tmp_path):
    with IterableDataset(UNKNOWN_LENGTH, service=service) as dataset, pytest.warns(UserWarning, match="DataPosition"):
        fit(dataset, [pl.callbacks.ModelCheckpoint(tmp_path)])
