"""Copies the host user's token to where Compose's containers can read it, making it first if need be.

The token file is for its owner's eyes only, and the containers may run as someone else, so this runs as root.
"""

import argparse
import os
from pathlib import Path

from dataset_core.net.security import resolve_token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="the user's configuration folder")
    parser.add_argument("reference", type=Path, help="a file of the user's")
    parser.add_argument("target", type=Path)
    flags = parser.parse_args()

    owner = flags.config.stat()
    if owner.st_uid == 0 and not any(flags.config.iterdir()):  # Docker has just made the missing folder
        owner = flags.reference.stat()
        os.chown(flags.config, owner.st_uid, owner.st_gid)
    os.environ["XDG_CONFIG_HOME"] = str(flags.config)
    os.setegid(owner.st_gid)
    os.seteuid(owner.st_uid)
    token = resolve_token(None)
    os.seteuid(0)
    flags.target.write_text(token)
    flags.target.chmod(0o644)  # only the containers that mount the volume can see it


if __name__ == "__main__":
    main()
