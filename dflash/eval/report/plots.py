"""The geometry of the reports' charts, in the units of their SVG view box."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

WIDTH, HEIGHT = 480, 220
LEFT, TOP, BOTTOM = 46, 12, 180  # the edges of the area that the columns fill
_MAX_LABELS, _MAX_BINS, _MAX_TICKS = 16, 20, 5


@dataclass(frozen=True)
class Column:
    x: float
    width: float
    height: float
    tip: str


@dataclass(frozen=True)
class Chart:
    columns: list[Column]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


@dataclass(frozen=True)
class Lines:
    base: str
    new: str
    tokens: int
    steps: int


def reach_chart(reach: Sequence[float]) -> Chart:
    tips = [f"draft {position}: {share:.1%} of steps" for position, share in enumerate(reach, 1)]
    labels = [(index + 0.5, str(index + 1)) for index in range(len(reach))]
    return _chart(reach, tips, labels, top=1, y_step=0.25, y_text="{:.0%}".format)


def request_histogram(lengths: Sequence[float]) -> Chart:
    """Bins the requests by acceptance length, from 1: that of a drafter that is never right."""
    width = _round_step(max(max(lengths) - 1, 1) / _MAX_BINS)
    bins = Counter(int((length - 1) / width + 1e-9) for length in lengths)
    counts = [bins[index] for index in range(max(max(bins) + 1, 10))]
    edges = [f"{1 + index * width:g}" for index in range(len(counts) + 1)]
    tips = [f"{low} to under {high}: {count:,}" for low, high, count in zip(edges, edges[1:], counts, strict=False)]
    step = _round_step(max(max(counts) / _MAX_TICKS, 1))
    top = math.ceil(max(counts) / step) * step
    return _chart(counts, tips, list(enumerate(edges))[::2], top=top, y_step=step, y_text="{:,.0f}".format)


def step_lines(base: Sequence[int], new: Sequence[int]) -> Lines:
    """Plots the steps that two answers have taken against their tokens. A steeper line has lower acceptance."""
    tokens, steps = 1 + max(sum(base), sum(new)), max(len(base), len(new), 1)

    def points(emitted: Sequence[int]) -> str:
        return " ".join(
            f"{LEFT + (WIDTH - LEFT) * reached / tokens:.1f},{BOTTOM - (BOTTOM - TOP) * step / steps:.1f}"
            for step, reached in enumerate(accumulate(emitted, initial=1))
        )

    return Lines(points(base), points(new), tokens, steps)


def _round_step(least: float) -> float:
    """Rounds `least` up to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)


def _chart(
    values: Sequence[float],
    tips: list[str],
    labels: Sequence[tuple[float, str]],  # at a distance from the left, in columns
    *,
    top: float,
    y_step: float,
    y_text: Callable[[float], str],
) -> Chart:
    pitch, scale = (WIDTH - LEFT - 14) / len(values), (BOTTOM - TOP) / top
    return Chart(
        columns=[
            Column(LEFT + (index + 0.08) * pitch, 0.84 * pitch, max(value * scale, 1) if value else 0, tip)
            for index, (value, tip) in enumerate(zip(values, tips, strict=True))
        ],
        x_ticks=[(LEFT + at * pitch, text) for at, text in labels[:: math.ceil(len(labels) / _MAX_LABELS)]],
        y_ticks=[(BOTTOM - n * y_step * scale, y_text(n * y_step)) for n in range(round(top / y_step) + 1)],
    )
