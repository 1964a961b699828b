"""The recipes run, and give what their page says. That for Keras is with TensorFlow's tests."""

import io
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import dataset_client as dc
from tests.core.sources.writers import write
from tests.core.stages.test_audio import encoded as encoded_sound
from tests.core.stages.test_audio import tones
from tests.core.stages.test_images import encoded, palette_mask, scene
from tests.docs import pages
from tests.docs.reader import as_a_reader, write_table  # noqa: F401
from tests.support import ids

pytestmark = pytest.mark.usefixtures("as_a_reader")


def first(pipeline):
    with dc.distribute(pipeline) as dataset:
        return next(iter(dataset))


def test_imagenet():
    for number, colour in enumerate(["black", "white"] * 2):
        write(Path(f"imagenet/train/{colour}/{number}.jpg"), encoded(Image.new("RGB", (40, 30), colour)))
    batch = first(pages.run("docs/recipes.md", "Imports", "ImageNet with mixup").imagenet.map(_means))
    assert batch["label"].shape == (4, 1000)
    np.testing.assert_allclose(batch["brightness"], batch["label"][:, 1], atol=1e-3)


def _means(batch):
    return {"brightness": batch["image"].mean(axis=(1, 2, 3)), "label": batch["label"]}


def test_segmentation():
    write_table("voc", image=[encoded(scene())], mask=[encoded(palette_mask(), "PNG")])
    batch = first(pages.run("docs/recipes.md", "Imports", "Segmentation").segmentation)
    assert (batch["image"].shape, batch["mask"].shape) == ((1, 512, 512, 3), (1, 512, 512))


def test_detection():
    image = Image.new("RGB", (80, 40))
    image.paste("white", (10, 20, 30, 30))
    objects = [{"bbox": [[10.0, 20, 20, 10]] * (i % 3), "category": [7] * (i % 3)} for i in range(8)]
    write_table("coco", image=[encoded(image, "PNG")] * 8, objects=objects)
    batch = first(pages.run("docs/recipes.md", "Imports", "Detection").detection)
    assert (batch["labels"] == 7).sum(axis=1).tolist() == batch["boxes_length"].tolist()
    some = batch["boxes_length"] > 0
    assert len(set(batch["boxes"][some, 0, 0])) == 2
    for pixels, box in zip(batch["image"][some], batch["boxes"][some, 0], strict=True):
        left, top, width, height = (box * 640).round().astype(int)
        assert pixels[top : top + height, left : left + width].mean() > 240


def test_speech():
    clips = [{"bytes": encoded_sound(tones(8000, seconds), 8000), "path": None} for seconds in (0.01, 1, 5)]
    write_table("speech", audio=clips, text=["", "one", "five"])
    batch = first(pages.run("docs/recipes.md", "Imports", "Speech with length buckets").speech)
    assert (batch["spectrum"].shape, batch["letters"].shape) == ((32, 800, 201), (32, 160))
    assert batch["spectrum_length"][:4].tolist() in ([498, 1, 98, 0], [498, 98, 1, 0])


def test_video():
    with av.open(file := io.BytesIO(), "w", format="mp4") as output:
        stream = output.add_stream("mpeg4", rate=25, width=32, height=32)
        frames = (av.VideoFrame.from_ndarray(np.full((32, 32, 3), 10 * i, np.uint8)) for i in range(20))
        output.mux([packet for frame in (*frames, None) for packet in stream.encode(frame)])
    write(Path("kinetics/fading/0.mp4"), file.getvalue())
    batch = first(pages.run("docs/recipes.md", "Imports", "Video clips").video)
    assert batch["clip"].shape == (4, 16, 112, 112, 3)
    np.testing.assert_allclose(np.diff(batch["clip"].mean(axis=(2, 3, 4))), 10, atol=3)


def test_balance():
    for label, count in enumerate([9000, 3000, 1000]):
        write_table(f"by_class/{label}", id=range(count))
    write_table("skewed", label=np.repeat(range(3), [9000, 900, 100]))
    page = pages.run("docs/recipes.md", "Imports", "Class-balanced sampling")
    assert np.bincount(first(page.balanced)["label"]).tolist() == [10, 10, 10]
    assert all(70 < count < 130 for count in np.bincount(ids(page.thinned, "label")))
