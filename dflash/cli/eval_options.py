"""What the commands that measure acceptance share: their flags, and the way from those flags to a run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from dflash.cli.command import Command, Given
from dflash.cli.flags import INTEGER, NAME_OR_PATH, NUMBER, PATH, SWITCH, TEXT, Flag, Kind
from dflash.cli.options import ENGINE_FLAGS, SAMPLING_FLAGS, engine_options, sampling_params
from dflash.cli.ranks import together
from dflash.cli.results import Results, check_outputs
from dflash.errors import OptionError
from dflash.parallel.environment import launched_ranks

if TYPE_CHECKING:
    from dflash.engine.engine import Engine
    from dflash.eval.remote import Server
    from dflash.eval.run import Run
    from dflash.prompts import PromptRecord

_SHARE = Kind("X", "a share such as 0.02 or 2%", lambda text, _: float(text[:-1]) / 100 if "%" in text else float(text))

PROMPT_FILE_FLAGS = (
    Flag("prompt_format", TEXT, r'Make each prompt of these columns, as in "{context}\n\n{input}".'),
    Flag("encoding", TEXT, "The prompt file's text encoding, such as cp1250. Default: detected."),
)
SERVER_FLAGS = (
    Flag(
        "base_url", TEXT, "Measure this running server, such as http://127.0.0.1:8000/v1. --model is its served name."
    ),
    Flag("api_key", TEXT, "The server's bearer token. Default: DFLASH_API_KEY."),
    Flag("concurrency", INTEGER, "The requests that are under way on the server at once. Default: 1."),
    Flag("timeout", NUMBER, "The seconds that the server may take for an answer. Default: 600."),
    Flag("retries", INTEGER, "How often a time-out, a 429 or a dropped connection is tried again. Default: 4."),
)
EVAL_FLAGS = (
    Flag("prompts", NAME_OR_PATH, "A file, or a data set such as gsm8k. Default: the built-in set."),
    *PROMPT_FILE_FLAGS,
    Flag("limit", INTEGER, "Take only this many prompts, from the start."),
    Flag("all_turns", SWITCH, "Also ask a prompt's later turns, each after the model's own answer."),
    Flag("raw", SWITCH, "Continue each prompt as it is, with no chat template."),
    Flag("thinking", SWITCH, "The chat template's thinking mode. Default: what the drafter was trained for."),
    Flag("speedup", SWITCH, "Also decode plainly, and compare speed and text."),
    Flag("out", PATH, "Write the run to this JSON file."),
    Flag("resume", SWITCH, "Go on with an interrupted run, and keep the answers that it saved."),
    Flag("report", PATH, "Write an HTML page to this file."),
    *SERVER_FLAGS,
    *ENGINE_FLAGS,
    *SAMPLING_FLAGS,
)
TOLERANCE_FLAG = Flag("tolerance", _SHARE, "The pooled loss against the baseline that still passes. Default: 0.02.")
PRECISION_FLAG = Flag("across_precision", SWITCH, "One run's target may be a quantised form of the other's.")
GATE_FLAGS = (
    Flag("min_acceptance", NUMBER, "The floor for the pooled acceptance length."),
    Flag("min_request_acceptance", NUMBER, "The floor for each request's acceptance length."),
    Flag("baseline", PATH, "A run file to compare with.", none_help="Leave out the config file's baseline."),
    TOLERANCE_FLAG,
    PRECISION_FLAG,
    Flag("junit", PATH, "Write the verdict to this file as JUnit XML."),
    Flag("markdown", PATH, "Write the verdict to this file as Markdown."),
)


class EvalCommand(Command):
    """A command whose `--config` may be a gate's. The keys that only the gate acts on are checked, and then left out.

    If there were any, `gate` is set, so that the run is made as `check` makes it.
    """

    def _merge(self, typed: dict[str, Any]) -> Given:
        unset = {name: None for flag in GATE_FLAGS for name in (flag.key, f"no_{flag.key}")}
        given = Command(self.run, (*self.flags, *GATE_FLAGS), self.arguments)._merge(unset | typed)
        gate = {"gate": True} if given.keys() & unset.keys() else {}
        return {key: value for key, value in given.items() if key not in unset} | gate


@contextmanager
def opened(given: Given) -> Iterator[tuple["Engine | Server", Sequence["PromptRecord"]]]:
    """Yields what is measured, and the prompts. Whatever can be refused without weights is refused before they load."""
    if "base_url" not in given:
        with opened_engine(given) as local:
            yield local
        return
    local_only = [flag.name for flag in ENGINE_FLAGS if flag.key in given and flag.key != "model"]
    if local_only:
        raise OptionError(
            f"{', '.join(local_only)} cannot be set on a running server; "
            "with --base-url, leave that out of the flags and of any config file"
        )
    prompts = read_prompts(given)
    with opened_server(given, given.get("model")) as server:
        yield server, prompts


def opened_server(given: Given, served_name: str | None) -> "Server":
    from dflash.eval.remote import Server

    if given.get("speedup"):
        raise OptionError("--speedup needs an engine of this process; run the server with and without its drafter")
    if launched_ranks() > 1:
        raise OptionError("--base-url needs one process, and no torchrun; --concurrency loads the server")
    return Server(model=served_name, **{flag.key: given[flag.key] for flag in SERVER_FLAGS if flag.key in given})


@contextmanager
def opened_engine(given: Given) -> Iterator[tuple["Engine", Sequence["PromptRecord"]]]:
    if "base_url" not in given and (unused := [flag.name for flag in SERVER_FLAGS if flag.key in given]):
        raise OptionError(f"{', '.join(unused)} is for a running server; give --base-url, or leave that out")
    if given.get("speedup"):
        if given.get("prefix_caching"):
            raise OptionError("--speedup times both sides without the prefix cache; leave out --prefix-caching")
        given = given | {"prefix_caching": False}
    options = engine_options(given, speculation="chain")
    prompts = read_prompts(given)

    from dflash.engine.engine import Engine
    from dflash.eval.settings import deterministic_if_possible
    from dflash.models.pair import PairSpec, placement

    together(lambda: placement(options))
    spec = together(lambda: PairSpec.from_options(options))
    if given.get("gate") and "deterministic" not in given:
        options = deterministic_if_possible(options, spec)
    with Engine.from_options(options, spec) as engine:
        yield engine, prompts


def measure(
    given: Given,
    engine: "Engine | Server",
    prompts: Sequence["PromptRecord"],
    results: Results,
    baseline: "Run | None" = None,
) -> "Run":
    """Evaluates the prompts, and writes `--out` and `--report`."""
    from dflash.eval import evaluate

    keywords: dict[str, Any] = {
        key: given[key] for key in ("thinking", "raw", "speedup", "across_precision") if key in given
    }
    keywords |= {
        "comparable_to": baseline,
        "journal": results.journal,
        "progress": True,
        "data_parallel": "base_url" not in given,
    }
    run = evaluate(engine, prompts, sampling_params(given), **keywords)
    results.write_run(run)
    return run


def read_prompts(given: Given) -> Sequence["PromptRecord"]:
    """Loads the prompts, once the flags that need no model have been checked."""
    from dflash.prompts import load_prompts

    sampling_params(given)
    if given.get("raw") and "thinking" in given:
        raise OptionError("--thinking is for the chat template, which --raw leaves out")
    together(lambda: check_outputs(given))
    chosen = {key: given[key] for key in ("limit", "all_turns", "prompt_format", "encoding") if key in given}
    return together(lambda: load_prompts(given.get("prompts"), **chosen))
