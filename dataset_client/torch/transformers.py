"""Hugging Face's Trainer, reading pipelines. See docs/hugging-face.md."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import transformers
from accelerate.utils import gather_object
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from dataset_client.feeds.feed import Source
from dataset_client.torch.accelerate import Loader, share_of
from dataset_client.torch.collating import gather_unequal, no_rows, rows_of
from dataset_client.torch.dataset import IterableDataset
from dataset_core.checkpoints.changes import Policy
from dataset_core.errors import CheckpointError, ConflictError
from dataset_core.pipeline.building import Pipeline

POSITION_FILE = "dataset_position.json"
_Ours = Source | IterableDataset

# Were one of these renamed, its override would never run, and a resumed run would repeat its rows.
for _hook in ("_init_training_state", "_save_checkpoint", "_validate_args"):
    if not hasattr(transformers.Trainer, _hook):
        raise ImportError(
            f"the Trainer of transformers {transformers.__version__} has no {_hook}. Install dataset-service with "
            "its `transformers` extra, which names the releases that work."
        )


class _NoRows(dict[str, Any]):
    """The batch of a rank that has only fillers. It still has to run the model with the others, on `stand_in`."""

    stand_in: Any


class _Collated(Loader):
    """Batches as the Trainer's collator makes them from the real rows."""

    def __init__(self, accelerator: Any, source: _Ours, collate: Callable[[Any], Any], model_ranks: int) -> None:
        on_cpu = {"device": None} if isinstance(source, Pipeline) else {}  # where collators work
        super().__init__(accelerator, source, resumable=False, model_ranks=model_ranks, **on_cpu)
        self._collate = collate
        self._latest: list[dict[str, Any]] = []
        self.batches = 0
        self.rows = self.all_rows = 0  # real ones, in the latest batch and so far

    def __iter__(self) -> Any:
        if not self.dataset.dataset._attached().maker.outline.batching:
            raise ConflictError("this dataset gives single rows. End its pipeline with `batch`, or pass the pipeline.")
        return super().__iter__()

    def _deliver(self, batch: dict[str, Any]) -> Any:
        real, fillers = rows_of(batch)
        self._valid = None  # no filler goes further
        self.batches, self.rows, self.all_rows = self.batches + 1, len(real), self.all_rows + len(real)
        if real:
            self._latest = real[:1]
            return self._collate(real)
        stand_in = self._collate(self._latest or fillers[:1])  # on a filler, a model may divide by zero
        empty = _NoRows(no_rows(dict(stand_in)))
        empty.stand_in = stand_in
        return empty


class _FirstEpoch(transformers.TrainerCallback):  # type: ignore[misc]
    """Trainer takes a run's first epoch for a whole one, though a checkpoint or a skip may have left little of it."""

    def __init__(self) -> None:
        self.loader: _Collated | None = None  # until that epoch ends
        self.before = 0.0  # the part of it that came before the checkpoint

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.loader:
            state.epoch += self.before

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.loader and not self.loader.batches:  # Trainer would stop, as for an empty dataset
            control.should_training_stop = False
        self.loader = None


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` whose datasets may be pipelines, or datasets of the service.

    Each row is trained on, or predicted, once on one rank, and a checkpoint holds the position. Other datasets are
    handled as ever. To use it with another subclass, name it first: `class Mine(Trainer, Seq2SeqTrainer)`.

    Args:
        changed: On resume, what becomes of an input that no longer fits the position, as for `load_state_dict`.
    """

    train_dataset: Any

    def __init__(self, *args: Any, changed: Policy = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._changed = changed
        self._training: _Collated | None = None
        self._evaluating: _Collated | None = None
        self._step_start: tuple[int, dict[str, Any]] | None = None
        self._first_epoch = _FirstEpoch()
        self.add_callback(self._first_epoch)

    # Loaders

    def _validate_args(self) -> None:
        if isinstance(self.train_dataset, Pipeline):  # Trainer is about to ask for its length
            batched = self._batched(self.train_dataset, self.args.train_batch_size)
            self.train_dataset = share_of(batched, self.accelerator, self._model_ranks(), device=None)
        super()._validate_args()

    def get_train_dataloader(self) -> Any:
        self._training = self._step_start = None
        if not isinstance(self.train_dataset, _Ours):
            return super().get_train_dataloader()
        if self.args.auto_find_batch_size:
            raise ValueError("auto_find_batch_size cannot resize a pipeline's batches. Turn it off.")
        self._training = self._loader(self.train_dataset, "Training", self.args.train_batch_size)
        return self._training

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        source = self.eval_dataset if eval_dataset is None else eval_dataset
        source = self.eval_dataset[source] if isinstance(source, str) else source
        return self._held_out(source) if isinstance(source, _Ours) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        ours = isinstance(test_dataset, _Ours)
        return self._held_out(test_dataset) if ours else super().get_test_dataloader(test_dataset)

    def _held_out(self, source: _Ours) -> _Collated:
        loader = self._loader(source, "Evaluation", self.args.eval_batch_size)
        if self.is_in_train and self._training and loader.dataset.dataset is self._training.dataset.dataset:
            raise ConflictError("evaluating on the dataset in training would move its position. Pass its pipeline.")
        loader.set_epoch(0)  # so that all evaluations see the same rows and draws
        return loader

    def _loader(self, source: _Ours, description: str, batch_size: int) -> _Collated:
        collate = self._get_collator_with_removed_columns(self.data_collator, description)
        return _Collated(self.accelerator, self._batched(source, batch_size), collate, self._model_ranks())

    def _batched(self, source: _Ours, batch_size: int) -> _Ours:
        if not isinstance(source, Pipeline) or source.plan.batching:
            return source
        return source.batch(batch_size, "drop" if self.args.dataloader_drop_last else "pad")

    def _model_ranks(self) -> int:
        return int(self.get_tp_size() * self.get_cp_size())

    # Training

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """After a skip or a change of the data, `max_steps` may take more epochs than the length suggests."""
        epochs, *others = super().set_initial_training_values(args, dataloader)
        return sys.maxsize if self._training and args.max_steps > 0 else epochs, *others

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        if self._training and self.args.enable_jit_checkpoint:  # which may be saved in the middle of this step
            self._step_start = self.state.global_step, self._training.state_dict()
        return super().get_batch_samples(*args, **kwargs)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(inputs, _NoRows):
            return super().training_step(model, inputs, *args, **kwargs)
        loss = self.compute_loss
        with _replaced(self, compute_loss=lambda *args, **kwargs: 0 * loss(*args, **kwargs).nan_to_num()):
            return super().training_step(model, inputs.stand_in, *args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """The position comes first, so a checkpoint that Trainer can resume from always has it."""
        if self._training and self.args.should_save:
            step, position = self._step_start or (None, None)
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            position = position if step == self.state.global_step else self._training.state_dict()
            (folder / POSITION_FILE).write_text(json.dumps(position))
        super()._save_checkpoint(model, trial)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> Any:
        """The epoch to begin with, and how many of its batches Trainer is to read and discard: none."""
        start = super()._init_training_state(max_steps, steps_per_epoch, epochs, checkpoint, trial)
        self._first_epoch.loader, self._first_epoch.before = self._training, 0.0
        if not self._training or checkpoint is None or self.args.ignore_data_skip:
            return start
        if not (file := Path(checkpoint, POSITION_FILE)).exists():
            raise CheckpointError(
                f"{checkpoint} has no {POSITION_FILE}, so it was saved while training on other data. "
                "Set ignore_data_skip=True to read this dataset from the start of an epoch."
            )
        self._training.load_state_dict(json.loads(file.read_text()), self._changed)
        epoch = self._training.epoch
        self._first_epoch.before = max(0.0, (self.state.epoch or 0) - epoch)
        return epoch if self.state.global_step < max_steps else epochs, 0

    # Evaluation and prediction

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, _Collated):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        with (
            dataloader,
            _replaced(self, _evaluating=dataloader),
            _replaced(self, gather_function=self._gather),
            # Each rank's loss is then the mean over its own rows, and counts as often as `prediction_step` says.
            _replaced(self.args, average_tokens_across_devices=False, per_device_eval_batch_size=1),
        ):
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        return output._replace(num_samples=sum(gather_object([dataloader.all_rows])) // self._model_ranks())

    def _gather(self, values: Any) -> Any:
        if self.accelerator.process_index % self._model_ranks():  # a neighbour has the same rows
            values = no_rows(values)
        return gather_object(values) if self.args.eval_use_gather_object else gather_unequal(self.accelerator, values)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        empty = isinstance(inputs, _NoRows)
        loss, *results = super().prediction_step(model, inputs.stand_in if empty else inputs, *args, **kwargs)
        if self._evaluating and loss is not None:
            loss = loss.repeat(self._evaluating.rows)
        return loss, *(no_rows(results) if empty else results)


@contextlib.contextmanager
def _replaced(owner: object, **attributes: Any) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
