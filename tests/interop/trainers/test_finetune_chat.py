"""The fine-tuning example, with its real model. It needs the Hugging Face Hub."""

import json
import shutil
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import dataset_client as dc
from examples import finetune_chat

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.timeout(600)


def write_chats(path, chats):
    roles = ("user", "assistant")
    lines = ({"messages": [{"role": roles[i % 2], "content": text} for i, text in enumerate(each)]} for each in chats)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def test_only_answers_have_a_loss_and_packed_chats_do_not_see_each_other(tmp_path):
    chats = [["Hi", "Hello, 世界", "Bye?", "Bye."], ["2 + 2", "4"], ["Too long", "word " * 200]]
    tokenizer, source = AutoTokenizer.from_pretrained(MODEL), dc.read_json(write_chats(tmp_path / "a.jsonl", chats))
    (batch,) = finetune_chat.build(source, tokenizer, 128).batch(8)
    assert batch["labels"].shape == (1, 128)
    answers = tokenizer.decode(batch["labels"][batch["labels"] >= 0])
    assert sorted(answers.split("<|im_end|>")) == ["", "4", "Bye.", "Hello, 世界"]

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False)

    @torch.no_grad()
    def summed_loss(columns):
        inputs = {name: torch.tensor(values).long().reshape(1, -1) for name, values in columns.items()}
        return model(**inputs, num_items_in_batch=1).loss.item()

    alone = [summed_loss(finetune_chat.encode(tokenizer, row)) for row in source.take(2)]
    assert summed_loss(batch) == pytest.approx(sum(alone), rel=1e-4)


def test_a_second_run_continues_with_the_same_loss(tmp_path, monkeypatch, service):
    chats = write_chats(tmp_path / "a.jsonl", [[f"{n} squared?", f"That makes {n * n}."] for n in range(20)])
    flags = [chats, "--output", tmp_path / "run", "--length", 64, "--steps", 2, "--save-every", 1]
    monkeypatch.setattr(sys, "argv", ["finetune_chat.py", *map(str, flags)])
    monkeypatch.setenv("DATASET_SERVICE_ADDRESS", service)
    runs, last = [], tmp_path / "run/checkpoint-2"
    try:
        for _ in range(2):
            finetune_chat.main()
            losses = [each["loss"] for each in json.loads((last / "trainer_state.json").read_text())["log_history"]]
            first_saved = (tmp_path / "run/checkpoint-1/trainer_state.json").stat().st_mtime_ns
            runs.append((losses, json.loads((last / "dataset_position.json").read_text()), first_saved))
            shutil.rmtree(last)  # as if the run had died before it
    finally:
        shutil.rmtree(tmp_path / "run")  # gigabytes
    assert runs[0] == runs[1]
    assert runs[0][0][1] < runs[0][0][0]
