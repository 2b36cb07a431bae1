"""Renders a gate's verdict as JUnit XML or Markdown, for CI systems. Users' text is escaped in both."""

import re
from xml.etree import ElementTree

from dflash.eval.gate import Verdict
from dflash.eval.text import SHOWN, describe_fall, printable


def render_junit(verdict: Verdict) -> str:
    """Returns JUnit XML with a test case for each of the gate's rules."""
    failures = sum(not outcome.passed for outcome in verdict.outcomes)
    counts = {"tests": str(len(verdict.outcomes)), "failures": str(failures), "errors": "0"}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name="dflash check")
    suite.set("skipped", str(sum(not outcome.applied for outcome in verdict.outcomes)))
    for outcome in verdict.outcomes:
        case = ElementTree.SubElement(suite, "testcase", classname="dflash.check", name=outcome.name)
        message = printable(outcome.message)
        if not outcome.applied:
            ElementTree.SubElement(case, "skipped", message=message)
        elif outcome.passed:
            ElementTree.SubElement(case, "system-out").text = message
        else:
            ElementTree.SubElement(case, "failure", message=message).text = message
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def render_markdown(verdict: Verdict) -> str:
    """Returns a Markdown table of the gate's rules, and a list of the requests that fell."""
    lines = [f"## dflash check {'passed' if verdict.passed else 'failed'}", ""]
    lines += ["| Rule | Result | Detail |", "|---|---|---|"]
    lines += [f"| {o.name} | {o.label if o.passed else '**FAIL**'} | {_escaped(o.message)} |" for o in verdict.outcomes]
    if fallen := verdict.comparison.fallen if verdict.comparison else []:
        lines += ["", f"Requests that fell ({min(len(fallen), SHOWN)} of {len(fallen)}):", ""]
        lines += [f"- Request {_escaped(describe_fall(fall))}" for fall in fallen[:SHOWN]]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    """Escapes text for a line of Markdown, including the colon or dot that would turn it into a link."""
    text = re.sub(r"[\\`*_\[\]|~$#@!]|:(?=\S)|(?<=www)\.", r"\\\g<0>", printable(text), flags=re.IGNORECASE)
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
