"""A run, or two side by side, as one HTML page, which needs no script and no network."""

from dflash.eval.report.comparison_page import render_comparison
from dflash.eval.report.page import render_report

__all__ = ["render_comparison", "render_report"]
