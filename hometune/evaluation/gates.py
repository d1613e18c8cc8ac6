"""Release gates, and the one function that turns them into a verdict."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hometune import common
from hometune.common import Estimate, Report

SHIP, DO_NOT_SHIP, NOT_ENOUGH_EVIDENCE = "ship", "do not ship", "not enough evidence"
MIN_CLIP_COUNT = 20  # distinct real clips, below which a set is no evidence


class Requirement(enum.Enum):
    """What `ship` needs of a gate, besides the absence of a significant failure."""

    NONE = enum.auto()  # for synthetic data and small subgroups, which can show harm but not its absence
    ESTIMATE = enum.auto()  # The point estimate is within the limit.
    INTERVAL = enum.auto()  # The whole interval is within the limit.


class Status(enum.IntEnum):
    FAILED = 0
    INCONCLUSIVE = 1
    PASSED = 2


@dataclass(frozen=True)
class Gate:
    """A limit on one measured quantity. Without an estimate it stands for evidence that is missing."""

    description: str
    estimate: Estimate | None = None
    limit: float = 0.0
    is_minimum: bool = False
    requirement: Requirement = Requirement.INTERVAL
    is_change: bool = False  # A paired change is significant against zero, and any other quantity against `limit`.
    advice: str = "Record more to tell."

    def get_status(self) -> Status:
        if self.estimate is None:
            return Status.INCONCLUSIVE
        if not self.estimate.total:
            return Status.INCONCLUSIVE if self.requirement is Requirement.INTERVAL else Status.PASSED
        sign = -1 if self.is_minimum else 1  # From here on, higher is worse.
        best, worst = sorted([sign * self.estimate.low, sign * self.estimate.high])
        value, limit = sign * self.estimate.value, sign * self.limit
        if value > limit and best > (0 if self.is_change else limit):
            return Status.FAILED
        is_met = {Requirement.NONE: True, Requirement.ESTIMATE: value <= limit, Requirement.INTERVAL: worst < limit}
        return Status.PASSED if is_met[self.requirement] else Status.INCONCLUSIVE

    def explain(self) -> str:
        if self.estimate is None:
            return self.description
        measured = common.format_estimate(self.estimate, self.is_change).detail
        expected = f"expected {'above' if self.is_minimum else 'below'} {self.limit:g}"
        advice = f" {self.advice}" if self.get_status() is Status.INCONCLUSIVE else ""
        return f"{self.description}: {measured}; {expected}.{advice}"


def decide_verdict(gates: Iterable[Gate]) -> tuple[str, list[str]]:
    """Return the decision and its reasons: every gate that did not pass, then the evidence in favor."""
    ordered = sorted(gates, key=Gate.get_status)
    decisions = {Status.FAILED: DO_NOT_SHIP, Status.INCONCLUSIVE: NOT_ENOUGH_EVIDENCE, Status.PASSED: SHIP}
    decisive = [g for g in ordered if g.get_status() is not Status.PASSED or g.requirement is Requirement.INTERVAL]
    return decisions[ordered[0].get_status()], [gate.explain() for gate in decisive]


def apply_verdict(report: Report, gates: Sequence[Gate]) -> None:
    report.decision, report.reasons = decide_verdict(gates)
    measured = [gate for gate in sorted(gates, key=Gate.get_status) if not gate.estimate or gate.estimate.total]
    report.details["gates"] = [{"status": gate.get_status().name.lower(), "text": gate.explain()} for gate in measured]
