"""Test a keyword detector through the streaming listener, and build its tables, gates and plots."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.special

from hometune import common
from hometune.common import Clip, Estimate, Report, Table, format_estimate
from hometune.data.splits import Recordings, list_speakers
from hometune.evaluation import reports
from hometune.evaluation.gates import MIN_CLIP_COUNT, Gate, Requirement, apply_verdict
from hometune.evaluation.html_report import ClipReport, ClipResult
from hometune.keywords.keyword_listener import Spotter, iterate_windows
from hometune.keywords.vocabulary import count_occurrences, get_label, normalize_word
from hometune.keywords.windows import script

MIN_RECALL, MIN_WORD_RECALL, MIN_SUBGROUP_RECALL = 85.0, 70.0, 50.0  # percent
MAX_FALSE_ACCEPTS, MAX_HARD_FALSE_ACCEPTS = 10.0, 40.0  # percent of real other speech, and of the synthetic
MAX_FALSE_ALARMS_PER_HOUR = 10.0
MIN_CLIPS_PER_WORD = 5
CURVE_THRESHOLDS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.88, 0.9, 0.92, 0.94)
SYNTHETIC, REAL = "held-out synthetic voices", "test recordings"


class Detection(NamedTuple):
    best_word: str  # the most probable word, had the detector to choose one
    words: list[str]  # as reported at the default threshold
    curve: Sequence[list[str]] = ()  # as reported at each of CURVE_THRESHOLDS


class Rates(NamedTuple):
    accuracy: Estimate
    recall: Estimate
    false_accepts: Estimate


def estimate_hourly_rate(count: int, seconds: float) -> Estimate:
    """Return events per hour, with the exact Poisson interval."""
    low, high = scipy.special.gammaincinv([count, count + 1], [0.025, 0.975]) * 3600 / seconds
    return Estimate(count * 3600 / seconds, float(low) if count else 0.0, float(high), count)


@dataclass
class KeywordResults:
    words: Sequence[str]  # The wake phrase, if any, is the first.
    synthetic: list[Clip]
    recordings: Recordings
    wake: str = ""
    detections: dict[Clip, Detection] = field(default_factory=dict)

    def get_test_sets(self) -> dict[str, list[Clip]]:
        return {name: clips for name, clips in {SYNTHETIC: self.synthetic, REAL: self.recordings.test}.items() if clips}

    def get_regression_clips(self) -> list[Clip]:
        return [clip for clips in self.recordings.regression_sets.values() for clip in clips]

    def get_keyword(self, clip: Clip) -> str | None:
        """Return the word that `clip` says, alone or after the wake phrase."""
        text = normalize_word(clip.text).removeprefix(f"{normalize_word(self.wake)} " if self.wake else "")
        return next((word for word in self.words if normalize_word(word) == text), None)

    def run_detector(self, spotter: Spotter, clips: Sequence[Clip]) -> None:
        """Each clip gets a reset listener. A test clip without the wake phrase is scored as if it followed one."""
        regression_clips = set(self.get_regression_clips())

        def detect(clip: Clip) -> Detection:
            waveform, keyword = clip.load(), self.get_keyword(clip)
            is_awake = bool(self.wake) and clip not in regression_clips and not count_occurrences(clip.text, self.wake)
            scores = list(spotter.score_stream([waveform], is_awake))
            peaks = np.max(scores, axis=0)
            if keyword and peaks.max() < 0.5:  # The first stages may have skipped it.
                peaks = np.max(list(map(spotter.predict, iterate_windows([waveform], spotter.window_samples))), axis=0)
            if self.wake and keyword != self.wake:
                peaks[0] = -1
            events = (spotter.detect_keywords(scores, each, is_awake) for each in (None, *CURVE_THRESHOLDS))
            words, *curve = ([e.word for e in each if e.word != self.wake or keyword == self.wake] for each in events)
            return Detection(spotter.words[peaks.argmax()], words, curve)

        self.detections.update(zip(clips, common.map_in_threads(detect, clips, desc="Testing"), strict=True))

    def measure_rates(self, clips: Sequence[Clip]) -> Rates:
        def estimate(members: Sequence[Clip], predicate: Callable[[Clip, Detection], object]) -> Estimate:
            counts = [int(bool(predicate(clip, self.detections[clip]))) for clip in members]
            return common.estimate_rate(counts, groups=common.get_bootstrap_groups(members)[1])

        keywords = {clip: word for clip in clips if (word := self.get_keyword(clip))}
        others = [clip for clip in clips if get_label(clip, self.words) == len(self.words)]
        return Rates(
            estimate(list(keywords), lambda clip, detection: detection.best_word == keywords[clip]),
            estimate(list(keywords), lambda clip, detection: detection.words == [keywords[clip]]),
            estimate(others, lambda _, detection: detection.words),
        )

    def count_false_alarms(self, clips: Sequence[Clip], curve_index: int | None = None) -> Counter[str]:
        """A word in a clip's transcript may be reported as often as it occurs there."""
        false_alarms = Counter[str]()
        for clip in clips:
            detection = self.detections[clip]
            reported = Counter(detection.words if curve_index is None else detection.curve[curve_index])
            is_armed = not self.wake or count_occurrences(clip.text, self.wake)
            false_alarms += reported - Counter(
                {word: count_occurrences(clip.text, word) for word in reported if is_armed}
            )
        return false_alarms

    def measure_false_alarms(self, clips: Sequence[Clip], curve_index: int | None = None) -> Estimate:
        return estimate_hourly_rate(self.count_false_alarms(clips, curve_index).total(), sum(c.seconds for c in clips))

    def measure_subgroups(self, clips: Sequence[Clip]) -> tuple[dict[str, Rates], dict[str, Rates]]:
        """Return the rates by word, and by speaker with the lowest recall first."""
        by_word = {word: self.measure_rates([c for c in clips if self.get_keyword(c) == word]) for word in self.words}
        by_speaker = {
            name: self.measure_rates([c for c in clips if c.speaker == name]) for name in list_speakers(clips)
        }
        return by_word, dict(
            sorted(by_speaker.items(), key=lambda item: (not item[1].recall.total, item[1].recall.value))
        )


def build_rate_gates(where: str, rates: Rates, min_recall: float, max_accepts: float, need: Requirement) -> list[Gate]:
    accuracy_need = Requirement.ESTIMATE if need is Requirement.INTERVAL else need
    gates = [
        Gate(f"On {where}, closed-set accuracy", rates.accuracy, min_recall, True, accuracy_need),
        Gate(f"On {where}, recall", rates.recall, min_recall, True, need),
        Gate(f"On {where}, the false accept rate", rates.false_accepts, max_accepts, False, need),
    ]
    return [gate for gate in gates if gate.estimate and gate.estimate.total]


def build_gates(results: KeywordResults) -> list[Gate]:
    """Return a gate for every quantity in the report, and one for each kind of evidence that is missing."""
    real, kept = results.recordings.test, results.get_regression_clips()
    rates, (by_word, by_speaker) = results.measure_rates(real), results.measure_subgroups(real or results.synthetic)
    gates = build_rate_gates(
        SYNTHETIC,
        results.measure_rates(results.synthetic),
        MIN_SUBGROUP_RECALL,
        MAX_HARD_FALSE_ACCEPTS,
        Requirement.NONE,
    )
    gates += build_rate_gates(REAL, rates, MIN_RECALL, MAX_FALSE_ACCEPTS, Requirement.INTERVAL)
    for word, word_rates in by_word.items():
        limit, need = (MIN_WORD_RECALL, Requirement.ESTIMATE) if real else (MIN_SUBGROUP_RECALL, Requirement.NONE)
        gates += build_rate_gates(repr(word), word_rates, limit, MAX_FALSE_ACCEPTS, need)
    for speaker, speaker_rates in by_speaker.items() if real else ():
        gates += build_rate_gates(
            f"speaker {speaker}", speaker_rates, MIN_SUBGROUP_RECALL, MAX_HARD_FALSE_ACCEPTS, Requirement.NONE
        )
    for name, clips in results.recordings.regression_sets.items():
        estimate = results.measure_false_alarms(clips)
        gates.append(
            Gate(f"On {name}, false alarms per hour", estimate, MAX_FALSE_ALARMS_PER_HOUR, False, Requirement.ESTIMATE)
        )
    if kept:
        gates.append(
            Gate("False alarms per hour in all", results.measure_false_alarms(kept), MAX_FALSE_ALARMS_PER_HOUR)
        )
    else:
        gates.append(Gate("False alarms were not counted. Give half an hour of speech and noise as --keep-data."))
    untested = [repr(word) for word, each in by_word.items() if each.recall.total < MIN_CLIPS_PER_WORD]
    if rates.recall.total < MIN_CLIP_COUNT:
        gates.append(Gate("Synthetic voices overestimate. Record 100 of the words by new speakers as --test-data."))
    elif untested:
        gates.append(
            Gate(f"Each word needs {MIN_CLIPS_PER_WORD} test recordings. Record more of: {', '.join(untested)}.")
        )
    if rates.false_accepts.total < MIN_CLIP_COUNT:
        gates.append(Gate("Too few other words by real speakers were tested. Add 100 to --test-data, in _unknown_/."))
    return gates


def build_rates_table(
    title: str, heading: str, groups: Mapping[str, Rates], column_count: int = 3, notes: Sequence[str] = ()
) -> Table:
    rows = [[name, *map(format_estimate, rates[:column_count])] for name, rates in groups.items()]
    return Table(title, [heading, *["closed-set accuracy", "recall", "false accept rate"][:column_count]], rows, notes)


def build_tables(results: KeywordResults, thresholds: Sequence[float]) -> list[Table]:
    sets, rows = results.get_test_sets(), []
    note = (
        f"The thresholds of the words are {', '.join(map(str, thresholds))}. Recall counts a word that is reported "
        "once, with nothing else. Nearly half of the synthetic other speech is hard negatives."
    )
    tables = [
        build_rates_table("The detector", "test", {n: results.measure_rates(c) for n, c in sets.items()}, notes=[note])
    ]
    for name, clips in results.recordings.regression_sets.items():
        rate, minutes = results.measure_false_alarms(clips), sum(clip.seconds for clip in clips) / 60
        frequent = ", ".join(f"{word} {count}" for word, count in results.count_false_alarms(clips).most_common(5))
        rows.append([name, f"{minutes:.1f}", str(rate.count), format_estimate(rate), frequent])
    if rows:
        columns = ["recordings", "minutes", "false alarms", "per hour", "most frequent"]
        tables.append(Table("False alarms", columns, rows, ["A word that is in the transcript is no false alarm."]))
    name, clips = list(sets.items())[-1]
    by_word, by_speaker = results.measure_subgroups(clips)
    tables.append(build_rates_table(f"By word: {name}", "word", by_word, column_count=2))
    return tables + (
        [build_rates_table(f"By speaker, worst first: {name}", "speaker", by_speaker)] if by_speaker else []
    )


def plot_det_curve(path: Path, results: KeywordResults, name: str, keywords: Mapping[Clip, str]) -> None:
    """Plot misses against false alarms per hour, on the regression sets or else on the test set's other speech."""
    clips = results.get_regression_clips() or [c for c in results.get_test_sets()[name] if c not in keywords]
    if not clips or not keywords:
        return
    axes, indices = reports.create_axes(), range(len(CURVE_THRESHOLDS))
    rates = [results.measure_false_alarms(clips, index).value for index in indices]
    misses = [
        100 * np.mean([results.detections[c].curve[index] != [w] for c, w in keywords.items()]) for index in indices
    ]
    axes.plot(rates, misses, "o-", label="one threshold for all words")
    for label, point in zip(CURVE_THRESHOLDS, zip(rates, misses, strict=True), strict=True):
        axes.annotate(label, point, xytext=(4, 4), textcoords="offset points", size="x-small")
    default_point = results.measure_false_alarms(clips).value, 100 - results.measure_rates(list(keywords)).recall.value
    axes.plot(*default_point, "r*", markersize=14, label="default thresholds")
    axes.set_xscale("symlog", linthresh=1)
    axes.xaxis.set_major_formatter("{x:g}")  # The default labels are TeX, which create_axes disables.
    source = "--keep-data" if results.get_regression_clips() else f"other speech of {name}"
    axes.set(
        xlabel=f"False alarms per hour, on {source}", ylabel=f"Missed, % of {name}", title="Best is the bottom left"
    )
    axes.legend()
    axes.figure.savefig(path)


def build_report(results: KeywordResults, thresholds: Sequence[float], directory: Path) -> Report:
    """Write the transcripts and the plots to `directory`, and return the report."""
    (name, clips), words = list(results.get_test_sets().items())[-1], list(results.words)
    keywords = {clip: word for clip in clips if (word := results.get_keyword(clip))}
    confusion = np.zeros((len(words), len(words)), int)
    for clip, word in keywords.items():
        confusion[words.index(word), words.index(results.detections[clip].best_word)] += 1
    script.plot_confusion(directory / "spotter_confusion.png", words, confusion, f"The detector on {name}")
    plot_det_curve(directory / "det_curve.png", results, name, keywords)
    columns = {
        "reported": {clip: ", ".join(detection.words) for clip, detection in results.detections.items()},
        "most probable word": {clip: detection.best_word for clip, detection in results.detections.items()},
    }
    sets = results.get_test_sets() | {f"keep: {key}": each for key, each in results.recordings.regression_sets.items()}
    reports.write_transcripts(directory / "transcripts.csv", sets, columns)
    rates = zip(("accuracy", "keywords_caught", "unknown_accepted"), results.measure_rates(clips), strict=True)
    headline = {key: rate.value for key, rate in rates if rate.total}
    if kept := results.get_regression_clips():
        headline["false_alarms_per_hour"] = results.measure_false_alarms(kept).value
    report = ClipReport(build_tables(results, thresholds), headline, details={"threshold": max(thresholds)})
    report.clips = [
        ClipResult(set_name, clip, results.get_keyword(clip) or "", " ".join(results.detections[clip].words))
        for set_name, members in sets.items()
        for clip in members
    ]
    apply_verdict(report, build_gates(results))
    return report
