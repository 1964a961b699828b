"""The benchmark of many cases runs."""

import subprocess
import sys
from pathlib import Path

from benchmarks import sweep
from benchmarks.sweep_contenders import Entry, Peer


def test_a_case_is_measured_beside_the_dataloader_and_the_ceiling(tmp_path):
    command = [sys.executable, "-m", "benchmarks.sweep", "rows-1k", "--seconds=0.05", f"--cache={tmp_path}"]
    command += ["--peers", "dataloader"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], stdout=subprocess.PIPE, text=True, check=True)
    headings, _, cells = (line.strip("| ").split(" | ") for line in done.stdout.splitlines()[:3])
    row = dict(zip(headings, cells, strict=True))
    assert row["Case"] == "rows-1k"
    assert all(float(row[name].replace(",", "")) > 0 for name in ("Service, rows/s", "DataLoader", "Ceiling"))


def test_a_peer_that_fails_is_shown_and_the_sweep_goes_on(tmp_path, monkeypatch):
    monkeypatch.setitem(sweep.PEERS, "broken", Peer("Broken", Entry("builtins:len"), lambda case: True))
    report, complete = sweep.sweep(["rows-1k", "shm-small"], ["broken"], tmp_path, 0.05)
    assert [line.count("failed") for line in report.splitlines()[2:4]] == [1, 1]
    assert not complete
