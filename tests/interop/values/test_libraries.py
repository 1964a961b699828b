"""Functions written for other libraries, run with the real ones."""

import json
import os

import albumentations
import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import tokenizers
import torch
import transformers

import dataset_client as dc

TEMPLATE = "{% for message in messages %}<{{ message['role'] }}> {{ message['content'] }} {% endfor %}"


def test_a_chat_template(tmp_path, service):
    words = ["?", "<user>", "<assistant>", *map(str, range(5))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE)
    chats = [[{"role": ("user", "assistant")[t % 2], "content": str(t)} for t in range(n)] for n in range(1, 6)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    pipeline = dc.read_json(tmp_path).map(lambda row: tokenizer.apply_chat_template(row["messages"], return_dict=True))
    with dc.distribute(pipeline, service) as dataset:
        got = [row["input_ids"].tolist() for row in dataset]
    assert got == [tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"] for chat in chats]


class Augment:
    def __init__(self):
        steps = [albumentations.RandomCrop(8, 8), albumentations.OneOf([albumentations.GaussNoise()], p=1)]
        self.transform = albumentations.Compose(steps)

    def __call__(self, row):
        image = self.transform(image=np.full((16, 16, 3), 128, np.uint8))["image"]
        return {"image": image, "process": os.getpid()}


def test_albumentations_draws_differ_and_repeat_on_two_executors(monkeypatch):
    def epoch(batches):
        rows = [(image.tobytes(), pid) for b in batches for image, pid in zip(b["image"], b["process"], strict=True)]
        return [image for image, _ in rows], {pid for _, pid in rows}

    monkeypatch.setenv("DATASET_SERVICE_PROCESSES", "2")
    try:
        for function in (Augment(), Augment):
            pipeline = dc.range(4000).map(function).batch(100)
            with dc.distribute(pipeline) as dataset:
                (first, some), (second, more) = epoch(dataset), epoch(dataset)
            assert len(set(first + second)) == 8000
            assert epoch(pipeline)[0] == first
        assert len(some | more) == 2
    finally:
        dc.shutdown()


class Tagged(torch.Tensor):
    """As torchvision's `tv_tensors` are: its transforms go by the type."""


class Noise:
    def __init__(self):
        self.generator, self.buffer = torch.Generator(), torch.zeros(2)

    def __call__(self, row):
        return {"x": self.buffer.uniform_(generator=self.generator).as_subclass(Tagged)}


def test_tensors_pass_between_maps_with_their_own_generator_and_buffer(service):
    pipeline = dc.range(600).map(Noise()).map(lambda row: {**row, "type": type(row["x"]).__name__}).batch(600)
    with dc.distribute(pipeline, service) as dataset:
        (batch,) = dataset
    assert set(batch["type"]) == {"Tagged"} and len(np.unique(batch["x"], axis=0)) == 600
    assert np.array_equal(batch["x"], next(iter(pipeline))["x"])


def test_tensors_may_be_returned():
    def make(row):
        x = torch.full((2,), row["id"], dtype=torch.bfloat16, requires_grad=True)
        return {"x": x, "list": [x.float(), x[:1].float()], "scalar": torch.tensor(row["id"])}

    (batch,) = dc.range(3).map(make).batch(3)
    assert (batch["x"].dtype.name, batch["x"].tolist()) == ("bfloat16", [[n, n] for n in range(3)])
    assert [[part.tolist() for part in row] for row in batch["list"]] == [[[n, n], [n]] for n in range(3)]
    assert batch["scalar"].tolist() == [0, 1, 2]
    listed = dc.range(3).map_batches(lambda b: {"x": [torch.ones(n, dtype=torch.bfloat16) for n in b["id"]]})
    assert [row["x"].tolist() for row in listed] == [[], [1], [1, 1]]


def test_a_data_frame_keeps_its_nulls_and_zones():
    frame = pd.DataFrame(
        {
            "n": pd.array([2**60 + 1, None], "Int64"),
            "text": ["a", None],
            "kind": pd.Categorical(["x", "y"]),
            "time": pd.to_datetime([0, None], unit="s", utc=True),
            "list": [[1], np.nan],
        }
    ).set_index(pd.Index([7, 3]))
    (batch,) = dc.range(1).map_batches(lambda b: frame).batch(2).iterate(batch_format="arrow")
    assert batch.to_pylist() == pa.Table.from_pandas(frame, preserve_index=False).to_pylist()
    zoned = pa.record_batch({"time": pa.array([1, None], pa.timestamp("ms", "Asia/Tokyo"))})
    (batch,) = dc.from_arrow(zoned).map_batches(lambda b: pd.DataFrame(b)).batch(2).iterate(batch_format="arrow")
    assert batch == zoned


def test_hugging_face_arrays(tmp_path, service):
    values = np.arange(24).reshape(4, 2, 3)
    features = datasets.Features({"a": datasets.Array2D((2, 3), "int64")})
    data = datasets.Dataset.from_dict({"a": values}, features=features)
    data.to_parquet(tmp_path / "a.parquet")
    for source in (dc.read_parquet(tmp_path), dc.from_arrow(data.data.table)):
        picked = source.map_batches(lambda b: {"a": b["a"][b["a"][:, 0, 0] > 0]}).batch(4)
        with dc.distribute(picked, service) as dataset:
            assert [batch["a"].tolist() for batch in dataset] == [values[1:].tolist()]
