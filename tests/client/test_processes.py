"""The local cluster and the commands, from real scripts and processes."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

import dataset_client as dc
from tests.support import DEADLINE, ROOT, command, ids, run_script


def test_a_script_with_no_guard_and_its_own_modules_that_shadow_ours(tmp_path):
    (tmp_path / "worker.py").write_text("import helpers\ndef shift(row): return {'id': row['id'] + helpers.STEP}")
    (tmp_path / "dispatcher.py").write_text("raise SystemExit('imported by mistake')")
    (tmp_path / "helpers.py").write_text("STEP = 10")
    (tmp_path / "lazy.py").write_text("FACTOR = 2")
    (tmp_path / "protos").mkdir()
    (tmp_path / "protos" / "__init__.py").write_text("raise SystemExit('imported by mistake')")
    script = """
import dataset_client as dc, worker
print("started")
class Scale:
    def __call__(self, batch):
        import lazy
        return {"id": batch["id"] * lazy.FACTOR}
limit = 26
pipeline = dc.range(5).map(worker.shift).map_batches(Scale).filter(lambda row: row["id"] < limit).batch(9)
print([batch["id"].tolist() for batch in dc.distribute(pipeline)])
"""
    done = run_script(tmp_path, script, env={**os.environ, "PYTHONPATH": str(tmp_path), "DATASET_SERVICE_PORT": "1"})
    assert (done.stdout, done.stderr) == ("started\n[[20, 22, 24]]\n", "")


def test_functions_that_have_no_file_as_in_a_notebook(tmp_path):
    cells = """import dataset_client as dc
def f(row): return {"id": row["id"] + 1}

print(list(dc.distribute(dc.range(1).map(f))))
def f(row): return {"id": row["id"] + 2}

print(list(dc.distribute(dc.range(1).map(f))))
"""
    done = subprocess.run([sys.executable, "-i"], input=cells, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[{'id': 1}]\n[{'id': 2}]\n"


def test_a_script_that_never_stops_its_servers_still_exits(tmp_path):
    script = """
import dataset_client as dc, dispatcher, worker
server = dispatcher.DispatchServer()
helper = worker.WorkerServer(server.target, processes=1)
rows = iter(dc.distribute(dc.range(9).repeat(), server.target))
print(next(rows))
"""
    done = run_script(tmp_path, script)
    assert (done.stdout, done.stderr) == ("{'id': 0}\n", "")


STUCK = """
import signal, sys, threading, dataset_client as dc
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore it
def stall(row):
    if row["id"] == 420:  # beyond the first block, whatever its size
        print("stuck", flush=True)
        threading.Event().wait()
    return row
for row in dc.distribute(dc.range(1000).map(stall)):
    if sys.argv[1] == "raise" and row["id"] == 50:
        input()
        raise RuntimeError("the trainer failed")
"""


@pytest.mark.parametrize("end", ["SIGKILL", "SIGINT", "raise"])
def test_the_local_cluster_ends_with_its_parent(end):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", STUCK, end], text=True, **pipes) as trainer:
        assert trainer.stdout.readline().startswith("stuck")
        servers = psutil.Process(trainer.pid).children(recursive=True)
        if end != "raise":
            trainer.send_signal(getattr(signal, end))
        _, errors = trainer.communicate("\n", DEADLINE)  # it ends when no process has these pipes open
    assert len(servers) >= 3
    assert errors.rstrip().endswith({"SIGKILL": "", "SIGINT": "KeyboardInterrupt", "raise": "the trainer failed"}[end])


@contextlib.contextmanager
def running(name, *flags, **settings):
    environment = {**os.environ, **{f"DATASET_SERVICE_{key}": value for key, value in settings.items()}}
    with subprocess.Popen([command(name), *flags], env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_the_commands_serve_and_end_cleanly_on_sigterm(tmp_path):
    with running("dataset-dispatcher", "--port", "0", WORK_DIR=str(tmp_path)) as dispatcher:
        target = dispatcher.stdout.readline().split()[-1]
        with running("dataset-worker", "--processes", "1", DISPATCHER=target) as worker:
            with dc.distribute(dc.range(5), target) as dataset:
                assert ids(dataset) == list(range(5))
            for process in (worker, dispatcher):
                process.terminate()
                assert process.wait(DEADLINE) == 0
    assert (tmp_path / "dispatcher.sqlite").exists()


def test_the_commands_report_mistakes_in_one_line(cluster):
    for line, message in [
        (["dataset-dispatcher", f"--port={cluster.dispatcher.port}"], f"{cluster.dispatcher.port}: the port is in use"),
        (["dataset-dispatcher", "--host=0.0.0.0"], "--plaintext"),
        (["dataset-worker", "--dispatcher=nowhere"], "HOST:PORT.*'nowhere'"),
        (["dataset-worker"], "required: --dispatcher"),
    ]:
        done = subprocess.run([command(line[0]), *line[1:]], capture_output=True, text=True, timeout=DEADLINE)
        assert done.returncode and re.search(message, done.stderr.splitlines()[-1]) and "Traceback" not in done.stderr


def test_the_example_learns_the_digits():
    done = subprocess.run([sys.executable, ROOT / "examples" / "digits.py"], capture_output=True, text=True, check=True)
    assert float(re.fullmatch(r"Held-out accuracy: ([\d.]+)%\n", done.stdout)[1]) >= 95
