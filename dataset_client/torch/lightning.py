"""Resuming a Lightning run on the right batch."""

from typing import Any

from lightning.pytorch import Callback  # type: ignore[import-not-found, unused-ignore]

from dataset_client.torch.dataset import IterableDataset


class DataPosition(Callback):  # type: ignore[misc, unused-ignore]
    """Keeps the training dataset's position in Lightning's checkpoints.

    Lightning takes one batch more than it has trained on when it does not know the length, and never asks for
    the end of an epoch when it does. So the position here follows the training steps, not the iterator.

    Example:
        Trainer(callbacks=[DataPosition(dataset)]).fit(model, dataset, ckpt_path="last")
    """

    def __init__(self, dataset: IterableDataset) -> None:
        if not isinstance(dataset, IterableDataset):
            raise TypeError(f"expected the dataset_client.torch.IterableDataset itself, got {type(dataset).__name__}")
        self._dataset = dataset
        dataset.require_confirmation()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._dataset.confirm()
        if trainer.is_last_batch:
            self._dataset.set_epoch(self._dataset.dataset.iteration_counter.value)

    def state_dict(self) -> dict[str, Any]:
        return self._dataset.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._dataset.load_state_dict(state_dict)
