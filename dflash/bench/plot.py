"""Draws step times against the batch size."""

import io
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from dflash.errors import OptionError
from dflash.files import check_writable, write_atomically

if TYPE_CHECKING:
    from dflash.bench.steps import StepTiming


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise OptionError(f"the plot {path} must end in .svg, .png or .pdf")
    if find_spec("matplotlib") is None:
        raise OptionError("a plot needs matplotlib: install dflash-engine with the extra [plot]")
    check_writable(path)


def draw(timings: Sequence["StepTiming"], subject: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.2, 3.9), layout="constrained")
    axes, first = figure.subplots(), timings[0]
    for context in sorted({timing.context for timing in timings}):
        own = sorted((timing for timing in timings if timing.context == context), key=lambda timing: timing.batch)
        batches = [timing.batch for timing in own]
        (line,) = axes.plot(batches, [t.step_ms for t in own], "o-", label=f"step, {context:,} tokens of context")
        axes.plot(batches, [t.floor_ms for t in own], "--", color=line.get_color(), label="its floor")
    gemms = sorted({timing.batch: timing.products_ms for timing in timings}.items())
    axes.plot(*zip(*gemms, strict=True), ":", color="gray", label="the vendor's GEMMs alone")
    axes.set_xscale("log", base=2)
    axes.set_xticks([batch for batch, _ in gemms], [str(batch) for batch, _ in gemms])
    axes.set(xlabel="requests in the batch", ylabel="milliseconds a step", ylim=(0, None))
    axes.set_title(f"{subject}\n{first.device}, {first.dtype}, {first.rows} rows a request", size=10, parse_math=False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, fontsize=9)
    content = io.BytesIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "dflash"}):
        figure.savefig(content, format=path.suffix[1:].lower(), dpi=150)
    write_atomically(path, content.getvalue())
