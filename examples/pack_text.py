"""Tokenises text with the GPT-2 tokenizer, packs it into sequences, and mixes the corpora by weight.

    python examples/pack_text.py 'web/*.jsonl.gz' 'books/*.jsonl' --weights 0.7 0.3

Each corpus is JSON Lines with a `text` field. Without any, it mixes two samples of code and prose from Python's own
library. It needs `pip install transformers`, and downloads the tokenizer from the Hugging Face Hub.
"""

import argparse
import functools
import json
import sysconfig
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pyarrow as pa
from transformers import AutoTokenizer, PreTrainedTokenizerBase

import dataset_client as dc


def tokenize(tokenizer: PreTrainedTokenizerBase, batch: dict[str, np.ndarray]) -> dict[str, pa.Array]:
    # A document that quotes the end marker does not end there.
    documents = tokenizer(batch["text"].tolist(), split_special_tokens=True, verbose=False)["input_ids"]
    return {"tokens": pa.array([[*ids, tokenizer.eos_token_id] for ids in documents], pa.list_(pa.int32()))}


def build(corpora: list[str], weights: list[float] | None, length: int, method: str) -> dc.Pipeline:
    # The tokenizer travels with the pipeline, so workers need no access to the Hub.
    to_tokens = functools.partial(tokenize, AutoTokenizer.from_pretrained("openai-community/gpt2"))
    packed = [
        dc.read_json(corpus, "text").shuffle(seed=0).map_batches(to_tokens).pack(length, method=method)
        for corpus in corpora
    ]
    # Packing comes first, so the weights are shares of tokens. Each corpus repeats as often as its share needs.
    return dc.mix([corpus.repeat() for corpus in packed], weights)


def write_samples(folder: Path) -> list[str]:
    modules = sorted(Path(sysconfig.get_path("stdlib"), "email").glob("*.py"))
    samples = {"code": [module.read_text("utf-8") for module in modules], "prose": topics.values()}
    for name, texts in samples.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return [str(folder / f"{name}.jsonl") for name in samples]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", nargs="*", help="a file, a folder or a glob for each corpus")
    parser.add_argument("--weights", nargs="+", type=float, help="each corpus's share of the tokens")
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--method", choices=["join", "best_fit"], default="best_fit")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--service", help="a dispatcher's HOST:PORT; a local cluster by default")
    flags = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        sequences = build(flags.corpora or write_samples(Path(folder)), flags.weights, flags.length, flags.method)
        tokens = slots = 0
        for batch in dc.distribute(sequences.take(8 * flags.steps).batch(8), flags.service):
            # A model attends within equal segment_ids, embeds `positions`, and takes no loss where the id is 0.
            tokens += np.count_nonzero(batch["segment_ids"])
            slots += batch["tokens"].size
    print(f"{flags.steps} batches of 8 x {flags.length}: {tokens:,} tokens, {tokens / slots:.1%} full")


if __name__ == "__main__":
    main()
