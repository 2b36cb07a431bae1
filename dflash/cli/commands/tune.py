"""`dflash tune`."""

import sys
from functools import partial
from typing import TYPE_CHECKING

from dflash.cli.command import Command, Given
from dflash.cli.eval_options import EVAL_FLAGS, read_prompts
from dflash.cli.flags import INTEGER, NAME_OR_PATH, PATH, SWITCH, Flag
from dflash.cli.options import ENGINE_FLAGS, SAMPLING_FLAGS, engine_options, sampling_params
from dflash.cli.results import journal_path
from dflash.errors import OptionError
from dflash.files import write_atomically
from dflash.parallel.environment import launched_ranks

if TYPE_CHECKING:
    from dflash.tune.search import Space

_LEAST_PROMPTS, _BATCHES = 32, 4
_LISTS = (
    Flag("draft", NAME_OR_PATH, "A drafter to try, beside lookup and mtp. Can be repeated. Default: auto.", many=True),
    Flag("block_size", INTEGER, "The block sizes to try, such as 16,8. Default: the drafter's, 8 and 4.", many=True),
    Flag("tree_size", INTEGER, "The tree sizes to try. Default: 16,32,64.", many=True),
)
_FIXED = tuple(flag for flag in ENGINE_FLAGS if flag.key not in [listed.key for listed in _LISTS])
_AS_IN_EVAL = ("prompts", "prompt_format", "encoding", "all_turns", "raw", "thinking")
_FLAGS = (
    *(flag for flag in EVAL_FLAGS if flag.key in _AS_IN_EVAL),
    Flag("limit", INTEGER, f"Take this many prompts. Default: {_BATCHES} batches, and at least {_LEAST_PROMPTS}."),
    Flag("out", PATH, "Write the choice to this config file, which the other commands take as --config."),
    Flag("allow_text_changes", SWITCH, "Let the choice be an FP8 target or KV cache, which change the text."),
    Flag("resume", SWITCH, "Go on with an interrupted search, and keep the timings that it saved."),
    *_LISTS,
    *_FIXED,
    *SAMPLING_FLAGS,
)
_say = partial(print, flush=True)


def tune(given: Given) -> None:
    """Rank drafters and settings by their speed on your prompts and device.

    Give the --max-batch that you serve at. An engine flag that you give is fixed, and the others are searched.
    """
    from dflash.tune.candidate import PLAIN, SPECULATION_KEYS

    space = _space(given)
    target = {key: value for key, value in space.fixed.items() if key not in SPECULATION_KEYS}
    options = engine_options(target | PLAIN)
    if launched_ranks() > options.ranks:
        raise OptionError(f"tune times one engine, and {launched_ranks()} ranks were launched for {options.ranks}")
    prompts = read_prompts({"limit": max(_LEAST_PROMPTS, _BATCHES * options.max_batch)} | given)

    from dflash.eval.text import printable
    from dflash.tune.ranking import Ranking
    from dflash.tune.search import search
    from dflash.tune.text import format_config, format_ranking
    from dflash.tune.trials import Trials

    asked = prompts, sampling_params(given), given.get("thinking"), given.get("raw", False)
    trials = Trials(lambda settings: engine_options(target | settings), space, *asked, partial(_say, file=sys.stderr))
    trials.save_to(journal_path(given), given.get("resume", False))
    subject = f"{len(trials.workload.hashes)} requests at batch {options.max_batch}, on {trials.hardware}"
    try:
        try:
            search(space, trials)
        finally:
            if trials.ranked:
                ranking = Ranking(trials.ranked, space.allow_text_changes)
                table = format_ranking(ranking, trials.skipped, options.max_batch)
                _say(f"{printable(options.model)}: {subject}\n\n{table}")
        if "out" in given:
            settings = {"model": options.model, "max_batch": options.max_batch} | target | ranking.choice.settings
            speedup = ranking.ratio(ranking.choice, ranking.plain).value
            comment = f"dflash tune: {speedup:.2f} times as fast as plain decoding; {subject}"
            write_atomically(given["out"], format_config(settings, comment))
    except BaseException:
        if trials.saved and trials.saved.is_written:
            where = f"the timings are saved in {trials.saved.path}"
            _say(f"no config was written; {where}, and the same command with --resume keeps them", file=sys.stderr)
        raise
    if trials.saved:
        trials.saved.discard()


def _space(given: Given) -> "Space":
    """Refuses a bad value now, since the search would only skip it."""
    from dflash.tune.search import WITHOUT_A_MODEL, Space

    fixed = {flag.key: given[flag.key] for flag in _FIXED if flag.key in given}
    drafts = [engine_options({"draft": draft}).draft for draft in given.get("draft", ["auto"])]
    for key in ("block_size", "tree_size"):
        for size in given.get(key, ()):
            engine_options(fixed | {key: size})
    engine_options(fixed)
    if "draft_revision" in fixed and len(set(drafts) - {None, *WITHOUT_A_MODEL}) != 1:
        raise OptionError("--draft-revision needs exactly one drafter model")
    sizes = given.get("block_size", ()), given.get("tree_size", ())
    return Space([draft for draft in drafts if draft], *sizes, fixed, given.get("allow_text_changes", False))


COMMAND = Command(tune, _FLAGS)
