"""Runs prompts through an engine or a server, and records each request."""

import os
import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from dflash import checks
from dflash.errors import OptionError, PromptError
from dflash.eval.backend import Backend
from dflash.eval.journal import Entry, Journal
from dflash.eval.pairing import pair_ids, require_same_settings
from dflash.eval.run import RequestResult, Run, Speedup
from dflash.eval.workload import Workload
from dflash.prompts import PromptRecord, load_prompts
from dflash.request import SamplingParams

if TYPE_CHECKING:
    from dflash.engine.engine import Engine


def evaluate(
    engine: "Engine | Backend",
    prompts: Sequence[PromptRecord | str] | str | os.PathLike[str] | None = None,
    params: SamplingParams | None = None,
    *,
    thinking: bool | None = None,
    raw: bool = False,
    speedup: bool = False,
    comparable_to: Run | None = None,
    progress: bool = False,
    data_parallel: bool = False,
    journal: Journal | None = None,
    across_precision: bool = False,
) -> Run:
    """Measures `engine`, an `Engine` or a `Server`, on `prompts`: records, user messages, or a file's name.

    Published figures are for `speculation="chain"`. `thinking` defaults to what the drafter was trained for.
    `speedup` also decodes plainly, and times both without the prefix cache.
    If the run could not be compared with `comparable_to`, by `compare` with that `across_precision`, nothing runs.
    A `journal` saves the answers as they come, and can give those of an interrupted run.

    With `data_parallel`, every rank must make this call: replicas share out the prompts, and all get the run.
    """
    params = SamplingParams() if params is None else params
    if not isinstance(params, SamplingParams):
        raise OptionError(f"params must be a SamplingParams, not {params!r:.80}")
    checks.flag("speedup", speedup)
    checks.flag("data_parallel", data_parallel)
    if isinstance(engine, Backend):
        if speedup or data_parallel:
            raise OptionError("speedup and data_parallel need an engine of this process, and not a server")
        backend = engine
    else:
        from dflash.eval.local import LocalBackend  # it imports torch

        backend = local = LocalBackend(engine, speedup, data_parallel)
    if thinking is not None:
        checks.flag("thinking", thinking)
    elif not checks.flag("raw", raw):
        thinking = backend.default_thinking()
    workload = backend.workload(as_records(prompts), params, thinking, raw)
    settings = backend.describe(workload)
    if comparable_to is not None:
        require_same_settings(comparable_to.settings, settings, across_precision)
        pair_ids({request.id: request.prompt_hash for request in comparable_to.requests}, workload.hashes)

    saved = journal.open(settings, workload.hashes, backend) if journal else []
    answers, seconds = _answer_all(backend, workload, journal, saved, plain=False, progress=progress)
    requests = [backend.finish(turn, answers[turn.id]) for turn in workload.turns(answers)]
    if not speedup:
        return Run(settings, requests, seconds)
    local.stop_drafting()
    plain, plain_seconds = _answer_all(local, workload, journal, saved, plain=True, progress=progress)
    tokens = sum(len(result.token_ids) for result in plain.values())
    return Run(settings, requests, seconds, Speedup(tokens, plain_seconds, local.differences(workload, answers, plain)))


def as_records(prompts: Sequence[PromptRecord | str] | str | os.PathLike[str] | None) -> list[PromptRecord]:
    if prompts is None or isinstance(prompts, str | os.PathLike):
        return load_prompts(prompts)
    records = []
    for number, prompt in enumerate(checks.items("prompts", prompts), 1):
        if isinstance(prompt, str):
            prompt = PromptRecord(str(number), ({"role": "user", "content": prompt},))
        if not isinstance(prompt, PromptRecord):
            raise PromptError(f"prompt {number} must be text or a PromptRecord, not {prompt!r:.80}")
        records.append(prompt)
    return records


def _answer_all(
    backend: Backend, workload: Workload, journal: Journal | None, saved: list[Entry], plain: bool, progress: bool
) -> tuple[dict[str, RequestResult], float]:
    """Returns the answers by id, and the seconds taken. It asks only for those that are not among `saved`."""
    saved = [entry for entry in saved if entry.plain == plain]
    found = {entry.result.id: entry.result for entry in saved}
    turns = list(workload.turns(found))
    kept = {turn.id: found[turn.id] for turn in turns if turn.id in found}
    earlier_seconds = max((entry.seconds for entry in saved), default=0.0)
    own: list[RequestResult] = []
    failed: set[str] = set()  # conversations that a resumed run asks again, from the turn that failed
    console = Console(stderr=True, quiet=not progress)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bar = Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False, disable=not progress)
    with backend.warmed_up(workload), bar:
        sharing = backend.sharing(len(workload.hashes) - len(kept))
        waiting = deque([turn for turn in turns if turn.id not in kept][sharing.index :: sharing.count])
        task = bar.add_task("plain" if plain else "eval", total=len(workload.hashes), completed=len(kept))
        start, shown = time.perf_counter() - earlier_seconds, 0
        with closing(backend.answer(workload, waiting)) as answering:
            for ended in answering:
                for turn, result in ended:
                    own.append(result)
                    if result.finish_reason not in ("stop", "length"):
                        failed.add(turn.record.id)
                    if journal and turn.record.id not in failed:
                        journal.add(Entry(result, time.perf_counter() - start, plain))
                    if following := workload.after(turn, result.text):
                        waiting.appendleft(following)
                if (done := sharing.progress(len(own))) != shown:
                    bar.update(task, completed=len(kept) + (shown := done))
        answers = kept | {result.id: result for result in sharing.collect(own)}
        bar.update(task, completed=len(answers))
        return answers, time.perf_counter() - start
