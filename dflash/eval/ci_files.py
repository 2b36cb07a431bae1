"""A gate's verdict in the forms that CI systems show. Users' text stays text in both."""

import re
from xml.etree import ElementTree

from dflash.eval.gate import Verdict
from dflash.eval.text import SHOWN, describe_fall, printable


def render_junit(verdict: Verdict) -> str:
    """A test case for each rule."""
    failures = sum(not outcome.passed for outcome in verdict.outcomes)
    counts = {"tests": str(len(verdict.outcomes)), "failures": str(failures), "errors": "0"}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name="dflash check")
    for outcome in verdict.outcomes:
        case = ElementTree.SubElement(suite, "testcase", classname="dflash.check", name=outcome.name)
        message = printable(outcome.message)
        if outcome.passed:
            ElementTree.SubElement(case, "system-out").text = message
        else:
            ElementTree.SubElement(case, "failure", message=message).text = message
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def render_markdown(verdict: Verdict) -> str:
    lines = [f"## dflash check {'passed' if verdict.passed else 'failed'}", ""]
    lines += ["| Rule | Result | Detail |", "|---|---|---|"]
    lines += [f"| {o.name} | {'pass' if o.passed else '**FAIL**'} | {_escaped(o.message)} |" for o in verdict.outcomes]
    if fallen := verdict.comparison.fallen if verdict.comparison else []:
        lines += ["", f"Requests that fell ({min(len(fallen), SHOWN)} of {len(fallen)}):", ""]
        lines += [f"- Request {_escaped(describe_fall(fall))}" for fall in fallen[:SHOWN]]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    """For use inside a line. The colon and the dot of what looks like an address would make it a link."""
    text = re.sub(r"[\\`*_\[\]|~$#@!]|:(?=\S)|(?<=www)\.", r"\\\g<0>", printable(text), flags=re.IGNORECASE)
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
