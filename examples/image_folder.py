"""Reads a folder of images, with a subfolder for each class, as batches for training and for evaluation.

    python examples/image_folder.py photos/

It needs the `images` extra. Without a folder it also needs scikit-learn, and makes a small one from the two photographs
bundled there.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import dataset_client as dc


def build(folder: str) -> tuple[dc.Pipeline, dc.Pipeline]:
    # The holdout goes by name within the folder, so it stays the same wherever the folder is mounted.
    files = dc.read_files(folder, labels=True, extensions=["jpg", "jpeg", "png", "webp"]).map(add_key)
    held_out, rest = files.split(0.2, key="key")
    training = rest.shuffle(seed=0).decode_image("bytes", 224, crop="random", flip=True, to="image")
    evaluation = held_out.decode_image("bytes", 224, resize=256, to="image")
    return training.select("image", "label").batch(32), evaluation.select("image", "label").batch(32, remainder="pad")


def add_key(row: dict[str, object]) -> dict[str, object]:
    return {**row, "key": f"{row['label_name']}/{Path(str(row['path'])).name}"}


def write_samples(folder: Path) -> str:
    from sklearn.datasets import load_sample_image

    for name in "china", "flower":
        photo = load_sample_image(f"{name}.jpg")
        (folder / name).mkdir()
        for number in range(24):
            Image.fromarray(photo[2 * number :, 4 * number :]).save(folder / name / f"{number}.jpg")
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--service", help="a dispatcher's HOST:PORT; a local cluster by default")
    flags = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        training, evaluation = build(flags.folder or write_samples(Path(scratch)))
        with dc.distribute(training, flags.service) as dataset:
            print(dataset.element_spec)
            for epoch in range(2):  # each has its own order, crops and flips
                labels = np.concatenate([batch["label"] for batch in dataset])
                print(f"epoch {epoch}: {len(labels)} images, by class {np.bincount(labels).tolist()}")
        print(f"held out: {sum(batch['_valid'].sum() for batch in dc.distribute(evaluation, flags.service))} images")


if __name__ == "__main__":
    main()
