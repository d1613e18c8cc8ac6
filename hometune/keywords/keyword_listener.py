"""Detect keywords in an audio stream with a model.onnx. This file can be copied into an app.

    python keyword_listener.py model.onnx --mic       needs the sounddevice package too
    python keyword_listener.py model.onnx < audio     16-bit little-endian mono PCM at 16 kHz

It needs numpy and onnxruntime only.
"""

import argparse
import base64
import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

SAMPLE_RATE = 16_000
HOP_SAMPLES = 3_200  # 0.2 s between windows
LATENCY_SECONDS = 0.5  # from the middle of a typical word to its detection
ANY_WORD_HOPS = 3  # the refractory period between different words
AWAKE_HOPS = 25  # 5 s after the wake phrase
FOLLOW_UP_PROBABILITY = 0.1  # From this keyword probability up, the adjacent windows bypass the first stages.


class Event(NamedTuple):
    seconds: float  # from the start of the stream
    word: str
    probability: float


def create_session(model: Path | str | bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def is_stationary(window: np.ndarray) -> bool:
    """Silence and steady noise have almost the same energy in every 40 ms frame, after pre-emphasis. Speech has not."""
    frames = (window[1:] - window[:-1])[639:].reshape(-1, 640)
    energies = np.sort(np.einsum("ij,ij->i", frames, frames))
    return bool(energies[-1] <= 2 * energies[len(energies) // 5] + 1e-7)


class Spotter:
    """A cascade: an energy check, then a small CNN if the file has one, then the model itself."""

    def __init__(self, path: Path | str, threshold: float | None = None) -> None:
        self.session = create_session(path)
        self.window_samples: int = self.session.get_inputs()[0].shape[1]
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.words: list[str] = json.loads(metadata["labels"])[:-2]  # The last two are _unknown_ and _silence_.
        self.threshold, self.threshold_override = float(metadata["threshold"]), threshold
        self.wake_phrase: str | None = metadata.get("wake")  # It is the first of `words`.
        self.word_thresholds = json.loads(metadata.get("word_thresholds", "[]")) or [self.threshold] * len(self.words)
        self.first_stage = (
            create_session(base64.b64decode(metadata["first_stage"])) if "first_stage" in metadata else None
        )
        self.first_stage_threshold = float(metadata.get("first_stage_threshold", 0))

    def predict(self, window: np.ndarray, session: Any = None) -> np.ndarray:
        """float32 samples [window_samples] -> the probability of each of `words`"""
        return (session or self.session).run(None, {"samples": window[None]})[0][0, :-2]

    def get_trigger_probability(self, probabilities: np.ndarray) -> float:
        return float(probabilities[0] if self.wake_phrase else probabilities.max())

    def is_candidate(self, window: np.ndarray) -> bool:
        if not self.first_stage:
            return True
        return self.get_trigger_probability(self.predict(window, self.first_stage)) >= self.first_stage_threshold

    def score_stream(self, blocks: Iterable[np.ndarray], is_awake: bool = False) -> Iterator[np.ndarray]:
        """Yield each word's probability at every hop, averaged over two windows to suppress brief false matches."""
        zeros, previous, bypass_until = np.zeros(len(self.words), np.float32), None, AWAKE_HOPS if is_awake else -1
        windows = iterate_windows(blocks, self.window_samples)
        for hop, (previous_window, window) in enumerate(itertools.pairwise(windows)):
            if is_stationary(window) or (hop > bypass_until and not self.is_candidate(window)):
                previous = None
                yield zeros
                continue
            current = self.predict(window)
            if self.get_trigger_probability(current) >= FOLLOW_UP_PROBABILITY:
                bypass_until = max(bypass_until, hop + (AWAKE_HOPS if self.wake_phrase else 1))
            if previous is None:
                previous = self.predict(previous_window) if current.max() >= FOLLOW_UP_PROBABILITY else zeros
            yield (previous + current) / 2
            previous = current

    def detect_keywords(
        self, scores: Iterable[np.ndarray], threshold: float | None = None, is_awake: bool = False
    ) -> Iterator[Event]:
        """Yield one event per spoken word, including the wake phrase. `threshold` applies to all but commands."""
        next_allowed, awake_until = np.zeros(len(self.words), int), AWAKE_HOPS if is_awake else -1
        for hop, score in enumerate(scores):
            index = int(score.argmax())
            is_command = bool(self.wake_phrase) and index > 0
            limit = threshold if threshold and not is_command else self.word_thresholds[index]
            is_detected = score[index] >= limit and (hop <= awake_until or not is_command)
            if is_detected and hop >= next_allowed[index]:
                seconds = (hop + 3) * HOP_SAMPLES / SAMPLE_RATE - LATENCY_SECONDS
                yield Event(round(seconds, 2), self.words[index], float(score[index]))
                if self.wake_phrase and not is_command:  # A command may follow at once.
                    awake_until = hop + AWAKE_HOPS
                else:
                    next_allowed = np.maximum(next_allowed, hop + ANY_WORD_HOPS)
                next_allowed[index] = hop + self.window_samples // HOP_SAMPLES  # until it has left the window

    def listen(self, blocks: Iterable[np.ndarray]) -> Iterator[Event]:
        """`blocks` are float32 samples at 16 kHz, of any sizes. With a wake phrase, only the commands are yielded."""
        events = self.detect_keywords(self.score_stream(blocks), self.threshold_override)
        return (event for event in events if event.word != self.wake_phrase)


def iterate_windows(blocks: Iterable[np.ndarray], window_samples: int) -> Iterator[np.ndarray]:
    """The first window ends 0.4 s into the stream, and the last about 0.6 s after its end."""
    buffer = np.zeros(window_samples - 2 * HOP_SAMPLES, np.float32)
    for block in itertools.chain(blocks, [np.zeros(4 * HOP_SAMPLES - 1, np.float32)]):
        buffer = np.concatenate([buffer, block], dtype=np.float32)
        while len(buffer) >= window_samples:
            yield buffer[:window_samples]
            buffer = buffer[HOP_SAMPLES:]


def read_pcm_blocks(file: Any) -> Iterator[np.ndarray]:
    """Yield 16-bit PCM from a binary file as it arrives. A read may end in the middle of a sample."""
    data = b""
    while chunk := file.read1(2 * SAMPLE_RATE):
        data += chunk
        yield np.frombuffer(data, "<i2", len(data) // 2) / np.float32(32768)
        data = data[len(data) // 2 * 2 :]


def read_microphone_blocks() -> Iterator[np.ndarray]:
    try:
        import sounddevice
    except (ImportError, OSError) as error:
        advice = "Run `pip install sounddevice`, and on Linux `apt install libportaudio2`."
        raise OSError(f"--mic is not available: {error}. {advice}") from error
    try:
        with sounddevice.InputStream(SAMPLE_RATE, channels=1, dtype="float32", latency=0.2) as stream:
            print("Listening. Press Ctrl-C to stop.", file=sys.stderr)
            while True:
                yield stream.read(HOP_SAMPLES // 4)[0][:, 0]
    except sounddevice.PortAudioError as error:
        raise OSError(f"Cannot open the microphone: {error}. Check that it is connected and permitted.") from error


def format_event(event: Event, as_json: bool, source: str = "") -> str:
    if as_json:
        fields = event._replace(probability=round(event.probability, 3))._asdict()
        return json.dumps(fields | ({"file": source} if source else {}))
    cells = [source, f"{event.seconds:.1f}", event.word, f"{event.probability:.2f}"]
    return "\t".join("".join(filter(str.isprintable, cell)) for cell in cells if cell)


def parse_threshold(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a probability between 0 and 1, not {text}")
    return float(text)


def add_listening_flags(parser: Any) -> None:
    parser.add_argument("--threshold", type=parse_threshold, help="higher gives fewer false alarms and more misses")
    parser.add_argument("--mic", action="store_true", help="listen to the default microphone")
    parser.add_argument("--json", action="store_true", help="print one JSON object per detection")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    add_listening_flags(parser)
    arguments = parser.parse_args()
    try:
        spotter = Spotter(arguments.model.resolve(strict=True), arguments.threshold)
        for event in spotter.listen(read_microphone_blocks() if arguments.mic else read_pcm_blocks(sys.stdin.buffer)):
            print(format_event(event, arguments.json), flush=True)
    except OSError as error:
        parser.exit(2, f"Error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130)


if __name__ == "__main__":
    main()
