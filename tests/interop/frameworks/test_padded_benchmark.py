"""The benchmark of padded batches runs."""

import subprocess
import sys

from tests.support import ROOT


def test_tokens_are_measured_beside_the_dataloader(tmp_path):
    flags = ["--seconds=0.05", "--repeats=1", f"--cache={tmp_path}", "--peers", "dataloader"]
    command = [sys.executable, "-m", "benchmarks.padded", "tokens", *flags]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    headings, _, cells = (line.strip("| ").split(" | ") for line in done.stdout.splitlines()[:3])
    row = dict(zip(headings, cells, strict=True))
    assert all(float(row[name].split()[0].replace(",", "")) > 0 for name in ("dataset-service", "DataLoader"))
