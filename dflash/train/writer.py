"""Generates the target's answers that are not on disk yet, in one process or several."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout

from dflash.config import EngineOptions, KvCacheConfig
from dflash.engine.engine import Engine
from dflash.engine.outputs import require_no_error
from dflash.engine.resolve import resolve
from dflash.errors import OptionError, PromptError
from dflash.eval.prompt_tokens import encode_prompt
from dflash.models.pair import Pair, PairSpec, placement
from dflash.models.tokenizer import Tokenizer
from dflash.prompts import PromptRecord
from dflash.request import Completion, SamplingParams
from dflash.runner.memory import GPU_CACHE_SHARE, free_bytes, reserve_bytes
from dflash.runner.peaks import estimate_peaks
from dflash.train.answers import Answers, AnswerSettings, Job
from dflash.train.batches import Example

LONGEST = 8192  # tokens in a conversation
_OPENING = 8, 40  # the least and the most sampled tokens
_MOST_LOCKS = 256  # each is an open file
_CUDA_CONTEXT_BYTES = 2**30  # of each further process

Dialogue = Generator[tuple[list[int], SamplingParams], Completion, list[Example]]


def _dialogue(job: Job, tokenizer: Tokenizer, settings: AnswerSettings, longest: int) -> Dialogue:
    """Yields the requests of one job. Its turns make one example, unless the template rewrites earlier ones."""
    messages, sampled = list(job.record.messages), job.seed is not None
    examples: list[Example] = []
    before: list[int] = []
    for turn, follow_up in enumerate((*job.record.follow_ups, None)):
        prompt = encode_prompt(tokenizer, messages, job.record.tools, settings.thinking, settings.raw)
        room = min(settings.max_tokens, longest - len(prompt))
        if room < 2:
            break
        answer: list[int] = []
        if job.seed is not None and turn == 0:
            length = min(_OPENING[0] + job.seed % (_OPENING[1] - _OPENING[0] + 1), max(1, room // 4))
            answer += (yield prompt, SamplingParams(length, temperature=1.0, min_p=0.05, seed=job.seed)).token_ids
        learned_from = len(prompt) + len(answer)
        if not answer or answer[-1] not in tokenizer.eos_ids:
            answer += (yield prompt + answer, SamplingParams(room - len(answer))).token_ids
        learned = np.arange(len(prompt) + len(answer)) >= learned_from
        if before and prompt[: len(before)] == before:
            learned[: len(before)] = examples.pop().learned
        before = prompt + answer
        examples.append(Example(job.prompt, np.array(before, np.int32), learned, sampled))
        if follow_up is not None:
            messages += (
                tokenizer.as_message(tokenizer.decode(answer, is_answer=True)),
                {"role": "user", "content": follow_up},
            )
    return examples


@dataclass
class _LockedPiece:
    name: str
    lock: BaseFileLock
    jobs: list[Job]
    results: dict[int, list[Example]] = field(default_factory=dict)


class _Writer:
    """Feeds an engine with jobs. It keeps the queue short, so that it locks only the pieces that it will soon write."""

    def __init__(self, answers: Answers, pieces: Sequence[str], pair: Pair, options: EngineOptions) -> None:
        self._answers, self._tokenizer, self._options = answers, pair.tokenizer, options
        # Without a tokenizer, the engine spends nothing on text.
        self._engine = Engine.from_options(options, Pair(pair.target, None, Tokenizer(None, pair.tokenizer.eos_ids)))
        self._due = deque(pieces)
        self._open: dict[str, _LockedPiece] = {}
        self._waiting: deque[tuple[_LockedPiece, int]] = deque()
        self._running: dict[int, tuple[_LockedPiece, int, Dialogue]] = {}

    def run(self, may_start: Callable[[], bool], tick: Callable[[], None]) -> None:
        """Writes the pieces that are due. Once `may_start` is false, it only finishes those that it has locked."""
        try:
            while self._open or (self._due and may_start()):
                self._fill(may_start)
                if not self._running and self._due:
                    time.sleep(0.1)  # other processes hold the remaining pieces, and may exit without writing them
                for piece in self._engine.step():
                    if piece.completion is not None:
                        self._advance(*self._running.pop(piece.request_id), piece.completion)
                tick()
        finally:
            for held in self._open.values():
                held.lock.release()
            self._engine.close()

    def _fill(self, may_start: Callable[[], bool]) -> None:
        while len(self._running) < 1.25 * self._options.max_batch:
            if not self._waiting and not (len(self._open) < _MOST_LOCKS and may_start() and self._claim()):
                return
            piece, index = self._waiting.popleft()
            dialogue = _dialogue(piece.jobs[index], self._tokenizer, self._answers.settings, self._engine.max_seq_len)
            self._advance(piece, index, dialogue, None)

    def _claim(self) -> bool:
        """Locks the next free piece. One that another process holds is queued again; a busy writer tries only a few."""
        for _ in range(min(len(self._due), 4) if self._running else len(self._due)):
            name = self._due.popleft()
            path = self._answers.path(name)
            if path.exists():
                continue
            if (lock := try_lock(path.with_suffix(".lock"))) is None:
                self._due.append(name)
            elif path.exists():
                lock.release()
            else:
                self._open[name] = piece = _LockedPiece(name, lock, self._answers.jobs(name))
                self._waiting.extend((piece, index) for index in range(len(piece.jobs)))
                return True
        return False

    def _advance(self, piece: _LockedPiece, index: int, dialogue: Dialogue, completion: Completion | None) -> None:
        if completion is not None:
            require_no_error(completion)
        try:
            request = next(dialogue) if completion is None else dialogue.send(completion)
            self._running[self._engine.add(*request)] = piece, index, dialogue
        except PromptError as error:
            raise PromptError(f"prompt {piece.jobs[index].record.id!r:.60}: {error}") from None
        except StopIteration as end:
            piece.results[index] = end.value
        if len(piece.results) == len(piece.jobs):
            self._answers.save(piece.name, [each for _, own in sorted(piece.results.items()) for each in own])
            self._open.pop(piece.name).lock.release()
            with suppress(OSError):  # safe, since whoever locks it next finds the piece
                os.unlink(piece.lock.lock_file)


def try_lock(path: Path) -> BaseFileLock | None:
    """Returns the lock, or None if another process holds it. The system releases it if this process dies."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path, blocking=False)
        lock.acquire()
    except Timeout:
        return None
    except OSError as error:
        raise OptionError(f"{path.parent} cannot be written: {error.strerror}") from None
    return lock


def write_answers(
    answers: Answers,
    pieces: Sequence[str],
    pair: Pair,
    options: EngineOptions,
    seconds: float | None,
    workers: int,
    log: Callable[[str], None],
) -> None:
    """Writes the missing pieces, in `workers` processes on one device.

    After `seconds` no piece is begun, unless none has been written at all.
    """
    due = [piece for piece in pieces if not answers.path(piece).exists()]
    start = logged = time.time()
    deadline = None if seconds is None else start + seconds
    if not due or (seconds == 0 and len(due) < len(pieces)):
        return
    gpu = pair.device.type == "cuda"
    options = replace(
        options,
        draft=None,
        device=str(pair.device),
        max_seq_len=min(LONGEST, pair.target.spec.max_positions),
        max_prefill_tokens=16384 if gpu else 2048,
        kv_cache=KvCacheConfig(prefix_caching=False),
    )
    if gpu and workers > 1:
        options = replace(options, kv_cache=replace(options.kv_cache, max_bytes=_cache_bytes(pair, options, workers)))

    def tick() -> None:
        nonlocal logged
        if time.time() > logged + 10:
            logged = time.time()
            done = sum(answers.path(piece).exists() for piece in pieces)
            log(f"answers: {done:,} of {len(pieces):,} pieces, {logged - start:.0f} s")

    log(f"answers: writing {len(due):,} of {len(pieces):,} pieces to {answers.folder}")
    with _extra_workers(workers - 1, answers, due, options, deadline, log):
        _Writer(answers, due, pair, options).run(lambda: deadline is None or time.time() < deadline, tick)
    if not any(answers.path(piece).exists() for piece in pieces):
        _Writer(answers, pieces[:1], pair, options).run(lambda: True, tick)


def _cache_bytes(pair: Pair, options: EngineOptions, workers: int) -> int:
    """Returns the size of each worker's KV cache."""
    weights = sum(parameter.nbytes for parameter in pair.target.parameters())
    config = resolve(options, pair.target.spec, None, pair.dtype, pair.device)
    others = (workers - 1) * (weights + _CUDA_CONTEXT_BYTES)
    each = (free_bytes(pair.device) - others) // workers - reserve_bytes(config, estimate_peaks(config))
    share = int(GPU_CACHE_SHARE * each)
    if share < 2**30:
        raise OptionError(f"{workers} copies of the target do not fit {pair.device}; lower answer_workers")
    return share


@contextmanager
def _extra_workers(
    count: int,
    answers: Answers,
    pieces: Sequence[str],
    options: EngineOptions,
    deadline: float | None,
    log: Callable[[str], None],
) -> Iterator[None]:
    """Runs `count` more worker processes. With a small target, one process is CPU-bound and leaves the GPU idle."""
    if not count:
        yield
        return
    with ExitStack() as stack:
        task = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "task.json"
        records = [vars(record) for record in answers.records]
        source = str(answers.root), records, answers.target_hash, vars(answers.settings)
        task.write_text(json.dumps([source, pieces, asdict(options), deadline, os.getpid()]))
        command = [sys.executable, "-c", f"import {__name__} as writer; writer.run_worker()", str(task)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        processes = [stack.enter_context(subprocess.Popen(command, env=environment)) for _ in range(count)]
        try:
            yield
            for process in processes:
                if not all(answers.path(piece).exists() for piece in pieces) and process.wait():
                    log(f"answers: a worker failed with status {process.returncode}; the others continued")
        finally:
            for process in processes:
                process.kill()


def run_worker() -> None:
    """Runs an extra worker, which exits when its parent process does."""
    (root, rows, target_hash, settings), pieces, keys, deadline, parent = json.loads(Path(sys.argv[1]).read_text())
    options = EngineOptions(**keys | {"kv_cache": KvCacheConfig(**keys["kv_cache"])})
    pair = PairSpec.read(options.model, None, options.revision, adapter=options.adapter).build(*placement(options))
    records = [PromptRecord(**row) for row in rows]
    answers = Answers(Path(root), records, target_hash, pair.tokenizer, AnswerSettings(**settings))

    def tick() -> None:
        if os.getppid() != parent:
            sys.exit(1)

    with suppress(KeyboardInterrupt):
        _Writer(answers, pieces, pair, options).run(lambda: deadline is None or time.time() < deadline, tick)
