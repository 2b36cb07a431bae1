"""Fills the report's template. All text passes through `_visible` and then through Jinja's escaping."""

import re
from typing import Any

import jinja2

from dflash.eval.report import plots
from dflash.eval.run import RequestResult, Run, flat_settings
from dflash.eval.summary import summarize
from dflash.eval.text import describe_server, describe_speculation

OPEN_ANSWERS = 10
GROUP = 100  # answers behind one fold: a browser lays out only what is unfolded

# Control characters, overrides of the writing direction, and halves of surrogate pairs.
_INVISIBLE = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def render_report(run: Run) -> str:
    """Returns an HTML page with a run's figures, its plots, and its answers coloured by who chose each token."""
    summary = summarize(run)
    lengths = [length for request in run.requests if (length := request.acceptance_length)]
    ordered = sorted(run.requests, key=_trouble_first)
    return fill(
        "page.html",
        run=run,
        summary=summary,
        settings=dict(flat_settings(run.settings)),
        speculation=describe_speculation(run, summary),
        server=describe_server(run),
        plots=plots,
        reach=plots.reach_chart(summary.reach) if summary.reach else None,
        histogram=plots.request_histogram(lengths) if lengths else None,
        groups=[ordered[start : start + GROUP] for start in range(0, len(ordered), GROUP)],
        anchors={request.id: f"answer-{number}" for number, request in enumerate(ordered, 1)},
        open_answers=OPEN_ANSWERS,
    )


def fill(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = _figure
    return environment.get_template(template).render(**values)


def _trouble_first(request: RequestResult) -> tuple[bool, float, str]:
    sound = request.finish_reason in ("stop", "length") and not request.nonfinite_drafts
    return sound, request.acceptance_length or float("inf"), request.id


def _visible(value: Any) -> Any:
    if type(value) is not str:  # markup from the template's own macros is a subclass
        return value
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], value)


def _figure(value: float | None, spec: str = ",.2f") -> str:
    return "–" if value is None else format(value, spec)
