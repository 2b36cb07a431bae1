"""Made-up runs."""

import random
from dataclasses import replace

from dflash.eval import RequestResult, Run

SETTINGS = {
    "model": {"name": "target", "hash": "1a"},
    "draft": {"name": "drafter", "hash": "2b"},
    "prompts": {"hash": "3c"},
    "template": "4d",
    "thinking": False,
    "block_size": 16,
    "speculation": "chain",
    "tree_size": None,
    "max_tokens": 256,
    "sampling": {"temperature": 0.0},
}


def request(name, emitted, **fields):
    """Makes a request whose text never repeats, and is the same whatever the steps."""
    defaults = {"token_ids": list(range(1 + sum(emitted))), "finish_reason": "length", "prompt_hash": f"#{name}"}
    return RequestResult(id=str(name), emitted=list(emitted), **defaults | fields)


def run_of(*requests, **settings):
    """Makes a run. A list of counts stands for a request with those steps."""
    entries = [request(n, entry) if isinstance(entry, list) else entry for n, entry in enumerate(requests)]
    return Run(SETTINGS | settings, entries)


def steps(acceptance, seed, tokens=255):
    """Draws steps that are geometric, as real ones nearly are, and cut at block 16."""
    rng, emitted = random.Random(seed), []
    while (left := tokens - sum(emitted)) > 0:
        count = 1
        while count < min(16, left) and rng.random() > 1 / acceptance:
            count += 1
        emitted.append(count)
    return emitted


def even(count, tokens=255):
    """Makes `count` steps that are as equal as can be."""
    return [tokens // count + (n < tokens % count) for n in range(count)]


def diverged(entry, at):
    """Gives the request another text from the token `at` on."""
    return replace(entry, token_ids=entry.token_ids[:at] + [token + 1000 for token in entry.token_ids[at:]])


def changed(run, index, **fields):
    return replace(run, requests=[replace(r, **fields) if n == index else r for n, r in enumerate(run.requests)])
