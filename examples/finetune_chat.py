"""Fine-tunes a small language model on chats, under Hugging Face's Trainer. Run it again, and it resumes.

    python examples/finetune_chat.py 'chats/*.jsonl' --output run
    torchrun --nproc-per-node 2 examples/finetune_chat.py 'chats/*.jsonl' --output run

Each line is {"messages": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}, ...]}. Without
files, it teaches a few sums. It needs `pip install ".[transformers]"`, and downloads the model from the Hub.
"""

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import dataset_client as dc
from dataset_client.torch.transformers import Trainer

NO_LOSS = -100


def encode(tokenizer: Any, row: dict[str, Any]) -> dict[str, np.ndarray]:
    """Only what the assistant says has labels, up to and with the marker that ends its turn."""
    messages, render = row["messages"], functools.partial(tokenizer.apply_chat_template, tokenize=False)
    text = render(messages)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    ids, ends = np.array(encoded["input_ids"], np.int32), np.array(encoded["offset_mapping"])[:, 1]
    labels = np.full_like(ids, NO_LOSS)
    for turn in (turn for turn, message in enumerate(messages) if turn and message["role"] == "assistant"):
        prompt, answered = render(messages[:turn], add_generation_prompt=True), render(messages[: turn + 1]).rstrip()
        if not (text.startswith(answered) and answered.startswith(prompt)):
            raise ValueError("this model's chat template rewrites earlier turns, so its answers cannot be marked")
        answer = (ends > len(prompt)) & (ends <= len(answered))
        labels[answer] = ids[answer]
    return {"input_ids": ids, "labels": labels}


def for_the_model(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    # Given no attention_mask and no cache, the model attends only within a run of rising positions: within one chat.
    return {"input_ids": batch["input_ids"], "labels": batch["labels"], "position_ids": batch["positions"]}


def build(chats: dc.Pipeline, tokenizer: Any, length: int) -> dc.Pipeline:
    return (
        chats.shuffle(seed=0)
        .map(functools.partial(encode, tokenizer))
        .pack(length, pad={"labels": NO_LOSS}, overflow="drop")  # splitting would leave answers without their prompts
        .map_batches(for_the_model)
    )


def sums() -> Iterator[dict[str, Any]]:
    for a, b in np.ndindex(20, 20):
        question, answer = f"What is {a} plus {b}?", f"By my count, {a + b}."
        yield {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("chats", nargs="*", help="files, folders or globs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on the Hub, or a folder")
    parser.add_argument("--output", default="finetuned", help="the folder for checkpoints")
    parser.add_argument("--length", type=int, default=512, help="of a packed row; longer chats are left out")
    parser.add_argument("--batch", type=int, default=1, help="rows for each rank")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save-every", type=int, default=5)
    flags = parser.parse_args()

    arguments = TrainingArguments(
        flags.output,
        per_device_train_batch_size=flags.batch,
        max_steps=flags.steps,
        save_steps=flags.save_every,
        save_total_limit=2,
        logging_steps=1,
        use_cache=False,
        use_cpu=not torch.accelerator.is_available(),
    )
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    chats = dc.read_json(flags.chats, "messages") if flags.chats else dc.from_generator(sums, shard_rows=400)
    trainer = Trainer(model, arguments, train_dataset=build(chats, tokenizer, flags.length))
    trainer.train(resume_from_checkpoint=get_last_checkpoint(flags.output))
    if trainer.is_world_process_zero():
        tokenizer.save_pretrained(get_last_checkpoint(flags.output))
        print(f"The model is in {get_last_checkpoint(flags.output)}")


if __name__ == "__main__":
    main()
