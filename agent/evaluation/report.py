"""One HTML page of an evaluation: the rates, DET curves and score distributions."""

import io
from collections.abc import Mapping
from statistics import NormalDist

import numpy as np
from jinja2 import Template
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from agent.evaluation.metrics import LABELS, Float64Array, Rates, compute_det_curve
from agent.evaluation.trials import Scores

_TICKS = np.array([0.01, 0.1, 1, 5, 20, 50])
_PAGE_TEMPLATE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>Pehchan evaluation</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 64rem; margin: auto; padding: 1rem }
td, th { padding: .3rem 1.2rem .3rem 0; text-align: left; border-bottom: 1px solid #ddd }
table { border-collapse: collapse } svg { width: 100%; height: auto }
</style>
<h1>Pehchan evaluation</h1><p>{{ description }}</p><table><tr><th></th>
{%- for group in rates %}<th>{{ group }}</th>{% endfor %}</tr>
{%- for name, label in labels.items() %}<tr><td>{{ label }}</td>
{%- for group in rates.values() %}<td>{{ group|attr(name) }}</td>{% endfor %}</tr>
{%- endfor %}</table>
<p>In brackets are 95% intervals, which are wide when there are few speakers.
These rates hold only for speakers, lines and days like these.</p>
{{ plots|safe }}</html>
"""


def _to_probit(ratios: Float64Array) -> Float64Array:
    return np.vectorize(NormalDist().inv_cdf)(np.clip(ratios, 5e-5, 1 - 5e-5))


def _draw_det(axes: Axes, groups: Mapping[str, Scores]) -> None:
    for name, scores in groups.items():
        ranks = np.unique(scores.first_round, return_inverse=True)[1].reshape(scores.genuine.shape)
        rejects, accepts = compute_det_curve(ranks, scores.genuine, np.ones(ranks.shape))
        corners = np.flatnonzero(np.diff(rejects, append=2))
        axes.step(
            _to_probit(accepts[corners]), _to_probit(rejects[corners]), label=name.replace("$", "")
        )
    ticks, labels = _to_probit(_TICKS / 100), [f"{tick:g}" for tick in _TICKS]
    axes.plot(ticks, ticks, ":", color="grey")
    axes.set_xticks(ticks, labels)
    axes.set_yticks(ticks, labels)
    axes.set(xlim=(-4, 0), ylim=(-4, 0), title="DET, after five words")
    axes.set(xlabel="Impostors accepted (%)", ylabel="Target speakers rejected (%)")
    axes.legend()


def _draw_scores(axes: Axes, scores: Scores, threshold: float) -> None:
    scored = np.isfinite(scores.first_round)
    for name, mask, hatch in (
        ("impostors", ~scores.genuine, "//"),
        ("target speakers", scores.genuine, ""),
    ):
        axes.hist(
            scores.first_round[mask & scored], 40, density=True, alpha=0.6, hatch=hatch, label=name
        )
    axes.axvline(threshold, color="black", linestyle="--", label="threshold")
    axes.set(title="Scores, after five words", xlabel="Score", ylabel="Density")
    axes.legend()


def render_report(
    description: str,
    groups: Mapping[str, Scores],
    rates: Mapping[str, Rates],
    threshold: float,
) -> str:
    figure = Figure((11, 4.8), layout="constrained")
    det_axes, histogram = figure.subplots(1, 2)
    _draw_det(det_axes, {name: groups[name] for name in rates})
    _draw_scores(histogram, groups["all"], threshold)
    svg = io.StringIO()
    figure.savefig(svg, format="svg")
    plots = svg.getvalue()[svg.getvalue().index("<svg") :]
    template = Template(_PAGE_TEMPLATE, autoescape=True, keep_trailing_newline=True)
    return template.render(description=description, rates=rates, labels=LABELS, plots=plots)
