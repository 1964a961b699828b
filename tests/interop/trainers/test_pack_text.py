"""The text example, with the real GPT-2 tokenizer. It needs `transformers` and the Hugging Face Hub."""

import json
import re
import subprocess
import sys

import numpy as np
from transformers import AutoTokenizer

import dataset_client as dc
from examples import pack_text
from tests.support import DEADLINE, ROOT


def test_the_example_runs_on_a_local_cluster():
    script = ROOT / "examples" / "pack_text.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == 0, done.stderr
    assert float(re.fullmatch(r"20 batches of 8 x 1024: [\d,]+ tokens, ([\d.]+)% full\n", done.stdout)[1]) > 95


def test_segments_decode_to_the_documents_in_the_shares_asked_for(tmp_path, cluster):
    corpora = {
        name: [f"{name} {i}: naïve <|endoftext|> 日本語" + " word" * (i % 30) for i in range(300)]
        for name in ("web", "books")
    }
    for name, texts in corpora.items():
        (tmp_path / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    pipeline = pack_text.build([str(tmp_path / name) for name in corpora], [0.7, 0.3], 128, "best_fit")
    cluster.worker(processes=1)
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    found, tokens = set(), dict.fromkeys(corpora, 0)
    with dc.distribute(pipeline.take(500), cluster.target, timeout=DEADLINE) as dataset:
        for row in dataset:
            for segment in range(1, row["segment_ids"].max() + 1):
                *ids, end = row["tokens"][row["segment_ids"] == segment].tolist()
                assert end == 50256 and end not in ids
                found.add(text := tokenizer.decode(ids))
                tokens[text.split()[0]] += len(ids) + 1
    assert found == {*corpora["web"], *corpora["books"]}
    assert np.isclose(tokens["web"] / sum(tokens.values()), 0.7, atol=0.01)
