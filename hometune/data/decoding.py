"""Decode any audio or video file to mono float32 at 16 kHz, in blocks. This module does not import PyTorch."""

import contextlib
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import av
import numpy as np

SAMPLE_RATE = 16_000
FRAME_SAMPLES = 320  # 20 ms, over which levels are measured
SILENCE_RMS = 2e-4  # -74 dBFS, below any usable speech


class DecodingError(OSError):
    pass


def compute_frame_rms(waveform: np.ndarray) -> np.ndarray:
    """Return the RMS of each frame around its mean, so that a DC offset counts as silence."""
    return waveform[: len(waveform) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES).std(axis=1)


def is_silent(waveform: np.ndarray) -> bool:
    return bool(compute_frame_rms(waveform).max(initial=0) < SILENCE_RMS)


def downmix(block: np.ndarray) -> np.ndarray:
    """[samples, channels] -> [samples]: the mean, or the first loud channel if channels of opposite phase cancel."""
    mean, powers = block.mean(axis=1), np.square(block).mean(axis=0)
    is_canceled = np.square(mean).mean() < 0.5 * powers.mean() / len(powers)
    return np.ascontiguousarray(block[:, (powers > powers.max() / 2).argmax()]) if is_canceled else mean


@contextlib.contextmanager
def open_container(source: Path | IO[bytes]) -> Iterator[Any]:
    if isinstance(source, Path) and not source.is_file():
        raise DecodingError(f"{source}: no such audio file")
    try:
        # The whitelist stops a playlist that poses as a recording from reaching the network.
        target: Any = str(source.resolve()) if isinstance(source, Path) else source
        with av.open(target, options={"protocol_whitelist": "file"}) as container:
            if not container.streams.audio:
                raise DecodingError(f"{source}: the file has no audio track")
            yield container
    except (av.FFmpegError, ValueError) as error:
        raise DecodingError(f"{source}: cannot be decoded as audio ({getattr(error, 'strerror', error)})") from error


def decode_frames(container: Any, track: int, errors: list[av.FFmpegError]) -> Iterator[av.AudioFrame]:
    """Yield the frames of a track. A damaged packet is replaced by silence, and its error is added to `errors`."""
    previous = None
    try:
        for packet in container.demux(audio=track):
            try:
                for previous in packet.decode():  # noqa: UP028
                    yield previous
            except av.FFmpegError as error:
                errors.append(error)
                if previous:
                    silence = av.AudioFrame.from_ndarray(
                        previous.to_ndarray() * 0, previous.format.name, previous.layout
                    )
                    silence.sample_rate = previous.sample_rate
                    yield silence
    except av.FFmpegError as error:  # The container is damaged from here on.
        errors.append(error)
    if errors and not previous:
        raise errors[0]


def stream_track(source: Path | IO[bytes], track: int = 0, block_samples: int = SAMPLE_RATE) -> Iterator[np.ndarray]:
    errors: list[av.FFmpegError] = []
    with open_container(source) as container:
        frames = decode_frames(container, track, errors)
        # Concatenated files can change their format midway, and a resampler handles one format.
        for _, group in itertools.groupby(frames, lambda f: (f.sample_rate, f.format.name, f.layout.nb_channels)):
            resampler = av.AudioResampler(format="flt", rate=SAMPLE_RATE, frame_size=block_samples)
            for frame in itertools.chain(group, [None]):  # None flushes the resampler.
                for block in resampler.resample(frame):
                    yield downmix(block.to_ndarray().reshape(block.samples, -1))
    if errors:
        print(f"{str(source)!r}: skipped {len(errors)} damaged packets.", file=sys.stderr)


def list_audible_tracks(path: Path) -> list[int]:
    """Return the indices of the audio tracks that are not silent, or [0]."""
    with open_container(path) as container:
        track_count = len(container.streams.audio)
    tracks = range(track_count) if track_count > 1 else []
    return [track for track in tracks if not all(map(is_silent, stream_track(path, track)))] or [0]


def stream_audio(path: Path) -> Iterator[np.ndarray]:
    """Yield the blocks of the first audible track."""
    return stream_track(path, list_audible_tracks(path)[0])


def get_audio_paths(arguments: Sequence[str]) -> list[Path]:
    """Return the audio files that follow the run in --use."""
    paths = [Path(name) for name in arguments[1:]]
    if not paths:
        raise DecodingError("Name the audio after the run, as in: --use latest recording.m4a")
    if missing := [str(path) for path in paths if not path.is_file()]:
        raise DecodingError(f"No such audio file: {', '.join(missing)}")
    return paths
