"""Formats a search's result: the ranked table, and the config file of its choice."""

import os
from collections.abc import Sequence

import yaml

from dflash.eval.answers import same_text
from dflash.eval.intervals import pooled
from dflash.eval.text import figure, printable
from dflash.tune.candidate import Candidate, Settings, as_flags
from dflash.tune.ranking import Ranking

_HEADINGS = ("", "tokens/s", "speed-up", "against *", "acceptance", "other texts", "settings")
_LOCATIONS = ("model", "draft", "adapter")


def format_ranking(ranking: Ranking, skipped: Sequence[Candidate], batch: int) -> str:
    choice = ranking.choice
    rows = [_HEADINGS, *(_row(ranking, candidate, choice, batch) for candidate in ranking.candidates)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join([*map(str.rjust, cells[:-1], widths), cells[-1]]) for cells in rows]
    parts = [table, _legend(ranking, choice)]
    if skipped:
        parts.append([f"skipped {as_flags(one.settings)}: {printable(str(one.skipped), 400)}" for one in skipped])
    return "\n\n".join("\n".join(lines) for lines in parts)


def format_config(settings: Settings, comment: str) -> str:
    """A folder is written with its whole path, since a reader takes a relative one from where the file lies."""
    folders = {key: os.path.expanduser(settings[key]) for key in _LOCATIONS if settings.get(key)}
    whole = {key: os.path.abspath(folder) for key, folder in folders.items() if os.path.isdir(folder)}
    return f"# {printable(comment)}\n{yaml.safe_dump(settings | whole, sort_keys=False, allow_unicode=True)}"


def _row(ranking: Ranking, candidate: Candidate, choice: Candidate, batch: int) -> tuple[str, ...]:
    answers, plain_answers = candidate.timings[0].answers, ranking.plain.timings[0].answers
    speedup, (least, most) = ranking.ratio(candidate, ranking.plain)
    against, (low, high) = ranking.ratio(candidate, choice)
    different = sum(not same_text(*pair) for pair in zip(plain_answers, answers, strict=True))
    return (
        "*" * (candidate is choice) + "!" * candidate.changes_text,
        f"{batch * candidate.rate:,.1f}",
        "-" if candidate is ranking.plain else f"{speedup:.2f}x ({least:.2f} to {most:.2f})",
        "-" if candidate is choice else f"{against - 1:+.0%} ({low - 1:+.0%} to {high - 1:+.0%})",
        figure(pooled(answers)),
        str(different),
        as_flags(candidate.settings),
    )


def _legend(ranking: Ranking, choice: Candidate) -> list[str]:
    lines = ["* is the choice. The speed-up is over plain decoding, and each range is a 95% interval."]
    if choice is not ranking.allowed[0]:
        lines.append("  It is not the fastest, but it is simpler, and chance can explain the difference.")
    if choice is not ranking.plain and ranking.ratio(choice, ranking.plain).interval[0] <= 1:
        lines.append("  It is not surely faster than plain decoding. More prompts and an idle device would tell.")
    if all(len(candidate.timings) == 1 for candidate in ranking.candidates):
        lines.append("  Nothing was timed twice yet, so the intervals leave out the machine's noise.")
    if any(candidate.changes_text for candidate in ranking.candidates):
        is_barred = len(ranking.allowed) < len(ranking.candidates)
        advice = "It is chosen only with --allow-text-changes." if is_barred else "Check its answers' quality."
        lines.append(f"! rounds the target, which changes the text. {advice}")
    return lines
