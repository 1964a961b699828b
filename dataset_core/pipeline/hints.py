"""What to write instead, for those who pass a pipeline or a dataset to another library's loader."""

HUGGING_FACE = (
    "With Accelerate, iterate dataset_client.torch.accelerate.Loader(accelerator, pipeline), with no DataLoader and "
    "no skip_first_batches. For Trainer, pass the pipeline to dataset_client.torch.transformers.Trainer."
)
NO_INDEX = (
    "it is a stream, and has no rows by number. Iterate it, or use take and skip. For PyTorch, wrap it in "
    f"dataset_client.torch.IterableDataset. {HUGGING_FACE}"
)
