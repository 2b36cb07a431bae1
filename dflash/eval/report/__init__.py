"""A run as one HTML page, which needs no script and no network."""

from dflash.eval.report.page import render_report

__all__ = ["render_report"]
