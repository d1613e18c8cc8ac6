"""The hypotheses of several speech recognizers on the test sets, and the gates that follow from them."""

import enum
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from hometune import common
from hometune.common import Clip, Estimate, Hypotheses
from hometune.data.name_dataset import GENERAL
from hometune.data.splits import Recordings
from hometune.evaluation import metrics
from hometune.evaluation.gates import MIN_CLIP_COUNT, Gate, Requirement
from hometune.evaluation.metrics import EMPTY_OUTPUTS, WER, Metric, NameMatcher

BASE, PREVIOUS = "base model", "previous version"
Transcribe = Callable[[Sequence[Clip]], Hypotheses]


class Role(enum.Enum):
    TARGET = enum.auto()  # should improve
    REGRESSION = enum.auto()  # must not get worse
    NOISY = enum.auto()  # augmented copies of a target set


@dataclass(frozen=True)
class EvaluationSet:
    name: str
    clips: Sequence[Clip]
    role: Role
    shares_templates: bool = False  # with the training data

    @property
    def is_real(self) -> bool:
        return not self.clips[0].synthetic

    def group_clips(self, get_key: Callable[[Clip], str]) -> dict[str, list[Clip]]:
        """Return the subgroups, or none if there is only one."""
        groups = defaultdict(list)
        for clip in self.clips:
            groups[get_key(clip) or "other"].append(clip)
        return dict(sorted(groups.items())) if len(groups) > 1 else {}


def build_sets(
    recordings: Recordings, target: Sequence[Clip] = (), general: Sequence[Clip] = ()
) -> list[EvaluationSet]:
    """Return the non-empty sets among the user's recordings and the synthetic `target` and `general` clips.

    Test recordings of the kind "general", as the recording page makes them, are a regression set beside the others.
    """
    test = [clip for clip in recordings.test if clip.kind != GENERAL] or recordings.test
    general_test = (
        [clip for clip in recordings.test if clip.kind == GENERAL] if len(test) < len(recordings.test) else []
    )
    sets = [
        EvaluationSet("test recordings", test, Role.TARGET, recordings.shares_templates),
        EvaluationSet("held-out synthetic voices", target, Role.TARGET),
        *(EvaluationSet(f"keep: {name}", clips, Role.REGRESSION) for name, clips in recordings.regression_sets.items()),
        EvaluationSet("general test recordings", general_test, Role.REGRESSION),
        EvaluationSet("synthetic general speech", general, Role.REGRESSION),
    ]
    return [each for each in sets if each.clips]


@dataclass
class EvaluationResults:
    sets: list[EvaluationSet]
    names: Sequence[str] = ()
    targets_names: bool = False  # whether the target is name recall instead of WER
    target_metrics: Sequence[Metric] = ()  # further metrics of the target sets
    rows: dict[str, dict[Clip, str]] = field(default_factory=dict)  # hypotheses by model; the first is the base model

    def __post_init__(self) -> None:
        self.matcher = NameMatcher(self.names)
        self.target_metric = self.matcher.recall if self.targets_names else WER
        targets = [each for each in self.sets if each.role is Role.TARGET]
        with_names = [each for each in targets if any(self.matcher.find_names(clip.text) for clip in each.clips)]
        self.target = (with_names if self.targets_names and with_names else targets)[0]

    @property
    def base(self) -> Hypotheses:
        return next(iter(self.rows.values()))

    def get_clips(self, role: Role | None = None, is_real: bool | None = None) -> list[Clip]:
        sets = [each for each in self.sets if role in (None, each.role) and is_real in (None, each.is_real)]
        return [clip for each in sets for clip in each.clips]

    def add_row(self, row: str, transcribe: Transcribe, clips: Collection[Clip] | None = None) -> None:
        """Transcribe all sets, or their members in `clips`. Set by set, so that other runs hit the cache."""
        common.log(f"Testing: {row}")
        selected = set(self.get_clips() if clips is None else clips)
        for each in self.sets:
            self.rows.setdefault(row, {}).update(transcribe([clip for clip in each.clips if clip in selected]))

    def get_metrics(self, evaluation_set: EvaluationSet) -> list[Metric]:
        if evaluation_set.role is Role.NOISY:
            return [WER, EMPTY_OUTPUTS]
        name_metrics = [self.matcher.recall, self.matcher.insertions] if self.names else []
        target_metrics = self.target_metrics if evaluation_set.role is Role.TARGET else []
        return [WER, *name_metrics, *target_metrics, *metrics.make_style_metrics(self.base), EMPTY_OUTPUTS]

    def get_subgroups(self) -> dict[str, dict[str, list[Clip]]]:
        """Return the breakdowns of the target set, by what they group on."""
        keys: dict[str, Callable[[Clip], str]] = {
            "kind": lambda clip: clip.kind or ("name" if self.matcher.find_names(clip.text) else ""),
            "speaker": lambda clip: clip.speaker,
        }
        return {name: groups for name, get_key in keys.items() if (groups := self.target.group_clips(get_key))}

    def measure(self, row: str, clips: Sequence[Clip], metric: Metric = WER) -> Estimate:
        return common.measure_rate(clips, self.rows[row], metric.count)

    def measure_change(self, row: str, clips: Sequence[Clip], metric: Metric = WER, baseline: str = "") -> Estimate:
        return common.measure_change(
            clips, self.rows[row], self.rows[baseline] if baseline else self.base, metric.count
        )

    def make_gates(self, row: str, where: str, clips: Sequence[Clip], metric: Metric, need: Requirement) -> list[Gate]:
        if not metric.is_paired:
            estimate = self.measure(row, clips, metric)
            return [Gate(f"On {where}, {metric.label}", estimate, metric.limit, metric.is_minimum, need)]
        change = self.measure_change(row, clips, metric)
        make_gate = functools.partial(Gate, f"On {where}, change in {metric.label}", change, is_change=True)
        if change.is_significant and not metric.allows_significant_rise:
            return [make_gate(0, metric.is_minimum, Requirement.NONE)]
        return [make_gate(metric.limit, metric.is_minimum, need)]

    def iterate_evidence_gates(self, row: str) -> Iterator[Gate]:
        """Yield what `ship` must prove: a gain on real test recordings, and the presence of real regression data."""
        target, metric = self.target, self.target_metric
        clips = [clip for clip in target.clips if metric.count(clip, "")[1]]
        is_evidence = target.is_real and len(clips) >= MIN_CLIP_COUNT
        change, description = self.measure_change(row, clips, metric), f"On {target.name}, change in {metric.label}"
        need = Requirement.INTERVAL if is_evidence else Requirement.NONE
        yield Gate(description, change, 0, metric.is_minimum, need, True, "Record more test speakers to tell.")
        if not is_evidence:
            source = (
                f"only {len(clips)} distinct recordings" if target.is_real else "synthetic voices, which overestimate"
            )
            advice = "Record 50 sentences or more by new speakers as --test-data."
            yield Gate(f"{description}: {common.format_estimate(change, True).detail}. That is from {source}. {advice}")
        if target.shares_templates:
            yield Gate("The test shares its sentence templates with the training data. Record more varied sentences.")
        if PREVIOUS in self.rows and row != PREVIOUS:
            change = self.measure_change(row, target.clips, WER, PREVIOUS)
            yield Gate("Change in WER from the previous version", change, 0, False, Requirement.NONE, True)
        if len(self.get_clips(Role.REGRESSION, is_real=True)) < MIN_CLIP_COUNT:
            yield Gate("Too little real general speech was tested. Record about ten minutes of it as --keep-data.")

    def build_gates(self, row: str) -> list[Gate]:
        """Return a gate for every quantity in the report on `row`."""
        gates = list(self.iterate_evidence_gates(row))
        for each in self.sets:
            for metric in self.get_metrics(each):
                need = Requirement.ESTIMATE if each.is_real else Requirement.NONE
                if each.is_real and each.role is Role.REGRESSION and metric is WER:
                    need = Requirement.INTERVAL
                gates += self.make_gates(row, each.name, each.clips, metric, need)
        for dimension, groups in self.get_subgroups().items():
            for value, clips in groups.items():
                gates += self.make_gates(row, f"{dimension} {value}", clips, WER, Requirement.NONE)
        for is_real in (True, False):
            clips_by_name = defaultdict(list)
            for clip in self.get_clips(is_real=is_real):
                for name in self.matcher.find_names(clip.text):
                    clips_by_name[name].append(clip)
            for name, clips in clips_by_name.items():
                count = functools.partial(self.matcher.count_recalled, name=name)
                metric = Metric(f"recall of {name}", count, -metrics.RECALL_MARGIN, is_minimum=True)
                gates += self.make_gates(
                    row, "recordings" if is_real else "synthetic voices", clips, metric, Requirement.NONE
                )
        return gates
