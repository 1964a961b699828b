"""Time to the first batch on a running cluster, beside another release's in the same run.

python -m benchmarks.first_batch [REVISION]       # by default that of release 0.2.0
"""

import contextlib
import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness.servers import print_table, spread

ROOT, RELEASE, REPEATS = Path(__file__).parents[1], "a97b604", 9
MODULE = "import numpy as np\nSCALE = 2\ndef scale(batch): return {'x': np.sqrt(batch['id']) * SCALE}\n"
PIPELINES = {
    "no function": "dc.range(10_000).batch(32)",
    "a lambda, by rows": "dc.range(10_000).map(lambda row: {'x': row['id'] * 2}).batch(32)",
    "a function of an own module": "dc.range(10_000).map_batches(ops.scale).batch(32)",
    "a function that uses Pillow": "dc.range(10_000).map(lambda row: {'x': Image.new('L', (1, 1)).width}).batch(32)",
}
TRAINER = """import sys, time, dataset_client as dc, ops
from PIL import Image
for line in sys.stdin:
    pipeline, began = eval(line), time.perf_counter()
    with dc.distribute(pipeline, sys.argv[1]) as dataset:
        next(iter(dataset))
        seconds = time.perf_counter() - began
    print(1e3 * seconds, flush=True)
"""


def trainer(stack: contextlib.ExitStack, tree: Path, folder: Path) -> "subprocess.Popen[str]":
    """With servers of the same tree. It answers each line, a pipeline, with milliseconds."""

    def start(*arguments: str, cwd: Path = tree) -> "subprocess.Popen[str]":
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {**os.environ, "PYTHONPATH": str(tree)}}
        return stack.enter_context(subprocess.Popen([sys.executable, *arguments], cwd=cwd, text=True, **options))

    flags = ["--log-level=error", "--exit-with-stdin"]
    target = start("-m", "dispatcher", "--port=0", *flags).stdout.readline().split()[-1]
    start("-m", "worker", f"--dispatcher={target}", *flags)
    return start("-c", TRAINER, target, cwd=folder)


def first_batch(process: "subprocess.Popen[str]", pipeline: str) -> float:
    time.sleep(0.3)  # for the last job's work to end
    print(pipeline, file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def main() -> None:
    revision, table = sys.argv[1] if sys.argv[1:] else RELEASE, []
    os.environ["DATASET_SERVICE_TOKEN"] = secrets.token_hex(16)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        (other := Path(name) / "other").mkdir()
        archive = subprocess.check_output(["git", "archive", revision], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", other], input=archive, check=True)
        (Path(name) / "ops.py").write_text(MODULE)
        trainers = [trainer(stack, tree, Path(name)) for tree in (other, ROOT)]
        for process in trainers:
            first_batch(process, "dc.range(1)")
        for label, pipeline in PIPELINES.items():
            theirs, ours = zip(*([first_batch(p, pipeline) for p in trainers] for _ in range(REPEATS)), strict=True)
            longer = statistics.median(ours) - statistics.median(theirs)
            table.append([label, spread(theirs, 0), spread(ours, 0), f"{longer:+.0f}"])
    print_table(["First batch (ms)", revision, "This tree", "Longer by"], table)


if __name__ == "__main__":
    main()
