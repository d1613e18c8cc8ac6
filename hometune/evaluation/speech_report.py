"""The tables, plot and headline figures of a speech recognizer's run."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from hometune import common
from hometune.common import Cell, Clip, Estimate, Report, Table, format_estimate
from hometune.evaluation import gates, parity_set, reports
from hometune.evaluation.gates import Gate
from hometune.evaluation.html_report import ClipReport, ClipResult
from hometune.evaluation.metrics import WER, Metric
from hometune.evaluation.results import PREVIOUS, EvaluationResults, EvaluationSet, Role


def format_metric(results: EvaluationResults, row: str, clips: Sequence[Clip], metric: Metric) -> Cell:
    """Return the rate, marked in the terminal if it differs significantly from the base model's."""
    cell = format_estimate(results.measure(row, clips, metric))
    is_marked = metric.is_paired and metric is not WER and results.measure_change(row, clips, metric).is_significant
    return cell._replace(summary=f"{cell.summary}*") if is_marked else cell


def build_set_table(results: EvaluationResults, evaluation_set: EvaluationSet) -> Table:
    clips, (base, *_) = evaluation_set.clips, results.rows
    is_unspaced = sum(bool(re.search(f"[{common.UNSPACED_SCRIPTS}]", clip.text)) for clip in clips) > len(clips) / 2
    unit, columns = "CER" if is_unspaced else "WER", dict[str, Sequence[Cell | str]]()
    columns[unit] = [format_metric(results, row, clips, WER) for row in results.rows]
    baselines = {f"{unit} change": base}
    if PREVIOUS in results.rows and evaluation_set is results.target:
        baselines["change from previous"] = PREVIOUS
    for label, baseline in baselines.items():
        changes = {row: results.measure_change(row, clips, WER, baseline) for row in results.rows if row != baseline}
        columns[label] = [format_estimate(changes[row], True) if row in changes else "" for row in results.rows]
    for metric in results.get_metrics(evaluation_set)[1:]:
        estimates = [results.measure(row, clips, metric) for row in results.rows]
        if any(each.count if metric.is_hidden_at_zero else each.total for each in estimates):
            columns[metric.label] = [format_metric(results, row, clips, metric) for row in results.rows]
    note = f"{len(clips)} clips; the bootstrap resamples by {common.get_bootstrap_groups(clips)[0]}."
    notes = [f"{note} False insertions are per 100 clips." if results.names else note]
    title = evaluation_set.name[0].upper() + evaluation_set.name[1:]
    return Table(title, ["model", *columns], list(zip(results.rows, *columns.values(), strict=True)), notes)


def build_name_table(results: EvaluationResults, is_real: bool) -> Table:
    def format_column(row: str) -> list[str]:
        totals = [Counter[str]() for _ in range(3)]
        for clip in results.get_clips(is_real=is_real):
            for total, counts in zip(totals, results.matcher.compare(clip, results.rows[row][clip]), strict=True):
                total.update(counts)
        expected, recalled, inserted = totals
        return [f"{recalled[n]}/{expected[n]}" + (f" +{inserted[n]}" if inserted[n] else "") for n in results.names]

    rows = list(zip(results.names, *map(format_column, results.rows), strict=True))
    title = f"Recall per name: {'recordings' if is_real else 'synthetic voices'}"
    return Table(title, ["name", *results.rows], rows, ["+N counts false insertions."])


def build_examples_table(results: EvaluationResults, row: str) -> Table:
    """Show the first clips and the first errors, so that nothing is cherry-picked."""
    clips, hypotheses, (base, *_) = results.target.clips, results.rows[row], results.rows
    with_errors = [clip for clip in clips[4:] if common.count_word_errors(clip, hypotheses[clip])[0]]
    cells = [[clip.text, results.base[clip], hypotheses[clip]] for clip in [*clips[:4], *with_errors[:2]]]
    return Table("Examples: the first four, and the next two with an error", ["reference", base, row], cells)


def build_tables(results: EvaluationResults, row: str) -> list[Table]:
    tables = [build_set_table(results, evaluation_set) for evaluation_set in results.sets]
    for is_real in (True, False):
        if any(results.matcher.find_names(clip.text) for clip in results.get_clips(is_real=is_real)):
            tables.append(build_name_table(results, is_real))
    for dimension, groups in results.get_subgroups().items():
        cells = [[key, *(format_metric(results, r, clips, WER) for r in results.rows)] for key, clips in groups.items()]
        tables.append(Table(f"WER by {dimension}: {results.target.name}", [dimension, *results.rows], cells))
    return [*tables, build_examples_table(results, row)]


def compare_with_baseline(results: EvaluationResults, row: str, baseline: str) -> str:
    """`baseline` needs no training, so say whether `row` is significantly better at anything."""
    metric, regression_sets = results.target_metric, [each for each in results.sets if each.role is Role.REGRESSION]
    comparisons = [(metric.label, results.target.clips, metric)]
    comparisons += [("false insertions", results.get_clips(), results.matcher.insertions)]
    comparisons += [(f"WER on {each.name}", each.clips, WER) for each in regression_sets]
    changes = [results.measure_change(row, clips, each, baseline) for _, clips, each in comparisons]
    wins = [
        label
        for (label, _, each), change in zip(comparisons, changes, strict=True)
        if change.is_significant and (change.value > 0) == each.is_minimum
    ]
    summary = f"Change in {metric.label} from '{baseline}' to '{row}': {format_estimate(changes[0], True).detail}."
    if wins:
        return f"{summary} Fine-tuning is significantly better in: {', '.join(wins)}."
    return f"{summary} The baseline is as good here and needs no training: use it if your app supports it."


def compute_headline(results: EvaluationResults, row: str) -> dict[str, float]:
    matcher, real = results.matcher, results.get_clips(is_real=True)
    test = results.target.clips if not results.targets_names else results.get_clips(Role.TARGET, is_real=True)
    figures = {
        "test_wer": (test, WER),
        "noisy_wer": (results.get_clips(Role.NOISY), WER),
        "everyday_wer": (results.get_clips(Role.REGRESSION, is_real=False), WER),
        "keep_wer": (results.get_clips(Role.REGRESSION, is_real=True), WER),
    }
    for prefix, clips in {"": results.get_clips(is_real=False), "real_": real}.items() if results.names else ():
        figures |= {
            f"{prefix}name_recall": (clips, matcher.recall),
            f"{prefix}false_names": (clips, matcher.insertions),
        }
    estimates = {key: results.measure(row, clips, metric) for key, (clips, metric) in figures.items()}
    headline = {key: estimate.value for key, estimate in estimates.items() if estimate.total}
    if "test_wer" in headline:
        base_wer = common.measure_rate(test, results.base).value
        headline |= {"base_wer": base_wer, "wer_cut": 100 * (1 - headline["test_wer"] / base_wer) if base_wer else 0.0}
    return headline


def plot_tradeoff(path: Path, results: EvaluationResults, regression_set: EvaluationSet) -> None:
    axes, metric = reports.create_axes(), results.target_metric
    for index, (row, marker) in enumerate(zip(results.rows, "osD^vP*X<>", strict=False)):
        x, y = (
            results.measure_change(row, regression_set.clips),
            results.measure_change(row, results.target.clips, metric),
        )
        x, y = (x, y) if index else (Estimate(0, 0, 0),) * 2
        bars = {"xerr": reports.get_error_bars([x]), "yerr": reports.get_error_bars([y])}
        axes.errorbar(x.value, y.value, **bars, fmt=marker, capsize=3, elinewidth=1, label=row)
    axes.axvline(common.WER_MARGIN, color="gray", linestyle=":", label=f"margin: {common.WER_MARGIN} points")
    axes.set_xlabel(f"Change in WER on {regression_set.name}, points")
    axes.set_ylabel(f"Change in {metric.label} on {results.target.name}")
    axes.set_title("Best is the top left; bars are 95% intervals")
    axes.yaxis.set_inverted(not metric.is_minimum)
    axes.legend(fontsize="small")
    axes.figure.savefig(path)


def build_report(results: EvaluationResults, row: str, directory: Path, other_gates: Sequence[Gate] = ()) -> Report:
    """Write the transcripts, the parity set and the plot to `directory`, and return the report on `row`."""
    error_counts = {
        f"errors: {name}": {clip: common.count_word_errors(clip, text)[0] for clip, text in hypotheses.items()}
        for name, hypotheses in results.rows.items()
    }
    sets = {each.name: each.clips for each in results.sets}
    reports.write_transcripts(directory / "transcripts.csv", sets, {**results.rows, **error_counts})
    parity_set.write_parity_set(directory, [c for c in results.target.clips if results.target_metric.count(c, "")[1]])
    for regression_set in [each for each in results.sets if each.role is Role.REGRESSION][:1]:
        plot_tradeoff(directory / "tradeoff.png", results, regression_set)
    report = ClipReport(build_tables(results, row), compute_headline(results, row))
    report.clips = [
        ClipResult(name, clip, clip.text, results.rows[row][clip], results.base[clip])
        for name, clips in sets.items()
        for clip in clips
    ]
    gates.apply_verdict(report, [*results.build_gates(row), *other_gates])
    return report
