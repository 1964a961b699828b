"""The image folder example, on the local cluster."""

import re
import subprocess
import sys

from tests.support import DEADLINE, ROOT


def test_every_image_is_trained_on_or_held_out():
    script = ROOT / "examples" / "image_folder.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == 0, done.stderr
    first, second, held_out = map(int, re.findall(r"(\d+) images", done.stdout))
    assert first == second == 48 - held_out and 0 < held_out < 20
    assert "(None, 224, 224, 3)" in done.stdout
