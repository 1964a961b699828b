"""Refusing loaders of other libraries that would lose rows without a word. It imports none of them."""

import inspect
import traceback

from dataset_core.errors import ConflictError
from dataset_core.pipeline.hints import HUGGING_FACE

# They only pass batches on, so whoever calls them is the reader.
_GO_BETWEENS = (
    "torch.utils.data",
    "dataset_client.dataset",
    "dataset_client.torch.dataset",
    "dataset_client.torch.accelerate",
    __name__,
)


def refuse_other_loaders() -> None:
    """They divide each rank's share again, read ahead of the position, set the epoch back and count filler rows.

    Nothing but the stack tells a dataset who reads it: Accelerate wraps it without asking it anything.
    """
    modules = [frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(inspect.currentframe())]
    reader = next((module for module in modules if not module.startswith(_GO_BETWEENS)), "")
    if "accelerate.data_loader" in modules or reader == "transformers.trainer":
        raise ConflictError(
            "this dataset divides its rows among the ranks and keeps its own position, so the loaders of Accelerate "
            f"and of transformers.Trainer would lose or repeat rows. {HUGGING_FACE}"
        )
