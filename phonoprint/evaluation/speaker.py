"""Metrics and charts for scored speaker verification trials."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from phonoprint.arrays import BoolArray, Float64Array
from phonoprint.evaluation.metrics import compute_equal_error_rate, compute_roc
from phonoprint.evaluation.report import Block, Chart, Section, Table, create_figure

_TARGET_PRIOR = 0.01
_BOOTSTRAP_SAMPLES = 1000
_FAST_ACCEPT_SECONDS = 15.0
_EARLY_SPEECH_SECONDS = (3, 6)
_KIND_METRICS = ("EER", "Impostors accepted", "Genuine accepted")
_DET_TICKS = (0.1, 0.5, 2, 5, 10, 20, 40)


class ScoredTrials(NamedTuple):
    """The trials of one enrollment condition, as columns."""

    is_target: BoolArray
    score: Float64Array
    decision: NDArray[np.str_]
    decision_seconds: Float64Array
    claimed_speaker: NDArray[np.str_]
    actual_speaker: NDArray[np.str_]
    speech_seconds: Float64Array = np.empty(0)  # at the decision

    @property
    def has_both_classes(self) -> bool:
        return bool(self.is_target.any() and not self.is_target.all())


Conditions = Mapping[str, ScoredTrials]  # by the condition's name, such as "4 calls"


def compute_cllr(is_target: BoolArray, scores: Float64Array) -> float:
    """Return the cost, in bits, of `scores` as natural-log likelihood ratios. All zeros cost 1."""
    target_cost = np.logaddexp(0, -scores[is_target]).mean()
    return float((target_cost + np.logaddexp(0, scores[~is_target]).mean()) / np.log(4))


def compute_min_dcf(is_target: BoolArray, scores: Float64Array) -> float:
    """Return the minimum detection cost over all thresholds. Rejecting every trial costs 1."""
    roc = compute_roc(is_target, scores)
    false_accept_costs = roc.false_accept_rates * (1 - _TARGET_PRIOR) / _TARGET_PRIOR
    return float((1 - roc.hit_rates + false_accept_costs).min())


def compute_eer_interval(trials: ScoredTrials) -> tuple[float, float]:
    """Return the 95% bootstrap interval of the equal error rate.

    Speakers are resampled instead of trials, because one speaker's errors are correlated.
    """
    order = np.argsort(-trials.score)
    pairs = [trials.claimed_speaker[order], trials.actual_speaker[order]]
    speakers, speaker_indices = np.unique(pairs, return_inverse=True)
    (claimed, actual), is_target = speaker_indices.reshape(2, -1), trials.is_target[order]
    tie_ends = np.flatnonzero(np.diff(trials.score[order], append=-np.inf))
    rng, count, error_rates = np.random.default_rng(0), len(speakers), []
    for weights in rng.multinomial(count, np.full(count, 1 / count), _BOOTSTRAP_SAMPLES):
        hits = np.append(0, (weights[claimed] * is_target).cumsum()[tie_ends])
        accepts = np.append(0, (weights[claimed] * weights[actual] * ~is_target).cumsum()[tie_ends])
        if hits[-1] and accepts[-1]:
            accept_rates = accepts / accepts[-1]
            error_rates.append(np.interp(0, accept_rates + hits / hits[-1] - 1, accept_rates))
    low, high = np.quantile(error_rates or [0, 1], [0.025, 0.975])
    return float(low), float(high)


def _format_percentage(flags: BoolArray) -> str:
    return f"{100 * flags.mean():.2f}%" if len(flags) else "-"


def _format_median(seconds: Float64Array) -> str:
    return f"{np.median(seconds):.1f} s" if len(seconds) else "-"


def _format_metrics(trials: ScoredTrials) -> dict[str, str]:
    is_target, scores, seconds = trials.is_target, trials.score, trials.decision_seconds
    is_accepted, is_rejected = trials.decision == "accept", trials.decision == "reject"
    score_metrics = ["-"] * 4
    if trials.has_both_classes:
        low, high = compute_eer_interval(trials)
        score_metrics = [
            f"{100 * compute_equal_error_rate(is_target, scores):.2f}%",
            f"{100 * low:.1f} to {100 * high:.1f}%",
            f"{compute_min_dcf(is_target, scores):.3f}",
            f"{compute_cllr(is_target, scores):.3f}",
        ]
    names = ("EER", "EER, 95% interval over speakers", f"minDCF, prior {_TARGET_PRIOR}", "Cllr")
    return {
        "Genuine trials": str(is_target.sum()),
        "Impostor trials": str((~is_target).sum()),
        **dict(zip(names, score_metrics, strict=True)),
        "Impostors accepted": _format_percentage(is_accepted[~is_target]),
        "Genuine accepted": _format_percentage(is_accepted[is_target]),
        f"Genuine accepted within {_FAST_ACCEPT_SECONDS:.0f} s": _format_percentage(
            (is_accepted & (seconds <= _FAST_ACCEPT_SECONDS))[is_target]
        ),
        **{
            f"Genuine accepted by {limit} s of speech": _format_percentage(
                (is_accepted & (trials.speech_seconds <= limit))[is_target]
            )
            for limit in _EARLY_SPEECH_SECONDS
        },
        "Genuine rejected": _format_percentage(is_rejected[is_target]),
        "Neither accepted nor rejected": _format_percentage(~is_accepted & ~is_rejected),
        "Median time to accept the genuine": _format_median(seconds[is_target & is_accepted]),
        "Median speech to accept the genuine": _format_median(
            trials.speech_seconds[is_target & is_accepted]
        ),
        "Median time to reject an impostor": _format_median(seconds[~is_target & is_rejected]),
    }


@dataclass(frozen=True)
class SpeakerEvaluation:
    """The speaker verification results of `phonoprint evaluate`."""

    conditions: Conditions
    false_accept_rate: float
    is_calibrated: bool
    # Rescores the trials with calls truncated to several durations. Only the report needs it.
    score_truncated_calls: Callable[[], Mapping[float, Conditions]]
    # The trials on one kind of evidence each, by its name. Empty unless there are several kinds.
    conditions_by_kind: Mapping[str, Conditions] = field(default_factory=dict)

    def format_lines(self) -> list[str]:
        """Return the metrics as plain text."""
        return [self._format_summary(), *self._build_table().format_lines()]

    def build_sections(self) -> list[Section]:
        """Return the metrics and charts for the HTML report."""
        charts = []
        conditions = {
            name: trials for name, trials in self.conditions.items() if trials.has_both_classes
        }
        if conditions:
            charts = [
                _plot_det_curves(conditions),
                _plot_error_by_duration(conditions, self.score_truncated_calls()),
                *(self._plot_scores(name, trials) for name, trials in conditions.items()),
                _plot_time_to_accept(conditions),
            ]
        for name in conditions if self.conditions_by_kind else ():
            kinds = {kind: each[name] for kind, each in self.conditions_by_kind.items()}
            charts.append(
                _plot_det_curves(kinds | {"fused": conditions[name]}, f"Enrolled on {name}")
            )
        blocks: list[Block] = [self._format_summary(), self._build_table(), *charts]
        return [Section("Speaker verification", blocks)]

    def _format_summary(self) -> str:
        note = "" if self.is_calibrated else " This method's scores are not likelihood ratios."
        return f"Speakers, at a false-accept rate of {100 * self.false_accept_rate:g}%.{note}"

    def _build_table(self) -> Table:
        columns = [_format_metrics(trials) for trials in self.conditions.values()]
        rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
        counts = [Counter(trials.decision.tolist()) for trials in self.conditions.values()]
        for outcome in sorted(set().union(*counts) - {"accept", "reject"}):
            rows.append(
                [f"Trials that ended as {outcome}", *(str(each[outcome]) for each in counts)]
            )
        for kind, conditions in self.conditions_by_kind.items():
            columns = list(map(_format_metrics, conditions.values()))
            for name in _KIND_METRICS:
                rows.append([f"On {kind} alone: {name}", *(column[name] for column in columns)])
        return Table(["Enrolled on", *self.conditions], rows)

    def _plot_scores(self, name: str, trials: ScoredTrials) -> Chart:
        unit = "Natural-log likelihood ratio" if self.is_calibrated else "Score"
        figure, axes = _create_axes(unit, "Share of trials (%)")
        bins = np.histogram_bin_edges(trials.score, 40).tolist()
        for label, color, is_target in (
            ("impostor", "tab:red", False),
            ("genuine", "tab:green", True),
        ):
            scores = trials.score[trials.is_target == is_target]
            weights = np.full(len(scores), 100 / len(scores))
            axes.hist(scores, bins, weights=weights, alpha=0.6, label=label, color=color)
        axes.legend()
        return Chart(figure, f"Scores at the end of the call, enrolled on {name}.")


def _create_axes(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = create_figure()
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.3)
    return figure, axes


def _compute_probits(rates: Iterable[float]) -> list[float]:
    return [NormalDist().inv_cdf(min(max(rate, 1e-5), 1 - 1e-5)) for rate in rates]


def _plot_det_curves(conditions: Conditions, legend_title: str = "Enrolled on") -> Chart:
    figure, axes = _create_axes("False accepts (%)", "False rejects (%)")
    for name, trials in conditions.items():
        roc = compute_roc(trials.is_target, trials.score)
        miss_probits = _compute_probits(1 - roc.hit_rates)
        axes.plot(_compute_probits(roc.false_accept_rates), miss_probits, label=name)
    ticks = _compute_probits(tick / 100 for tick in _DET_TICKS)
    limits = _compute_probits([0.0005, 0.6])
    axes.plot(limits, limits, ":", color="gray")
    axes.set(xticks=ticks, yticks=ticks, xticklabels=_DET_TICKS, yticklabels=_DET_TICKS)
    axes.set(xlim=limits, ylim=limits)
    axes.legend(title=legend_title)
    return Chart(figure, "DET curves at the end of the call. One with no errors is off the chart.")


def _plot_error_by_duration(names: Iterable[str], by_seconds: Mapping[float, Conditions]) -> Chart:
    figure, axes = _create_axes("Seconds of call", "Error (%)")
    for name in names:
        runs = [conditions[name] for conditions in by_seconds.values()]
        error_rates = [100 * compute_equal_error_rate(run.is_target, run.score) for run in runs]
        accept_rates = [100 * (run.decision[~run.is_target] == "accept").mean() for run in runs]
        (line,) = axes.plot(list(by_seconds), error_rates, "o-", label=f"EER, {name}")
        label = f"impostors accepted, {name}"
        axes.plot(list(by_seconds), accept_rates, ".--", color=line.get_color(), label=label)
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.legend()
    return Chart(figure, "Error when every call is truncated to this duration.")


def _plot_time_to_accept(conditions: Conditions) -> Chart:
    figure, axes = _create_axes("Seconds of speech", "Genuine callers accepted (%)")
    for name, trials in conditions.items():
        times = np.sort(trials.speech_seconds[trials.is_target & (trials.decision == "accept")])
        percentages = 100 * np.arange(len(times) + 1) / trials.is_target.sum()
        axes.step(np.append(0, times), percentages, where="post", label=name)
    axes.set(xlim=(0, None), ylim=(0, 101))
    axes.legend(title="Enrolled on", loc="lower right")
    return Chart(figure, "Time to accept.")
