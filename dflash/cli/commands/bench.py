"""`dflash bench`."""

import json
from dataclasses import asdict
from importlib.metadata import version
from typing import TYPE_CHECKING

from dflash import __version__
from dflash.bench.plot import check_plot, draw
from dflash.cli.command import Command, Given
from dflash.cli.flags import INTEGER, PATH, TEXT, Flag
from dflash.cli.options import ENGINE_FLAGS, SAMPLING_FLAGS, engine_options, sampling_params
from dflash.cli.ranks import together
from dflash.config import MTP
from dflash.errors import OptionError
from dflash.files import check_writable, write_atomically

if TYPE_CHECKING:
    from dflash.bench.steps import StepTiming

_SHAPES = "qwen3-4b, qwen3-8b, qwen3.5-4b, qwen3.5-9b, qwen3.8-27b, qwen3-30b-a3b or qwen3.6-35b-a3b"
_SAMPLING_KEYS = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
_FLAGS = (
    Flag("shape", TEXT, f"Random weights of a published size, in place of --model and --draft: {_SHAPES}."),
    Flag("batch", INTEGER, "Batch sizes, such as 1,32. Default: the config file's max_batch, or 1.", many=True),
    Flag("context", INTEGER, "Prompt lengths. Default: 512.", many=True),
    Flag("steps", INTEGER, "Steps to time for each. Default: 50."),
    Flag("json", PATH, "Also write the figures to this file."),
    Flag("plot", PATH, "Also draw step time against the batch, as .svg, .png or .pdf."),
    Flag("quantization", TEXT, "The format of a --shape's layers: fp8, int4 or nvfp4. With --model, fp8 as it loads."),
    *(flag for flag in ENGINE_FLAGS if flag.key not in ("max_batch", "quantization")),
    *(flag for flag in SAMPLING_FLAGS if flag.key in _SAMPLING_KEYS),
)
_HEADINGS = (
    "batch",
    "context",
    "step ms",
    "floor ms",
    "step/floor",
    "GEMM ms",
    "step/GEMM",
    "overhead GB",
    "TTFT ms",
)


def bench(given: Given) -> None:
    """Time a decode step beside the hardware's floor, and the TTFT. --speculation defaults to chain."""
    params, shape, quantization = sampling_params(given), given.get("shape"), given.get("quantization")
    if shape is None and quantization in ("int4", "nvfp4"):
        raise OptionError(f"--quantization {quantization} needs --shape; to time a real model, give a quantised one")
    options = engine_options(given if shape is None else {**given, "quantization": None})
    names_a_drafter = given.get("draft") not in (None, MTP)
    if shape is not None and (
        names_a_drafter or any(map(given.get, ("model", "adapter", "revision", "draft_revision")))
    ):
        raise OptionError(
            "--shape makes its own weights, so --model and --draft cannot go with it, nor can --adapter or a revision"
        )
    together(lambda: check_writable(given["json"]) if "json" in given else None)
    if "plot" in given:
        check_plot(given["plot"])

    from dflash.bench.steps import time_steps

    sizes = given.get("batch", [given.get("max_batch", 1)]), given.get("context", [512]), given.get("steps", 50)
    subject = f"{shape} shape, random weights" if shape else options.model
    subject += f", {quantization}" if quantization else ""
    results: list[StepTiming] = []
    try:
        for timing in time_steps(options, shape, *sizes, params, quantization):
            results.append(timing)
            _print_row(timing, subject if len(results) == 1 else None)
    finally:  # a batch that does not fit must not cost the figures before it
        if results and "json" in given:
            versions = {"dflash-engine": __version__, "torch": version("torch")}
            report = {"format_version": 1, "subject": subject, "versions": versions, "results": [*map(asdict, results)]}
            write_atomically(given["json"], json.dumps(report, indent=2) + "\n")
        if results and "plot" in given:
            draw(results, subject, given["plot"])


def _print_row(t: "StepTiming", title: str | None) -> None:
    recurrent = None if t.recurrent_bytes is None else t.recurrent_bytes / 2**20
    optional = {"experts touched": t.experts_touched, "recurrent MiB": recurrent}
    extra = {name: f"{figure:.1f}" for name, figure in optional.items() if figure is not None}
    headings = *_HEADINGS, *extra
    if title:
        print(f"{title}; {t.device}; {t.dtype}; {t.rows} rows a request; reads {t.bandwidth_gb_s:,.0f} GB/s")
        print("  ".join(headings))
    figures = t.step_ms, t.floor_ms, t.step_ms / t.floor_ms, t.products_ms, t.step_ms / t.products_ms
    overhead = "-" if t.overhead_bytes is None else f"{t.overhead_bytes / 1e9:.2f}"
    ttft = "-" if t.first_token_ms is None else f"{t.first_token_ms:.1f}"
    cells = t.batch, t.context, *(f"{figure:.2f}" for figure in figures), overhead, ttft, *extra.values()
    print("  ".join(f"{cell:>{len(name)}}" for cell, name in zip(cells, headings, strict=True)), flush=True)


COMMAND = Command(bench, _FLAGS, passed_over=[flag for flag in ENGINE_FLAGS if flag.key == "max_batch"])
