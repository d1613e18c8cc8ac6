"""Rank the Russian espeak-ng variants by Parakeet's WER on general training sentences. common.py lists the best."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from hometune import common
from hometune.data import synthesis
from hometune.parakeet import dataset, model

VARIANTS = "m1 m2 m3 m4 m5 m6 m7 f1 f2 f3 f4 f5 klatt klatt2 klatt3 Andy Annie edward linda steph max adam".split()


def main():
    base, rates = model.load_model(model.load_processor(model.script.MODEL), common.select_device()), {}
    texts = synthesis.select_items(synthesis.read_phrases("ru", "general"), "train", dataset.SPLIT_PATTERN)[:10]
    for voice in (common.Voice("espeak-ng", f"ru+{variant}") for variant in VARIANTS):
        clips = synthesis.synthesize_clips([common.SynthesisRequest(text, voice) for text in texts])
        rates[voice.name] = common.measure_rate(clips, base.transcribe(clips, is_exact=False)).value
    for name in sorted(rates, key=rates.get):
        print(f"{name}: {rates[name]:.0f}")


if __name__ == "__main__":
    main()
