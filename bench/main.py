"""Side-by-side timings of stock Transformers and hometune, at equal precision.

Each side runs in its own process, so that its peak memory is its own. The sides alternate over the repeats. The last
line of a benchmark is the median ratio, followed by the lowest and the highest.
"""

import argparse
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import parakeet_benchmarks
import quality_benchmarks
import stubs
import timing
import torch
import transcription_benchmarks
import transformers
import whisper_benchmarks

from hometune import common

# A benchmark is a pair of functions, stock then hometune. Each takes a timing.Trial and returns (seconds, remark).
WEIGHT_INDEPENDENT = whisper_benchmarks.BENCHMARKS | parakeet_benchmarks.BENCHMARKS
BENCHMARKS = WEIGHT_INDEPENDENT | quality_benchmarks.BENCHMARKS | transcription_benchmarks.BENCHMARKS


def run_side(name, side_index, trial, dtype, uses_stubs):
    common.log, common.get_compute_dtype = lambda _: None, lambda _: dtype
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if uses_stubs:
        stubs.install_stubs()
    return *BENCHMARKS[name][side_index](trial), timing.measure_peak_gigabytes()


def main():
    parser = argparse.ArgumentParser("./run bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(BENCHMARKS)}")
    parser.add_argument("--device", choices=["mps", "cuda", "cpu"])
    parser.add_argument("--precision", choices=["float32", "bfloat16"], help="of both sides (default: the device's)")
    parser.add_argument("--repeats", type=int, default=3, help="default: 3")
    parser.add_argument("--recordings", type=Path, default=Path(__file__).parents[2] / "shared" / "real", metavar="DIR")
    parser.add_argument("--stand-ins", action="store_true", help="random weights of the real sizes, noise for speech")
    flags = parser.parse_args()
    available, device = WEIGHT_INDEPENDENT if flags.stand_ins else BENCHMARKS, common.select_device(flags.device)
    if unknown := set(flags.names) - set(available):
        parser.error(f"cannot run {min(unknown)}; choose from {', '.join(available)}")
    dtype = getattr(torch, flags.precision) if flags.precision else common.get_compute_dtype(device)
    common.get_compute_dtype = lambda _: dtype
    print(common.describe_machine(device))
    for name in flags.names or available:
        if name == "parakeet-quality" and not (flags.recordings / "dictation").is_dir():
            print(f"{name}: skipped; it needs dictation/train and dictation/test in --recordings")
            continue
        ratios = []
        for seed in range(flags.repeats):
            trial, times = timing.Trial(device, seed, flags.recordings), []
            for side_index, label in enumerate(["stock", "hometune"]):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    seconds, remark, peak = process.submit(
                        run_side, name, side_index, trial, dtype, flags.stand_ins
                    ).result()
                times.append(seconds)
                print(f"  {label:9}{seconds:9.3f} s{peak:6.1f} GB  {remark}", flush=True)
            ratios.append(times[0] / times[1])
        spread = f"{min(ratios):.1f}x to {max(ratios):.1f}x over {len(ratios)} repeats"
        print(f"{name}: {statistics.median(ratios):.1f}x ({spread})", flush=True)


if __name__ == "__main__":
    main()
