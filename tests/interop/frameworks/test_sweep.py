"""The benchmark of many cases runs."""

import subprocess
import sys
from pathlib import Path

WITH_A_BROKEN_PEER = """
from benchmarks.sweep import __main__ as sweep
from benchmarks.sweep.contenders import Entry, Peer

sweep.PEERS["broken"] = Peer("Broken", Entry("builtins:len"), lambda case: True)
sweep.main()
"""


def test_a_case_is_measured_beside_the_dataloader_and_the_ceiling_whatever_another_peer_does(tmp_path):
    flags = ["--seconds=0.05", f"--cache={tmp_path}", "--peers", "broken", "dataloader"]
    command = [sys.executable, "-c", WITH_A_BROKEN_PEER, "rows-1k", *flags]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], stdout=subprocess.PIPE, text=True)
    headings, _, cells = (line.strip("| ").split(" | ") for line in done.stdout.splitlines()[:3])
    row = dict(zip(headings, cells, strict=True))
    assert row["Case"] == "rows-1k"
    assert all(float(row[name].replace(",", "")) > 0 for name in ("Service, rows/s", "DataLoader", "Ceiling"))
    assert row["Broken"] == "failed"
    assert done.returncode == 1
