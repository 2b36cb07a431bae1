"""Measures acceptance, compares runs and gates on them. Only what runs a model imports torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dflash.eval.ci_files import render_junit, render_markdown
from dflash.eval.comparison import Comparison, compare
from dflash.eval.gate import Verdict, check
from dflash.eval.journal import Journal
from dflash.eval.pairing import ComparisonError
from dflash.eval.run import RequestResult, Run
from dflash.eval.run_file import RunFileError, load_run, save_run
from dflash.eval.summary import Summary, summarize

if TYPE_CHECKING:
    from dflash.eval.doctor import diagnose
    from dflash.eval.measure import evaluate
    from dflash.eval.remote import Server, ServerError
    from dflash.eval.report import render_comparison, render_report

__all__ = [
    "Comparison",
    "ComparisonError",
    "Journal",
    "RequestResult",
    "Run",
    "RunFileError",
    "Server",
    "ServerError",
    "Summary",
    "Verdict",
    "check",
    "compare",
    "diagnose",
    "evaluate",
    "load_run",
    "render_comparison",
    "render_junit",
    "render_markdown",
    "render_report",
    "save_run",
    "summarize",
]

_LAZY = {
    "diagnose": "dflash.eval.doctor",
    "evaluate": "dflash.eval.measure",
    "render_comparison": "dflash.eval.report",
    "render_report": "dflash.eval.report",
    "Server": "dflash.eval.remote",
    "ServerError": "dflash.eval.remote",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'dflash.eval' has no attribute {name!r}")
