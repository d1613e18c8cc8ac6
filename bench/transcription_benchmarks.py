"""Transcribing sentences in float32, with nothing cached: the stock pipeline against hometune's scoring."""

import functools
import warnings

import parakeet_benchmarks
import whisper_benchmarks
from timing import preload_clips, time_call, use_empty_cache

from hometune import common
from hometune.data import name_dataset, synthesis

CLIP_COUNT, STOCK_BATCH_SIZE = 64, 8


def time_transcription(transcribe):
    requests = synthesis.request_general_speech(
        CLIP_COUNT + 1, "train", name_dataset.select_voices("en", False).train, "en", 0
    )
    warmup_clip, *clips = preload_clips(synthesis.synthesize_clips(requests))
    with use_empty_cache():
        transcribe([warmup_clip])
        seconds, hypotheses = time_call(lambda: transcribe(clips))
    duration, wer = sum(clip.seconds for clip in clips), common.measure_rate(clips, hypotheses)
    return seconds, f"{len(clips)} sentences, {duration:.0f} s of speech: {wer.count} errors in {wer.total} words"


def time_stock_pipeline(benchmarks, trial):
    from transformers import pipeline

    warnings.filterwarnings("ignore", "Using the model-agnostic default")  # The audio limits the length.
    recognizer = pipeline("automatic-speech-recognition", benchmarks.script.MODEL, device=trial.device, dtype="float32")

    def transcribe(clips):
        clips = sorted(clips, key=lambda clip: clip.seconds)
        outputs = recognizer(
            [clip.load() for clip in clips], batch_size=STOCK_BATCH_SIZE, generate_kwargs={"num_beams": 1}
        )
        return {clip: output["text"] for clip, output in zip(clips, outputs, strict=True)}

    return time_transcription(transcribe)


def time_hometune(benchmarks, trial):
    return time_transcription(benchmarks.load_base(trial.device).transcribe)


BENCHMARKS = {
    name: (functools.partial(time_stock_pipeline, module), functools.partial(time_hometune, module))
    for name, module in {"whisper-transcribe": whisper_benchmarks, "parakeet-transcribe": parakeet_benchmarks}.items()
}
