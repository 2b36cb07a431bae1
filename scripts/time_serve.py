"""Measures what the server costs: streaming clients against `Engine.generate`, on one engine in one run.

    python scripts/time_serve.py                                   # the Qwen3-4B shape, on a GPU
    python scripts/time_serve.py --model FOLDER --draft FOLDER     # a real pair

Both sides get text prompts of the same number and size, none of them twice, and decode greedily with a chain. The
clients run in other processes. With random weights hardly a draft is accepted, so only the ratio means anything.
The exit code is 1 if it is below --min-ratio.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from dflash import SamplingParams
from dflash.cli.script import positive_integer, run_script
from dflash.config import EngineOptions

if TYPE_CHECKING:  # the clients' processes import this file too, and need no torch
    from dflash import Engine

PROCESSES = 4
WARM_TOKENS = 8


class Tally(NamedTuple):
    tokens: int
    start: float
    end: float
    chunks: int = 0  # that held text


def total(tallies: list[Tally]) -> Tally:
    tokens, starts, ends, chunks = zip(*tallies, strict=True)
    return Tally(sum(tokens), min(starts), max(ends), sum(chunks))


async def ask(url: str, prompt: str, max_tokens: int) -> Tally:
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    content = json.dumps(body | {"stream_options": {"include_usage": True}})
    address, start, events = urlsplit(url), time.monotonic(), []
    reader, writer = await asyncio.open_connection(address.hostname, address.port, limit=2**24)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: {len(content)}\r\n\r\n"
    writer.write((head + content).encode())
    if b" 200 " not in (status := await reader.readuntil(b"\r\n\r\n")):
        raise RuntimeError(f"the server answered {status + await reader.read(1000)!r}")
    while size := int(await reader.readline(), 16):
        lines = (await reader.readexactly(size + 2)).splitlines()
        events += [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    writer.close()
    if not events[-1].get("usage"):
        raise RuntimeError(f"the stream ended with {events[-1]}")
    chunks = sum(bool(event["choices"][0]["text"]) for event in events[:-1])
    return Tally(events[-1]["usage"]["completion_tokens"], start, time.monotonic(), chunks)


def run_clients(url: str, clients: list[list[str]], max_tokens: int) -> Tally:
    """Runs the clients at once. Each sends its prompts one after the other."""

    async def client(prompts: list[str]) -> Tally:
        return total([await ask(url, prompt, max_tokens) for prompt in prompts])

    async def everyone() -> Tally:
        return total(await asyncio.gather(*map(client, clients)))

    return asyncio.run(everyone())


def made_up_tokenizer(size: int) -> Any:
    """Makes a tokenizer in which every token is a word."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({f"w{token}": token for token in range(size)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def load(arguments: argparse.Namespace) -> "Engine":
    from dflash import Engine
    from dflash.bench.shapes import shape_spec
    from dflash.models.pair import PairSpec, placement
    from dflash.models.tokenizer import Tokenizer

    length = arguments.prompt_tokens + arguments.max_tokens + 1
    options = EngineOptions(max_batch=arguments.clients, max_seq_len=length, speculation="chain")
    spec = PairSpec.read(arguments.model, arguments.draft) if arguments.model else shape_spec(arguments.shape)
    tokenizer = Tokenizer(made_up_tokenizer(spec.target.vocab_size))
    return Engine.from_options(options, replace(spec.build(*placement(options)), tokenizer=tokenizer))


def time_generate(engine: "Engine", prompts: list[str], max_tokens: int) -> Tally:
    start = time.monotonic()
    done = engine.generate(prompts, SamplingParams(max_tokens=max_tokens, ignore_eos=True))
    return Tally(sum(len(one.token_ids) for one in done), start, time.monotonic())


def while_serving(engine: "Engine", drive: Callable[[str], list[Tally]]) -> list[Tally]:
    from dflash.serve.options import ServeOptions
    from dflash.serve.server import Server, bind

    options = ServeOptions("timed", port=0)
    with bind(options) as listener, ThreadPoolExecutor(1) as thread:
        server = Server(engine, options, {}, listener)
        driven = thread.submit(drive, server.url)
        driven.add_done_callback(lambda _: server.stop())
        server.run()
        return driven.result()


def rate(name: str, runs: list[Tally]) -> float:
    tokens, seconds = sum(run.tokens for run in runs), sum(run.end - run.start for run in runs)
    each = ", ".join(f"{run.tokens / (run.end - run.start):,.0f}" for run in runs)
    print(f"{name}: {tokens / seconds:,.0f} tokens/s ({tokens:,} tokens in {seconds:.2f} s; runs: {each})", flush=True)
    return tokens / seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", default="qwen3-4b")
    parser.add_argument("--model", help="in place of --shape; its tokenizer is replaced too")
    parser.add_argument("--draft", default="auto")
    for flag, default in (("--clients", 32), ("--rounds", 2), ("--prompt-tokens", 128), ("--max-tokens", 192)):
        parser.add_argument(flag, type=positive_integer, default=default)
    parser.add_argument("--min-ratio", type=float, default=0.95)
    arguments = parser.parse_args()
    clients, most, generator = arguments.clients, arguments.max_tokens, random.Random(0)
    count, few = min(PROCESSES, clients), min(WARM_TOKENS, most)

    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as processes:
        list(processes.map(time.sleep, [0.2] * count))  # starts them all
        engine = load(arguments)
        words = range(engine.pair.target.spec.vocab_size)

        def prompts(number: int) -> list[str]:
            drawn = (generator.choices(words, k=arguments.prompt_tokens) for _ in range(number))
            return [" ".join(f"w{token}" for token in tokens) for tokens in drawn]

        def time_clients(url: str, max_tokens: int) -> Tally:
            queues = [prompts(arguments.rounds) for _ in range(clients)]
            shares = [queues[first::count] for first in range(count)]
            return total(list(processes.map(run_clients, [url] * count, shares, [max_tokens] * count)))

        # A short run of each goes untimed, since prefill compiles kernels. `generate` runs first and last.
        engine.warm_up()
        direct = [time_generate(engine, prompts(clients * arguments.rounds), tokens) for tokens in (few, most)][1:]
        served = while_serving(engine, lambda url: [time_clients(url, tokens) for tokens in (few, most, most)])[1:]
        direct.append(time_generate(engine, prompts(clients * arguments.rounds), most))

    print(f"{arguments.model or arguments.shape} on {engine.pair.device}; {clients} clients")
    print(f"chunks with text: {total(served).chunks:,}; prefix hits: {engine.stats().prefix_hit_tokens} tokens")
    ratio = rate("server", served) / rate("Engine.generate", direct)
    print(f"ratio: {ratio:.3f}")
    return int(ratio < arguments.min_ratio)


if __name__ == "__main__":
    run_script(main)
