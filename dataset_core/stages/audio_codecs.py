"""Decoding one sound. Importing this loads the optional codecs.

libsndfile decodes, and soxr resamples. FFmpeg, which is several times slower, decodes the files that do not state their
length: libsndfile guesses that of such an MP3 from its first frame, and silently stops there.
"""

import io

import av
import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

Samples = NDArray[np.float32]

_UNKNOWN_FRAMES = 2**63 - 1
_UNKNOWN_WAV_BYTES = 0x7FFF0000  # programs that write to a pipe state this size or more
_ID3_HEADER_BYTES, _RIFF_HEADER_BYTES = 10, 8


def decode(data: bytes, sample_rate: int | None, mono: bool) -> tuple[Samples, int]:
    """Its samples, of shape (time,) or (time, channels), and their rate."""
    samples, rate = _read(data)
    if mono:  # `mean` over so short an axis takes ten times as long
        channels = samples.shape[1]
        samples = samples[:, 0] if channels == 1 else sum(samples.T[1:], samples[:, 0]) / np.float32(channels)
    if sample_rate and sample_rate != rate:
        return soxr.resample(samples, rate, sample_rate), sample_rate
    return samples, rate


def _read(data: bytes) -> tuple[Samples, int]:
    try:
        file = soundfile.SoundFile(io.BytesIO(data))
    except soundfile.LibsndfileError as error:
        raise ValueError(f"it starts with {data[:12]!r}, and is no whole WAV, FLAC, MP3 or Ogg file") from error
    with file:
        if file.frames == _UNKNOWN_FRAMES or (file.format == "MP3" and not _counts_its_frames(data)):
            return _with_ffmpeg(data, file.format.lower(), file.channels), file.samplerate
        try:
            # libsndfile converts a few kilobytes at a time, and calls back into Python for each.
            samples = file.read(file.frames, "int16" if file.subtype == "PCM_16" else "float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"it is damaged or cut short ({error.error_string})") from error
        stated = int.from_bytes(data[4:8], "little") if data.startswith(b"RIFF") else 0
        # Some programs count the header in that size.
        if len(samples) < file.frames or len(data) + _RIFF_HEADER_BYTES < stated < _UNKNOWN_WAV_BYTES:
            raise ValueError(f"it is cut short after {len(samples):,} samples")
        return samples if samples.dtype == np.float32 else samples * np.float32(2**-15), file.samplerate


def _counts_its_frames(mp3: bytes) -> bool:
    """Encoders that can seek write the count into a first frame of silence."""
    start = 0
    if mp3.startswith(b"ID3"):
        start = _ID3_HEADER_BYTES + sum(byte << 7 * place for place, byte in enumerate(mp3[9:5:-1]))
    return b"Xing" in mp3[start : start + 48] or b"Info" in mp3[start : start + 48]


def _with_ffmpeg(data: bytes, file_format: str, channels: int) -> Samples:
    # Naming the format keeps FFmpeg from taking the bytes for a playlist, and opening what that names.
    with av.open(io.BytesIO(data), "r", format=file_format) as file:
        as_floats = av.AudioResampler("flt")
        frames = [each.to_ndarray() for frame in file.decode(audio=0) for each in as_floats.resample(frame)]
    return np.concatenate(frames, axis=None, dtype=np.float32).reshape(-1, channels)
