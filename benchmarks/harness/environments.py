"""A virtual environment for each peer, so that none limits the versions another may use."""

import subprocess
import sys
import tomllib
from pathlib import Path

_USER_CODE = ("numpy", "pyarrow", "opencv-python-headless")
_SERVICE = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["dependencies"]

REQUIREMENTS = {
    "tensorflow": ("tensorflow-cpu==2.22.1", "pyarrow"),
    # Ray imports the HTTP part of fsspec even for local files.
    "ray": ("ray[data]==2.61.*", "fsspec[http]", *_USER_CODE),
    "grain": ("grain==0.2.19", *_USER_CODE),
    "torch": ("torch==2.13.0", *_USER_CODE),
}
# These can also run the service from the checkout.
REQUIREMENTS |= {f"{name}-adaptor": (*REQUIREMENTS[name], *_SERVICE) for name in ("tensorflow", "ray")}


def python_for(environment: str | None, cache: Path) -> Path:
    """Return the interpreter of a peer's environment, installing it if needed; `None` means this one."""
    if environment is None:
        return Path(sys.executable)
    requirements = REQUIREMENTS[environment]
    folder = cache / "environments" / environment
    python = folder / "bin" / "python"
    receipt = folder / "installed.txt"
    wanted = "\n".join([sys.version, *requirements])
    if not receipt.exists() or receipt.read_text() != wanted:
        print(f"Installing {' '.join(requirements)} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True, stdout=sys.stderr)
        receipt.write_text(wanted)
    return python
