"""decode_image, against Pillow as the reference decoder."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import dataset_client as dc
from benchmarks.harness import pipelines, workloads
from dataset_core.stages.images import Framing
from tests.core.stages.helpers import check_everywhere, same
from tests.support import ids


def scene(height=96, width=128):
    """Smooth, and unlike any turn or mirror image of itself. Red and green tell a pixel's column and row."""
    y, x = np.meshgrid(np.linspace(0, 255, height), np.linspace(0, 255, width), indexing="ij")
    return Image.fromarray(np.dstack([x, y, 128 + 100 * np.sin(x / 20) * np.cos(y / 15)]).round().astype(np.uint8))


def encoded(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **({"quality": 95} if kind == "JPEG" else {}), **options)
    return file.getvalue()


def source(*files):
    return dc.from_arrow(pa.table({"id": range(len(files)), "image": pa.array(files, pa.binary())}))


def decoded(file, *arguments, **options):
    (row,) = source(file).decode_image("image", *arguments, **options)
    return row["image"]


def distance(pixels, reference):
    assert pixels.shape == np.atleast_3d(reference).shape and pixels.dtype == np.uint8
    return np.abs(pixels.astype(int) - np.atleast_3d(reference)).mean()


def test_it_keeps_the_contract(service):
    files = [encoded(scene(30 + i, 60 - i), "PNG" if i % 3 else "JPEG") for i in range(20)]
    check_everywhere(source(*files).shuffle().decode_image(size=8, crop="random", flip=True), 3, service)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [*((mode, "JPEG") for mode in ("RGB", "L", "CMYK")), *((mode, "PNG") for mode in ("RGB", "L", "P", "1"))]
    + [("RGB", kind) for kind in ("WEBP", "GIF", "BMP", "TIFF", "PPM")],
)
@pytest.mark.parametrize("wanted", ["RGB", "L"])
def test_colour_modes_and_formats(mode, kind, wanted):
    file = encoded(scene().convert(mode), kind)
    assert distance(decoded(file, mode=wanted), Image.open(io.BytesIO(file)).convert(wanted)) < 0.5


def test_transparency_is_laid_on_white_and_16_bits_are_scaled():
    rgba = Image.fromarray(np.array([[[9, 9, 9, 0], [0, 0, 0, 255], [0, 0, 0, 128]]], np.uint8))
    for image in rgba, rgba.convert("LA"), rgba.quantize():
        assert decoded(encoded(image, "PNG"))[0, :, 0].tolist() == [255, 0, 127]
    keyed = encoded(rgba.convert("RGB"), "PNG", transparency=(9, 9, 9))
    assert decoded(keyed)[0, :, 0].tolist() == [255, 0, 0]
    deep = Image.fromarray(np.array([[0, 0x8000, 0xFFFF]], np.uint16))
    assert decoded(encoded(deep, "PNG"))[0, :, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize(("orientation", "stored"), list(enumerate([0, 3, 1, 5, 2, 6, 4], start=2)))
def test_exif_orientation(kind, orientation, stored):
    exif = Image.Exif()
    exif[0x112] = orientation
    file = encoded(scene().transpose(Image.Transpose(stored)), kind, exif=exif)
    assert distance(decoded(file), scene()) < 2
    assert distance(decoded(file, 24), scene().resize((24, 24), Image.BOX, (16, 0, 112, 96))) < 3


@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}, {"restart_marker_rows": 1}]
)
def test_stopping_below_the_crop_changes_no_pixel(options):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (201, 37, 3), np.uint8))
    file = encoded(noise, comment=encoded(scene(8, 8)), **options)  # the comment stands in for a thumbnail
    assert distance(decoded(file, 37), np.asarray(Image.open(io.BytesIO(file)))[82:119]) == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    ("size", "options", "box"),
    [
        (224, {}, (62, 0, 437, 375)),
        (224, {"resize": 256}, (86, 23, 414, 351)),
        ((100, 200), {}, (0, 62, 500, 312)),
        ((40, 30), {"crop": "none"}, (0, 0, 500, 375)),
        (90, {}, (62, 0, 437, 375)),
        (600, {}, (62, 0, 437, 375)),
    ],
)
def test_resizing_and_centre_crops(kind, size, options, box):
    pixels = decoded(encoded(scene(375, 500), kind), size, **options)
    assert distance(pixels, scene(375, 500).resize(pixels.shape[1::-1], Image.BILINEAR, box)) < 3
    assert pixels.shape[:2] == (size if isinstance(size, tuple) else (size, size))


def test_shrinking_far_does_not_alias():
    stripes = Image.fromarray(np.tile(np.array([0, 255], np.uint8), (320, 160)))
    for kind in "JPEG", "PNG":
        assert np.ptp(decoded(encoded(stripes, kind), 23)) < 30


def test_the_images_workload_gives_the_pixels_of_a_reference_decoder(tmp_path, monkeypatch):
    from sklearn.datasets import load_sample_image

    file = encoded(Image.fromarray(load_sample_image("flower.jpg")[:375, 70:570]))
    (folder := workloads.input_folder("images", tmp_path)).mkdir(parents=True)
    pq.write_table(pa.table({"image": [file] * 64, "label": np.zeros(64, np.int32)}), folder / "a.parquet")
    boxes, choose = [], Framing._random
    monkeypatch.setattr(Framing, "_random", lambda *arguments: boxes.append(choose(*arguments)) or boxes[-1])
    batch = next(iter(pipelines.images(tmp_path)))
    workloads.WORKLOADS["images"].check(batch)
    photo = Image.open(io.BytesIO(file))
    crops = [photo.crop((x, y, x + w, y + h)).resize((224, 224), Image.BILINEAR) for y, x, h, w in boxes[-64:]]
    thumbnails = np.array(crops)[:, ::16, ::16].astype(int)
    for pixels in batch["image"]:  # the shuffle's window puts them in another order
        nearest = np.abs(thumbnails - pixels[::16, ::16]).sum(axis=(1, 2, 3)).argmin()
        assert distance(pixels, crops[nearest]) < 2


def test_random_crops_and_flips_follow_their_ranges_and_differ_between_epochs():
    pipeline = source(*[encoded(scene(200, 200))] * 200).decode_image(
        size=32, crop="random", scale=(0.2, 0.6), flip=True
    )
    (first,), (second,) = (pipeline.batch(200).iterate(epoch=epoch) for epoch in (0, 1))
    pixels = first["image"] / 255 * 32 / 31
    widths, heights = (
        (pixels[:, :, -1, 0] - pixels[:, :, 0, 0]).mean(1),
        (pixels[:, -1, :, 1] - pixels[:, 0, :, 1]).mean(1),
    )
    areas, ratios = np.abs(widths) * heights, np.abs(widths) / heights
    assert 0.18 < areas.min() < 0.24 and 0.56 < areas.max() < 0.63
    assert 0.7 < ratios.min() < 0.8 and 1.25 < ratios.max() < 1.4
    assert 70 < (widths < 0).sum() < 130
    assert (first["image"] != second["image"]).any(axis=(1, 2, 3)).all()


def test_a_folder_with_a_misnamed_and_a_broken_file(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encoded(scene(), "PNG"))
    (tmp_path / "b.jpg").write_bytes(encoded(scene())[:-900])
    pipeline = dc.read_files(tmp_path).decode_image("bytes", to="image")
    with pytest.raises(dc.SourceError, match=r"b\.jpg.*truncated"):
        list(pipeline)
    (row,) = pipeline.skip_errors(1)
    assert distance(row["image"], scene()) == 0


PNG = encoded(scene(), "PNG")


@pytest.mark.parametrize("bad", [None, b"", b"<html>", PNG[:200], PNG[:200] + bytes(99) + PNG[299:]], ids=range(5))
def test_a_bad_image_is_named_or_skipped(bad):
    pipeline = source(encoded(scene()), bad, encoded(scene())).decode_image(size=8)
    with pytest.raises(dc.SourceError, match="'image' in row 1"):
        list(pipeline)
    assert ids(pipeline.skip_errors(1)) == [0, 2]


def test_the_image_structs_of_hugging_face():
    (row,) = dc.from_arrow(pa.table({"image": [{"bytes": encoded(scene(), "PNG"), "path": "a"}]})).decode_image()
    assert distance(row["image"], scene()) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"column": "id"}, "must hold the bytes"),
        ({"to": "id"}, "exists already"),
        ({"crop": "random"}, "need the output's size"),
        ({"size": 224, "resize": 200}, "at least 224"),
        ({"size": (1, 2, 3)}, "height, width"),
        ({"size": 8, "scale": (0.5, 2)}, "scale must be"),
        ({"mode": "BGR"}, "mode must be"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        list(source(b"").decode_image(**options))


@pytest.mark.parametrize("shape", [(20, 640), (640, 20), (16, 112), (32, 100)])
def test_one_side_shrinks_and_the_other_does_not(shape):
    stripes = np.indices(shape)[int(shape[1] > shape[0])] % 3 == 0
    image = Image.fromarray(stripes.astype(np.uint8) * 255)
    pixels = decoded(encoded(image, "PNG"), 32, crop="none", mode="L")
    assert distance(pixels, image.resize((32, 32), Image.BILINEAR)) < 20


@pytest.mark.parametrize("kind", [pa.binary(), pa.null()])
def test_an_image_that_holds_only_a_path(kind, tmp_path):
    def read(path):
        column = pa.array([{"path": str(path)}], pa.struct({"bytes": kind, "path": pa.string()}))
        return next(iter(dc.from_arrow(pa.table({"image": column})).decode_image()))["image"]

    scene().save(tmp_path / "a.png")
    assert distance(read(tmp_path / "a.png"), scene()) == 0
    with pytest.raises(dc.SourceError, match=r"only the path .*b\.png.*no such file"):
        read(tmp_path / "b.png")
    with pytest.raises(dc.SourceError, match=r"only the path 'a\.png'.*absolute"):
        read("a.png")


def palette_mask(height=96, width=128):
    """Each index tells its pixel's place among 8 by 8 cells, as red and green do in a scene."""
    rows, columns = np.meshgrid(np.arange(height) * 8 // height, np.arange(width) * 8 // width, indexing="ij")
    mask = Image.fromarray((rows * 24 + columns * 3).astype(np.uint8))
    mask.putpalette(np.random.default_rng(0).integers(0, 256, 768, np.uint8).tobytes())
    return mask


def with_masks(images, masks):
    return dc.from_arrow(pa.table({"id": range(len(images)), "image": images, "mask": masks}))


def test_a_mask_gets_its_images_crop_and_flip_and_keeps_its_indices(service):
    rows = with_masks([encoded(scene())] * 12, [encoded(palette_mask(), "PNG", transparency=3)] * 12)
    options = {"size": (24, 32), "crop": "random", "flip": True}
    with dc.distribute(rows.decode_image(mask="mask", **options).batch(12), service) as dataset:
        (batch,) = dataset
    assert batch["mask"].shape == (12, 24, 32) and batch["mask"].dtype == np.uint8
    assert not (batch["mask"] % 3).any()
    assert np.abs(batch["image"][..., 0] / 32 - 0.5 - batch["mask"] % 24 // 3).max() < 0.7
    assert np.abs(batch["image"][..., 1] / 32 - 0.5 - batch["mask"] // 24).max() < 0.7
    (alone,) = rows.decode_image(**options).batch(12)
    np.testing.assert_array_equal(batch["image"], alone["image"])


@pytest.mark.parametrize("mode", ["P", "L", "1", "I;16"])
def test_mode_p_gives_the_stored_numbers(mode):
    indices = np.asarray(palette_mask()) % (2 if mode == "1" else 255)
    images = {"P": palette_mask(), "L": Image.fromarray(indices), "1": Image.fromarray(indices > 0)}
    file = encoded(images.get(mode) or Image.fromarray(indices.astype(np.uint16)), "PNG")
    assert distance(decoded(file, mode="P"), indices) == 0
    assert distance(decoded(file, (48, 32), crop="none", mode="P"), indices[1::2, 2::4]) == 0


def test_a_mask_that_does_not_fit_is_named_or_skipped():
    masks = [encoded(each, "PNG") for each in (palette_mask(), palette_mask(90), scene())]
    rows = with_masks([encoded(scene())] * 3, masks)
    with pytest.raises(dc.SourceError, match=r"'mask' in row 1: .* are \(90, 128\), and its image's are \(96, 128\)"):
        list(rows.decode_image(size=8, mask="mask"))
    with pytest.raises(dc.SourceError, match="3 channel"):
        list(rows.skip(2).decode_image(size=8, mask="mask"))
    assert ids(rows.decode_image(size=8, mask="mask").skip_errors(2)) == [0]


@pytest.mark.parametrize("size", [(30, 40), (200, 150)])
@pytest.mark.parametrize("interpolation", ["nearest", "bicubic", "lanczos", "area"])
def test_interpolations_are_pillows(interpolation, size):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8))
    reference = image.resize(size[::-1], Image.Resampling[interpolation.upper().replace("AREA", "BOX")])
    pixels = decoded(encoded(image, "PNG"), size, crop="none", interpolation=interpolation)
    assert distance(pixels, np.asarray(reference)) == 0


def test_decoded_arrays_are_cropped_as_their_files_would_be():
    sizes = [(40 + 9 * i, 70 - i) for i in range(6)]
    rows = with_masks(*([encoded(make(*size), "PNG") for size in sizes] for make in (scene, palette_mask)))
    options = {"size": 16, "crop": "random", "flip": True, "mask": "mask"}
    (twice,) = rows.decode_image(mask="mask").decode_image(**options).batch(6)
    (once,) = rows.map(same).decode_image(**options).batch(6)
    np.testing.assert_array_equal(twice["image"], once["image"])
    np.testing.assert_array_equal(twice["mask"], once["mask"])


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_arrays_of_any_channels_and_nested_lists(mode):
    pixels, nested = np.asarray(scene(6, 8).convert(mode)), pa.list_(pa.list_(pa.uint8()))
    lists = pa.array([pixels.tolist()], nested if mode == "L" else pa.list_(nested))
    for rows in (dc.range(1).map(lambda _: {"image": pixels}), dc.from_arrow(pa.table({"image": lists}))):
        (row,) = rows.decode_image()
        assert distance(row["image"], np.asarray(Image.fromarray(pixels).convert("RGB"))) == 0
