"""decode_audio. FFmpeg writes the files, and it and SciPy are the references."""

import io
import wave

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.signal import resample_poly

import dataset_client as dc
from tests.contract import check_contract
from tests.support import ids

CODECS = [("wav", "pcm_s16le"), ("wav", "pcm_f32le"), ("flac", "flac"), ("mp3", "libmp3lame"), ("ogg", "libopus")]


def tones(rate, seconds=0.5):
    """Another note on each of two channels."""
    return 0.4 * np.sin(2 * np.pi * np.arange(rate * seconds)[:, None] / rate * [440, 1000]).astype(np.float32)


def encoded(samples, rate, container="wav", codec="pcm_s16le", *, varying=False, **options):
    layout = "stereo" if samples.shape[1] == 2 else "mono"
    with av.open(file := io.BytesIO(), "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        stream.codec_context.qscale, stream.codec_context.global_quality = varying, 472 * varying
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1).astype(np.float32), format="flt", layout=layout)
        frame.rate = rate
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def by_ffmpeg(data):
    with av.open(io.BytesIO(data)) as file:
        as_floats = av.AudioResampler("fltp")
        return np.hstack([each.to_ndarray() for frame in file.decode(audio=0) for each in as_floats.resample(frame)]).T


def source(*files):
    return dc.from_arrow(pa.table({"id": range(len(files)), "audio": pa.array(files, pa.binary())}))


@pytest.mark.parametrize(("container", "codec"), CODECS)
def test_it_gives_what_ffmpeg_gives(container, codec):
    data = encoded(tones(48000), 48000, container, codec)
    (stereo,), (mono,) = source(data).decode_audio(mono=False), source(data).decode_audio()
    assert stereo["audio_rate"] == 48000
    np.testing.assert_allclose(stereo["audio"], by_ffmpeg(data), atol=2e-3 if container == "ogg" else 1e-5, strict=True)
    np.testing.assert_allclose(mono["audio"], stereo["audio"].mean(axis=1), atol=1e-7, strict=True)


def test_an_mp3_that_does_not_state_its_length_is_read_to_its_end():
    samples = tones(16000, 4)[:, :1]
    samples[:8000, 0] += np.random.default_rng(0).uniform(-0.5, 0.5, 8000)  # so that its first frame is a large one
    (row,) = source(encoded(samples, 16000, "mp3", "libmp3lame", varying=True, write_xing="0")).decode_audio()
    assert len(samples) <= len(row["audio"]) < len(samples) + 2000


@pytest.mark.parametrize("rate", [8000, 44100])
def test_resampling_keeps_the_notes_and_drops_what_would_alias(rate):
    samples = tones(rate) + (rate > 16000) * 0.1 * np.sin(np.arange(rate // 2) * 2.0)[:, None]
    (row,) = source(encoded(samples, rate)).decode_audio("audio", 16000, mono=False, to="sound")
    assert list(row) == ["id", "sound"]
    assert row["sound"].shape == (8000, 2)
    np.testing.assert_allclose(row["sound"][200:-200], resample_poly(samples, 16000, rate)[200:-200], atol=2e-3)


def test_hugging_faces_structs_keep_the_contract_into_padded_batches(service, tmp_path):
    files = [encoded(tones(8000, i / 100), 8000, "flac", "flac") for i in range(1, 8)]
    (tmp_path / "a.flac").write_bytes(files[0])
    structs = [{"bytes": None, "path": str(tmp_path / "a.flac")}, *({"bytes": f, "path": "x"} for f in files[1:])]
    pipeline = dc.from_arrow(pa.table({"id": range(7), "audio": structs})).shuffle().decode_audio(sample_rate=4000)
    for batch in check_contract(pipeline.batch(3), service, expected=range(7)):
        assert list(map(len, batch["audio"])) == [40 * (i + 1) for i in batch["id"]]


def test_a_sound_of_no_length():
    with wave.open(file := io.BytesIO(), "wb") as silence:
        silence.setparams((1, 2, 8000, 0, "NONE", ""))
    (row,) = source(file.getvalue()).decode_audio(sample_rate=16000)
    assert (row["audio"].shape, row["audio"].dtype) == ((0,), np.float32)


def test_bad_audio_is_named_or_skipped(tmp_path):
    whole = [encoded(tones(16000, 2), 16000, *each) for each in CODECS[1:4]]
    files = [whole[0], b"<html>not found</html>", None, *(data[: len(data) // 2] for data in whole), whole[1]]
    table = pa.table({"id": range(7), "audio": [{"bytes": data, "path": None} for data in files]})
    pq.write_table(table, tmp_path / "clips.parquet")
    rows = dc.read_parquet(tmp_path)
    for row, reason in enumerate(["starts with b'<html>", "null or empty", *["cut short"] * 3], 1):
        with pytest.raises(dc.SourceError, match=rf"'audio' in row {row} of .*clips.parquet.*{reason}"):
            list(rows.skip(row).take(1).decode_audio())
    assert ids(rows.decode_audio().skip_errors(5)) == [0, 6]
    with pytest.raises(dc.SchemaError, match="'id' is int64, and must hold the bytes of audio files"):
        list(rows.decode_audio("id"))
