"""Runs prompts through an engine, and records each request."""

import os
import time
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from dflash import checks
from dflash.engine.engine import Engine
from dflash.errors import InternalError, OptionError, PromptError, RankError
from dflash.eval.fingerprint import digest
from dflash.eval.marks import mark_text
from dflash.eval.pairing import pair_ids, require_same_settings
from dflash.eval.rescore import first_difference
from dflash.eval.run import RequestResult, Run, Speedup
from dflash.eval.settings import default_thinking, describe
from dflash.eval.workload import Turn, Workload
from dflash.parallel.replicas import Replicas
from dflash.parallel.world import world_size
from dflash.prompts import PromptRecord, load_prompts
from dflash.request import Completion, SamplingParams
from dflash.scheduler.request import NOT_FINITE

Answers = dict[str, tuple[Turn, Completion]]


def evaluate(
    engine: Engine,
    prompts: Sequence[PromptRecord | str] | str | os.PathLike[str] | None = None,
    params: SamplingParams | None = None,
    *,
    thinking: bool | None = None,
    raw: bool = False,
    speedup: bool = False,
    comparable_to: Run | None = None,
    progress: bool = False,
    data_parallel: bool = False,
) -> Run:
    """Measures `engine` on `prompts`: records, user messages, or what `load_prompts` takes.

    Published figures are for `speculation="chain"`. `thinking` defaults to what the drafter was trained for.
    `speedup` also decodes plainly, and times both without the prefix cache.
    If the run could not be compared with `comparable_to`, nothing runs.

    With `data_parallel`, every rank must make this call: replicas share out the prompts, and all get the run.
    """
    params = SamplingParams() if params is None else params
    if not isinstance(params, SamplingParams):
        raise OptionError(f"params must be a SamplingParams, not {params!r:.80}")
    if engine.busy:
        raise OptionError("the engine has requests of its own under way; let them end first")
    if checks.flag("speedup", speedup) and engine.pair.drafter is None:
        raise OptionError("speedup needs a drafter, to compare with plain decoding")
    if thinking is not None:
        checks.flag("thinking", thinking)
    elif not checks.flag("raw", raw):
        thinking = default_thinking(engine)
    workload = Workload(as_records(prompts), params, engine.pair.tokenizer, engine.max_seq_len, thinking, raw)
    settings = describe(engine, workload)
    job = _job_hash(settings, workload) if checks.flag("data_parallel", data_parallel) else None
    if job and world_size() > engine.options.ranks:
        settings["hardware"]["replicas"] = world_size() // engine.options.ranks
    if comparable_to is not None:
        require_same_settings(comparable_to.settings, settings)
        pair_ids({request.id: request.prompt_hash for request in comparable_to.requests}, workload.hashes)

    cached = speedup and engine.options.kv_cache.prefix_caching is not False
    with _sibling_engine(engine, workload, drafting=True) if cached else nullcontext(engine) as timed:
        answers, seconds = _answer_all(timed, workload, "eval" if progress else None, job)
    if cached:
        settings["options"]["kv_cache"]["prefix_caching"] = False
    requests = [_result(engine, *answers[name], content) for name, content in workload.hashes.items()]
    return Run(
        settings, requests, seconds, _compare_with_plain(engine, workload, answers, progress, job) if speedup else None
    )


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


def _job_hash(settings: dict[str, Any], workload: Workload) -> str:
    """Hashes what all replicas must have in common. Their folders and their hardware may differ."""
    models = {key: settings[key] and settings[key]["hash"] for key in ("model", "draft")}
    per_machine = {"options": None, "versions": None, "hardware": settings["hardware"]["dtype"]}
    return digest([settings | models | per_machine, list(workload.hashes)])


def _answer_all(engine: Engine, workload: Workload, label: str | None, job: str | None) -> tuple[Answers, float]:
    """Returns the answers and the seconds taken. A `label` turns on the progress bar, a `job` data parallelism."""
    engine.warm_up(params=workload.params)
    engine.generate([[0]], SamplingParams(max_tokens=2, ignore_eos=True))
    replicas = Replicas(engine.options.ranks, len(workload.hashes), job)
    waiting, answers = deque(workload.first_turns[replicas.index :: replicas.count]), Answers()
    added: dict[int, Turn] = {}
    shown = 0
    max_added = 2 * engine.options.max_batch  # the others wait here, so that a later turn can go before them
    console = Console(stderr=True, quiet=label is None)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    try:
        with Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False, disable=not label) as bar:
            task, start = bar.add_task(label or "", total=len(workload.hashes)), time.perf_counter()
            while waiting or added:
                ended = []
                while waiting and len(added) < max_added:
                    turn = waiting.popleft()
                    if len(turn.token_ids) < engine.max_seq_len:
                        added[engine.add(turn.token_ids, workload.params_for(turn))] = turn
                    else:  # an earlier answer took more tokens as text than when it was written
                        ended.append((turn, Completion("", [], turn.token_ids, "error", [])))
                ended += [
                    (added.pop(piece.request_id), piece.completion) for piece in engine.step() if piece.completion
                ]
                for turn, completion in ended:
                    if completion.error not in (None, NOT_FINITE.message):  # it says nothing about the models
                        raise InternalError(completion.error)
                    answers[turn.id] = turn, completion
                    if following := workload.after(turn, completion.text):
                        waiting.appendleft(following)
                if (done := replicas.progress(len(answers))) != shown:
                    bar.update(task, completed=(shown := done))
            answers = dict(replicas.collect(list(answers.items())))
            bar.update(task, completed=len(answers))
            return answers, time.perf_counter() - start
    except RankError:
        added.clear()  # no further step can run
        raise
    finally:
        for request_id in added:
            engine.abort(request_id)
        if added:
            engine.step()  # hands out their last pieces, so that the engine is idle again


def _result(engine: Engine, turn: Turn, completion: Completion, content: str) -> RequestResult:
    return RequestResult(
        id=turn.id,
        token_ids=completion.token_ids,
        emitted=completion.emitted,
        finish_reason=completion.finish_reason,
        nonfinite_drafts=completion.nonfinite_drafts,
        category=turn.record.category,
        prompt_hash=content,
        prompt_tokens=len(turn.token_ids),
        prompt=turn.text,
        text=completion.text,
        marks=mark_text(completion, engine.block_size, engine.pair.tokenizer.token_bytes),
        checked_drafts=sum(completion.drafted),
        plain_steps=completion.drafted.count(0),
    )


def _sibling_engine(engine: Engine, workload: Workload, drafting: bool) -> Engine:
    """Opens an engine on the same weights, with no prefix cache and a KV cache just large enough for the prompts."""
    longest = min(workload.longest, engine.max_seq_len)
    cache = replace(engine.options.kv_cache, max_bytes=None, pool_ratio=None, avg_seq_len=longest, prefix_caching=False)
    options = replace(engine.options, max_seq_len=engine.max_seq_len, kv_cache=cache)
    pair = engine.pair
    if not drafting:
        options, pair = replace(options, draft=None), replace(pair, drafter=None)
    second = Engine.from_options(options, pair)
    if second.options != options:
        second.close()
        raise OptionError("speedup needs a second engine with the same batch, which does not fit; lower max_seq_len")
    return second


def _compare_with_plain(
    engine: Engine, workload: Workload, answers: Answers, progress: bool, job: str | None
) -> Speedup:
    with _sibling_engine(engine, workload, drafting=False) as plain_engine:
        plain, seconds = _answer_all(plain_engine, workload, "plain" if progress else None, job)
    differences = {}
    for name in workload.hashes:
        (turn, drafted), (plain_turn, expected) = answers[name], plain[name]
        if turn.token_ids == plain_turn.token_ids:  # else an earlier turn differs, and is reported
            found = first_difference(engine.pair.target, turn.token_ids, drafted.token_ids, expected.token_ids)
            if found:
                differences[name] = found
    return Speedup(sum(len(completion.token_ids) for _, completion in plain.values()), seconds, differences)
