"""The distribution, installed outside the checkout in environments of its own."""

import re
import subprocess
import sys
import tomllib

import pytest

from tests.support import ROOT, write_ids

pytestmark = pytest.mark.timeout(900)

SCRIPT = """import dataset_client as dc
for batch in dc.distribute(dc.read_parquet("data/000.parquet").batch(3)):
    print(batch["id"])
"""


def run(*line, **options):
    done = subprocess.run(line, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def install(folder, *requirements):
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", *requirements)
    return folder / "venv/bin/python"


def check_script(python, folder, first_line=""):
    write_ids(folder / "data", [5])
    (folder / "protos").mkdir()
    for decoy in ("worker.py", "protos/__init__.py"):
        (folder / decoy).write_text("raise SystemExit('imported by mistake')")
    (folder / "script.py").write_text(first_line + SCRIPT)
    assert run(python, "script.py", cwd=folder) == "[0 1 2]\n[3 4]\n"


def test_from_a_git_url(tmp_path):
    check_script(install(tmp_path, f"git+{ROOT.as_uri()}"), tmp_path)


def test_from_a_wheel_beside_tensorflow(tmp_path, wheel):
    check_script(install(tmp_path, wheel, "tensorflow-cpu"), tmp_path, "import tensorflow\n")


def test_from_a_wheel_with_the_oldest_dependencies(tmp_path, wheel):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    oldest = [re.sub(r">=([\d.]+)", r"~=\1.0", requirement) for requirement in project["dependencies"]]
    python = install(tmp_path, wheel, *oldest, "pytest", "pytest-timeout", "psutil")
    check_script(python, tmp_path)
    tests = [
        "tests/core/test_pipelines.py",
        "tests/core/test_arrays.py",
        "tests/client/test_service.py",
        "tests/client/test_resume.py",
    ]
    run(python, "-m", "pytest", "-q", "-o", "addopts=", "-p", "no:cacheprovider", *tests, cwd=ROOT)
