"""Render labeled training windows as a streaming listener meets them: at any offset, among speech, in any room."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from hometune import common, recipes
from hometune.common import SAMPLE_RATE, Clip
from hometune.data.splits import sample_evenly
from hometune.keywords.vocabulary import get_label

script = recipes.load_script(recipes.KEYWORDS)
AUGMENTATION_LEVELS = ("off", "mild", "mild", "strong")
SPEEDS = range(16, 27)  # in twentieths. Speed perturbation also shifts pitch and formants.
MAX_LAG_SECONDS = 0.5  # A window is positive from the end of a phrase until this much later.
KEYWORD_FRACTION, OTHER_WORD_FRACTION, SENTENCE_FRACTION, NOISE_FRACTION = 0.45, 0.25, 0.22, 0.03


def generate_non_speech(rng: np.random.Generator, length: int) -> np.ndarray:
    """Return silence, steady noise, knocks, or gliding harmonic calls such as those of alarms and animals."""
    seconds, kind, signal = np.arange(length) / SAMPLE_RATE, rng.integers(10), common.generate_noise(rng, length)
    if kind < 2:
        return signal * np.float32(10 ** rng.uniform(-5, -1) if rng.random() > 0.15 else 0)
    since_onset = (seconds - rng.random()) % rng.uniform(0.2, 1.5)
    envelope = np.sin(np.pi * np.minimum(1, since_onset / rng.choice([0.1, 0.15, 0.2, 0.3, 0.7])) ** 0.6)
    if kind >= 4:
        glide = (
            np.interp(seconds, np.linspace(0, seconds[-1], 8), rng.normal(0, 0.2, 8)) + rng.uniform(0, 0.7) * envelope
        )
        f0 = 2 ** (rng.uniform(7.8, 10) + glide)
        phase, harmonics = (2 * np.pi * f0.cumsum() / SAMPLE_RATE).astype(np.float32), 2 + min(11, int(6000 / f0.max()))
        signal = rng.random() ** 2 * signal + sum(np.sin(number * phase) / number for number in range(1, harmonics))
    if kind >= 6:  # Formants make a bark or a cough, which is close to a short vowel.
        frequencies, formants = (
            np.fft.rfftfreq(length, 1 / SAMPLE_RATE),
            rng.uniform((500, 1000, 2000), (1100, 2000, 3500)),
        )
        signal = np.fft.irfft(np.fft.rfft(signal) * sum(1 / (1 + ((frequencies - f) / 150) ** 2) for f in formants))
    return (0.1 * signal * (np.exp(-since_onset / rng.uniform(0.01, 0.3)) if kind % 2 else envelope)).astype(np.float32)


def perturb_speed(waveform: np.ndarray, rng: np.random.Generator, max_length: int = 2**31) -> np.ndarray:
    return common.resample(waveform, max(int(rng.choice(SPEEDS)), -(-20 * len(waveform) // max_length)), 20)


@dataclass
class Renderer:
    length: int  # samples per window
    unknown: int  # the label of other speech
    speech: Sequence[np.ndarray]  # to put before and after a phrase
    keywords: Sequence[np.ndarray]  # to put before a phrase, as a wake phrase precedes a command

    def place(self, waveform: np.ndarray, offset: float) -> np.ndarray:
        return script.place_in_window(waveform, round(offset), self.length)

    def render_continuous(self, waveform: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a random part of a sentence or of noise, continued by other speech."""
        start = int(rng.integers(max(1, len(waveform) - 2 * self.length)))
        waveform = perturb_speed(waveform[start : start + 3 * self.length], rng)
        end = rng.uniform(0.6 * self.length, max(0.6 * self.length, len(waveform)) + 0.5 * self.length)
        return self.place(waveform, end - len(waveform))

    def render_phrase(
        self, waveform: np.ndarray, label: int, is_real: bool, rng: np.random.Generator
    ) -> tuple[np.ndarray, int]:
        waveform, draw = perturb_speed(waveform, rng, self.length if label < self.unknown else 2**31), rng.random()
        max_lag = min(MAX_LAG_SECONDS * SAMPLE_RATE, self.length - 0.85 * len(waveform))
        lag = rng.uniform(-0.05 * len(waveform), max(0, max_lag))  # samples from the phrase's end to the window's
        if draw < 0.08:  # An incomplete phrase is no keyword: "top" is not "stop".
            lag, label = -len(waveform) * rng.uniform(0.3, 0.75), self.unknown
        elif draw < 0.14:
            lag, label = self.length - len(waveform) * rng.uniform(0.25, 0.7), self.unknown
        elif draw < 0.3 and is_real:  # Otherwise a real voice alone would indicate a keyword.
            waveform, label = waveform[::-1], self.unknown
        start, peak = self.length - lag - len(waveform), np.abs(waveform).max()
        window = self.place(waveform, start)
        if self.speech and rng.random() < 0.35:
            pool = self.keywords if self.keywords and label < self.unknown and rng.random() < 0.3 else self.speech
            before = pool[int(rng.integers(len(pool)))]
            window += (
                self.place(before, start - rng.uniform(0, 0.3) * SAMPLE_RATE - len(before))
                * peak
                * rng.uniform(0.6, 1.4)
            )
        if self.speech and rng.random() < 0.3:
            after = self.speech[int(rng.integers(len(self.speech)))]
            window += (
                self.place(after, self.length - lag + rng.uniform(0.03, 0.3) * SAMPLE_RATE)
                * peak
                * rng.uniform(0.6, 1.4)
            )
        return window, label

    def render(
        self, clip: Clip | None, label: int, count: int, rng: np.random.Generator
    ) -> Iterator[tuple[np.ndarray, int]]:
        waveform = clip.load() if clip else np.zeros(0, np.float32)
        if clip and not clip.synthetic and label < self.unknown:
            waveform = common.trim_silence(script.center_in_window(waveform, self.length), 30)
        for _ in range(count):
            if not clip:
                window, window_label = generate_non_speech(rng, self.length), label
            elif label > self.unknown or (label == self.unknown and is_sentence(clip, self.length)):
                window, window_label = self.render_continuous(waveform, rng), label
            else:
                window, window_label = self.render_phrase(waveform, label, not clip.synthetic, rng)
            if clip and rng.random() < 0.25:
                noise = generate_non_speech(rng, self.length)
                window = window + noise * (
                    np.abs(window).max() / (np.abs(noise).max() + 1e-9) * 10 ** -rng.uniform(0.3, 1.2)
                )
            level, seed = str(rng.choice(AUGMENTATION_LEVELS)), int(rng.integers(2**31))
            yield common.augment_waveform(window.astype(np.float32), level, seed), window_label


def is_sentence(clip: Clip, window_samples: int) -> bool:
    return clip.kind in ("general", "word list") or clip.seconds > window_samples / SAMPLE_RATE + 0.5


def iterate_training_windows(
    clips: Sequence[Clip], words: Sequence[str], window_samples: int, count: int, seed: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield about `count` windows [batch, samples] with their labels [batch]. The words are equally frequent."""
    unknown, groups = len(words), defaultdict[tuple[int, bool, bool], list[Clip]](list)
    for clip in clips:
        if (label := get_label(clip, words)) is not None:
            groups[label, label == unknown and is_sentence(clip, window_samples), clip.synthetic].append(clip)
    others = [
        clip
        for key, members in groups.items()
        if key[0] == unknown and key[2]
        for clip in members
        if clip.kind != "hard negative"
    ]
    keywords = [clip for key, members in groups.items() if key[0] < unknown and key[2] for clip in members]
    renderer = Renderer(
        window_samples, unknown, *([clip.load() for clip in sample_evenly(pool, 300)] for pool in (others, keywords))
    )
    rng, jobs = np.random.default_rng(seed), list[tuple[Clip | None, int, int]]()
    for (label, has_sentences, is_synthetic), members in groups.items():
        fraction = SENTENCE_FRACTION if has_sentences else OTHER_WORD_FRACTION if label == unknown else NOISE_FRACTION
        fraction = KEYWORD_FRACTION / len(words) if label < unknown else fraction
        group_count = round(count * fraction / (2 if (label, has_sentences, not is_synthetic) in groups else 1))
        copies = rng.permutation(np.bincount(np.arange(group_count) % len(members), minlength=len(members)))
        jobs += [(clip, label, int(copy_count)) for clip, copy_count in zip(members, copies, strict=True) if copy_count]
    jobs += [(None, unknown + 1, 4)] * (count // 50 + 1)

    def render_job(index: int) -> list[tuple[np.ndarray, int]]:
        return list(renderer.render(*jobs[index], np.random.default_rng([seed, index])))

    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        for indices in itertools.batched(range(len(jobs)), max(1, 256 * len(jobs) // count), strict=False):
            windows, labels = zip(*itertools.chain(*pool.map(render_job, indices)), strict=True)
            yield np.stack(windows), np.array(labels)
