"""The doctor's entry: it measures an engine or a server, and examines that run."""

import os
from collections.abc import Sequence

from dflash.config import EngineOptions, means_lookup
from dflash.engine.engine import Engine
from dflash.errors import OptionError
from dflash.eval.backend import Backend
from dflash.eval.doctor.examine import examine
from dflash.eval.doctor.examine_server import examine_server
from dflash.eval.doctor.findings import Diagnosis
from dflash.eval.measure import as_records, evaluate
from dflash.prompts import PromptRecord
from dflash.request import SamplingParams

Prompts = Sequence[PromptRecord | str] | str | os.PathLike[str] | None


def diagnose(
    engine: Engine,
    prompts: Prompts = None,
    params: SamplingParams | None = None,
    *,
    thinking: bool | None = None,
    raw: bool = False,
    reference: Prompts = None,
    progress: bool = False,
    server: Backend | None = None,
) -> Diagnosis:
    """Evaluates `engine`, which must have `speculation="chain"`, and says what holds its acceptance down.

    `reference` are prompts that the drafter is known to suit; by default, some of the built-in ones.
    With a `server`, it evaluates that instead, and rescores its answers with the weights of `engine`.
    """
    require_chain(engine.options)
    records, known = as_records(prompts), None if reference is None else as_records(reference)
    run = evaluate(server or engine, records, params, thinking=thinking, raw=raw, progress=progress)
    if server:
        return examine_server(engine, server, run, records, params or SamplingParams(), known, progress)
    return examine(engine, run, records, params or SamplingParams(), known, progress)


def require_chain(options: EngineOptions) -> None:
    if options.draft is None or means_lookup(options.draft):
        raise OptionError(
            "the doctor examines a drafter model, and with plain decoding or lookup there is none; "
            "name one with draft= (--draft)"
        )
    if options.lookup or options.sampled_drafts:
        raise OptionError("the doctor examines the drafter alone; leave out lookup and sampled_drafts")
    if options.draft_quantization not in (None, "auto"):
        raise OptionError("the doctor examines the drafter as it is stored; leave out draft_quantization")
    if options.speculation != "chain":
        raise OptionError(
            f"the doctor replays whole blocks, so it needs speculation='chain' (--speculation chain), "
            f"not {options.speculation!r}"
        )
