"""Formats runs and comparisons as text. Users' ids and categories pass through `printable` first."""

from collections.abc import Sequence

from dflash.config import LOOKUP
from dflash.eval.comparison import Comparison, Fall
from dflash.eval.run import Run, Speedup
from dflash.eval.summary import Split, Summary, summarize

SHOWN = 20  # the most rows of a list that can grow with the prompts
_WORST = 5


def printable(text: str, max_length: int | None = None) -> str:
    """Puts text on one line, and escapes control characters and all else that XML or a terminal would act on."""
    shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    return shown if max_length is None or len(shown) <= max_length else shown[: max_length - 3] + "..."


def listed(names: Sequence[str]) -> str:
    rest = f" and {len(names) - SHOWN} more" if len(names) > SHOWN else ""
    return ", ".join(printable(name, 120) for name in names[:SHOWN]) + rest


def figure(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def format_run(run: Run) -> str:
    summary = summarize(run)
    interval = " (95% interval {:.2f} to {:.2f})".format(*summary.interval) if summary.interval else ""
    rows = [
        ("acceptance length", figure(summary.acceptance_length) + interval),
        ("mean of requests", f"{figure(summary.mean_of_requests)} (as in the DFlash paper)"),
        ("accepted drafts", f"{figure(summary.accepted_drafts)} a step (as in TensorRT-LLM)"),
        ("reach by position", " ".join(f"{share:.0%}" for share in summary.reach) or "-"),
        ("size", f"{summary.requests} requests, {summary.steps} steps, {summary.tokens} tokens"),
        ("template", _template(run)),
        ("speculation", describe_speculation(run, summary)),
        ("speed", f"{figure(summary.tokens_per_second, 1)} tokens/s"),
    ]
    if run.is_remote:
        rows += [("server", describe_server(run)), ("counts", _counts(run))]
    if run.speedup:
        rows += _speedup_rows(run.speedup, summary)
    if summary.errors:
        rows.append(("errors", listed([request.id for request in run.requests if request.finish_reason == "error"])))
    if summary.nonfinite_drafts:
        rows.append(("non-finite drafts", f"in {summary.nonfinite_drafts} steps"))
    tables = (
        ("category", summary.by_category),
        ("part", summary.by_part),
        ("context length", summary.by_context),
        ("worst request", summary.worst),
    )
    return "\n\n".join([_labelled(rows), *(_splits(title, splits) for title, splits in tables if splits)])


def format_comparison(comparison: Comparison) -> str:
    rows = [("acceptance length", describe_change(comparison))]
    texts = f"{comparison.different_texts} of {comparison.requests} differ"
    if comparison.different_texts and comparison.shared_change is not None:
        texts += f"; on the text in common the change is {comparison.shared_change:+.1%}"
    rows.append(("texts", texts))
    if comparison.inconsistent:
        rows.append(("note", f"in {comparison.inconsistent} requests emitted does not add up to token_ids"))
    rows += [("fell", describe_fall(fall)) for fall in comparison.fallen[:SHOWN]]
    if len(comparison.fallen) > SHOWN:
        rows.append(("fell", f"{len(comparison.fallen) - SHOWN} more"))
    rows += [("not applied", f"{rule}: {reason}") for rule, reason in comparison.not_applied.items()]
    return _labelled([*rows, ("result", describe_result(comparison))])


def describe_change(comparison: Comparison) -> str:
    interval = " (95% interval {:+.1%} to {:+.1%})".format(*comparison.interval) if comparison.interval else ""
    return f"{comparison.base:.2f} to {comparison.new:.2f}, {comparison.change:+.1%}{interval}"


def describe_fall(fall: Fall) -> str:
    parts = [f"{fall.base:.2f} to {fall.new:.2f}", f"{fall.change:+.1%}"]
    if not fall.same_text:
        parts.append("another text")
    if fall.collapsed:
        parts.append("collapsed")
    return f"{printable(fall.id, 120)}: {', '.join(parts)}"


def describe_result(comparison: Comparison) -> str:
    limit = f"the tolerance of {comparison.tolerance * 100:g}%"
    causes = []
    if comparison.pooled_regression:
        worst = [fall.id for fall in comparison.fallen if not fall.collapsed][:_WORST]
        causes.append(f"the pooled loss is above {limit}" + (f" (most in {listed(worst)})" if worst else ""))
    if comparison.collapsed:
        causes.append(f"collapsed: {listed([fall.id for fall in comparison.collapsed])}")
    if comparison.errored:
        causes.append(f"ended with an error: {listed(comparison.errored)}")
    if comparison.degenerated:
        causes.append(f"degenerated into repetition: {listed(comparison.degenerated)}")
    if comparison.cut_short:
        causes.append(f"ended far sooner than in the baseline: {listed(comparison.cut_short)}")
    if comparison.divergence:
        causes.append(f"the texts leave the baseline far beyond rounding ({comparison.divergence})")
    if causes:
        return f"regression: {'; '.join(causes)}"
    if comparison.over_tolerance:
        return f"passed: the loss is above {limit}, but the texts differ and chance can explain it"
    return f"passed: within {limit}"


def describe_speculation(run: Run, summary: Summary) -> str:
    mode, tree = run.settings.get("speculation"), run.settings.get("tree_size")
    if run.is_remote:
        mode = None if run.drafted_nothing else "the server's"
    parts = [printable(str(mode or "none"), 20)]
    if tree:
        rows = f"{printable(str(tree), 20)} rows"
        parts[0] += f", trees of up to {rows}" if mode == "auto" else f", {rows}"
    if summary.checked_drafts:
        parts.append(f"{summary.checked_drafts:.1f} drafts checked a step")
    if mode and summary.plain_steps:
        parts.append(f"speculation was off in {summary.plain_steps} of {summary.steps} steps")
    if run.setting("lookup"):
        parts.append("lookup alone" if run.setting("draft", "name") == LOOKUP else "with lookup")
    if run.setting("sampled_drafts"):
        parts.append("sampled drafts")
    if run.settings.get("deterministic"):
        parts.append("deterministic")
    return "; ".join(parts)


def describe_server(run: Run) -> str:
    engine, url, concurrency = (
        printable(str(run.setting("server", key)), 200) for key in ("engine", "url", "concurrency")
    )
    return f"{engine} at {url}, {concurrency} at a time"


def _counts(run: Run) -> str:
    """Says how much a server told, which decides the figures that a run has."""
    if any(request.wave is not None for request in run.requests):
        return "sums of the requests that ran together, from the server's counters"
    told = {request.resolution for request in run.requests if request.emitted}
    return "each request's " + next((kind for kind in ("totals", "histogram") if kind in told), "steps")


def _template(run: Run) -> str:
    if run.settings.get("template") is None:
        return "none (raw)"
    thinking = run.settings.get("thinking")
    return f"the target's, thinking {'as it defaults' if thinking is None else 'on' if thinking else 'off'}"


def _speedup_rows(speedup: Speedup, summary: Summary) -> list[tuple[str, str]]:
    ratio = f"{figure(summary.speedup)}x over plain decoding at {figure(summary.plain_tokens_per_second, 1)} tokens/s"
    found = speedup.differences
    verdict = f"differs from plain decoding in {len(found)} requests" if found else "the same as plain decoding"
    widest = sorted(found.items(), key=lambda entry: -abs(1e300 if entry[1].margin is None else entry[1].margin))
    return [("speedup", ratio), ("text", verdict)] + [
        ("", f"{printable(name, 120)}: from token {first.position}, logit margin {figure(first.margin, 4)}")
        for name, first in widest[:SHOWN]
    ]


def _labelled(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<19}{value}" for label, value in rows)


def _splits(title: str, splits: list[Split]) -> str:
    rows = [(title, "requests", "steps", "acceptance")]
    rows += [(printable(s.name, 60), str(s.requests), str(s.steps), figure(s.acceptance_length)) for s in splits]
    width = max(14, *(len(row[0]) for row in rows))
    return "\n".join(f"{name:<{width}}" + "".join(f"{cell:>12}" for cell in cells) for name, *cells in rows)
