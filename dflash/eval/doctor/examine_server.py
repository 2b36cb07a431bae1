"""Runs the doctor's checks on a server: is it the engine, the drafter or the workload?"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from rich.console import Console
from rich.progress import track

from dflash.engine.engine import Engine
from dflash.errors import OptionError
from dflash.eval.backend import Backend
from dflash.eval.doctor.checkpoint_checks import finite_finding, taps_finding
from dflash.eval.doctor.examine import OTHERS, WORST, is_argmax, judge_workload, requests_to_replay
from dflash.eval.doctor.findings import Diagnosis, Finding, lead
from dflash.eval.doctor.more_text import settle_taps
from dflash.eval.doctor.server_checks import (
    ServerEvidence,
    alone_finding,
    as_case,
    drafts_per_step,
    served_block_size,
    server_findings,
)
from dflash.eval.doctor.workload_checks import Experiments, spread
from dflash.eval.measure import evaluate
from dflash.eval.run import RequestResult, Run
from dflash.eval.text import listed
from dflash.eval.tokenized import TokenizedWorkload
from dflash.eval.workload import Turn, Workload
from dflash.prompts import PromptRecord
from dflash.request import SamplingParams

_ALONE = 4  # the requests that are asked again with no load
_WHOLE_BLOCKS = 0.1  # how far the drafts of a step may be from a block's, as a share; an answer's end cuts some


def examine_server(
    engine: Engine,
    server: Backend,
    run: Run,
    records: Sequence[PromptRecord],
    params: SamplingParams,
    reference: Sequence[PromptRecord] | None,
    progress: bool,
) -> Diagnosis:
    """Diagnoses `run`, which `server` made from `records` and `params`. `engine` has the weights that it should run."""
    pair, raw = engine.pair, run.settings["template"] is None
    workload = TokenizedWorkload(records, params, pair.tokenizer, engine.max_seq_len, run.settings["thinking"], raw)
    findings = _reply_findings(run)
    if run.drafted_nothing:
        return Diagnosis(findings, run)

    block_size, drafts = served_block_size(engine, run), drafts_per_step(run)
    in_blocks = drafts is None or abs(drafts / (block_size - 1) - 1) <= _WHOLE_BLOCKS
    turns = {turn.id: turn for turn in workload.turns({request.id: request for request in run.requests})}
    chosen = _chosen([request for request in run.requests if request.emitted])
    cases = {request.id: as_case(pair, turns[request.id], request, in_blocks) for request in chosen}
    findings.append(_tokens_finding(chosen, [name for name, case in cases.items() if case is None], turns))
    broken_waves = {request.wave for request in chosen if cases[request.id] is None} - {None}
    usable = [(case, r) for r in chosen if (case := cases[r.id]) and r.wave not in broken_waves]
    if not usable:
        return Diagnosis(findings, run)

    evidence = ServerEvidence(pair, block_size, sum(len(case.answer) for case, _ in usable))
    with torch.cuda.device(pair.device if pair.device.type == "cuda" else -1):
        for case, request in track(usable, "rescore", console=Console(stderr=True), disable=not progress):
            evidence.add_served(case, request, is_argmax(params, records))
        if evidence.nonfinite:
            return Diagnosis([*findings, finite_finding([], evidence)], run)
        findings += server_findings(evidence, run, in_blocks)
        if findings[-1].cause and (concurrency := run.setting("server", "concurrency")) > 1:
            names = (evidence.suspects or [case.id for case, _ in usable])[:_ALONE]
            alone = _asked_alone(server, workload, [turns[name] for name in names], ServerEvidence(pair, block_size))
            findings += [alone_finding(alone, names, concurrency)] if alone.units else []
        settle_taps(engine, evidence, workload, [case for case, _ in usable], reference)
        findings.append(taps_finding(evidence))
    if Diagnosis(findings).passed:  # the experiments run here, so they are set against a run from here
        sample = spread(records, WORST + OTHERS)
        local = evaluate(engine, sample, params, thinking=workload.thinking, raw=raw, progress=progress)
        findings += judge_workload(Experiments(engine, local, sample, workload, progress), evidence, reference)
    return Diagnosis(findings, run)


def _reply_findings(run: Run) -> list[Finding]:
    failed = [f"{r.id} ({r.finish_reason})" for r in run.requests if r.finish_reason not in ("stop", "length")]
    findings = [Finding("errors", listed(failed), "engine", "The server's log says why.")] if failed else []
    if not any(request.emitted for request in run.requests):
        if not failed:
            raise OptionError("no answer is longer than one token, so nothing was drafted; raise max_tokens")
    elif run.drafted_nothing:
        advice = "Start the server with the drafter, and see in its log that the drafter was loaded."
        findings.append(Finding("drafts", "the server reported none", "engine", advice))
    return findings


def _chosen(requests: list[RequestResult]) -> list[RequestResult]:
    """Picks the requests to replay. A wave's steps can be compared only as a whole."""
    if all(request.wave is None for request in requests):
        return requests_to_replay(requests, [])
    units = {request.wave or request.id for request in requests[: WORST + OTHERS]}
    return [request for request in requests if (request.wave or request.id) in units]


def _tokens_finding(chosen: list[RequestResult], unusable: list[str], turns: dict[str, Turn]) -> Finding:
    """A few answers may not tokenise back. If most do not, or a prompt differs, the two sides are not set up alike."""
    advice = "Give the server's own target as --model, and the thinking mode that it uses."
    for request in chosen:
        if request.prompt_tokens not in (0, length := len(turns[request.id].token_ids)):
            found = f"prompt {listed([request.id])} has {request.prompt_tokens} tokens on the server, and {length} here"
            return lead("tokens", found, advice)
    found = f"{len(chosen) - len(unusable)} of {len(chosen)} answers have the same tokens here"
    return lead("tokens", found, advice) if 2 * len(unusable) > len(chosen) else Finding("tokens", found)


def _asked_alone(server: Backend, workload: Workload, turns: list[Turn], evidence: ServerEvidence) -> ServerEvidence:
    for turn in turns:
        record = replace(turn.record, id=turn.id, messages=turn.messages, follow_ups=())
        (request,) = evaluate(server, [record], workload.params, thinking=workload.thinking, raw=workload.raw).requests
        if case := as_case(evidence.pair, turn, request, in_blocks=True):
            evidence.add_served(case, request, greedy=False)
    return evidence
