"""The benchmark of many cases runs."""

import subprocess
import sys
from pathlib import Path


def test_a_case_is_measured_beside_the_dataloader_and_the_ceiling(tmp_path):
    command = [sys.executable, "-m", "benchmarks.sweep", "rows-1k", "--seconds=0.05", f"--cache={tmp_path}"]
    command += ["--peers", "dataloader"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], stdout=subprocess.PIPE, text=True, check=True)
    headings, _, cells = (line.strip("| ").split(" | ") for line in done.stdout.splitlines()[:3])
    row = dict(zip(headings, cells, strict=True))
    assert row["Case"] == "rows-1k"
    assert all(float(row[name].replace(",", "")) > 0 for name in ("Service, rows/s", "DataLoader", "Ceiling"))
