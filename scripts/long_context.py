"""Measures a drafter's pooled acceptance on the same questions alone, and after a long, unrelated context.

    python scripts/long_context.py --draft FOLDER gsm8k.jsonl humaneval.jsonl.gz mt-bench.jsonl

The context is the target's own answers to a few fixed requests: once as earlier turns, and once as a document in the
question's message. Decoding is greedy, with a chain. The exit code is 1 if a share is below --min-share.
"""

import argparse
from itertools import cycle

from dflash import Engine, SamplingParams
from dflash.cli.script import run_script
from dflash.config import DEFAULT_TARGET
from dflash.prompts import load_prompts

TOPICS = (
    *("lighthouses", "cheese making", "the postal service", "glass blowing", "canals", "paper", "windmills", "tea"),
    *("salt mining", "calendars", "umbrellas", "carpet weaving", "fountains", "bells", "soap", "kites"),
)


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def contexts(engine: Engine, tokens: int) -> tuple[list[dict[str, str]], str]:
    """Returns earlier turns and a document, each of at least `tokens` tokens, and at most one short answer more."""
    tokenizer = engine.pair.tokenizer
    requests = [user(f"Tell me about the history of {topic}.") for topic in TOPICS[: tokens // 125 + 1]]
    answers = [done.text for done in engine.chat([[request] for request in requests], SamplingParams(max_tokens=200))]
    turns: list[dict[str, str]] = []
    exchanges = cycle(zip(requests, answers, strict=True))
    while not turns or len(tokenizer.encode_chat(turns)) < tokens:
        request, answer = next(exchanges)
        turns += request, {"role": "assistant", "content": answer}
    text = tokenizer.encode("\n\n".join(answers) + "\n\n", add_special_tokens=False)
    return turns, tokenizer.decode((text * (tokens // len(text) + 1))[:tokens])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="+", help="prompt files or data sets")
    parser.add_argument("--model", default=DEFAULT_TARGET)
    parser.add_argument("--draft", default="auto")
    for flag, default in (("--limit", 64), ("--max-tokens", 256), ("--context", 2000), ("--max-batch", 64)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--min-share", type=float, default=0.8)
    arguments = parser.parse_args()
    sets = {name: load_prompts(name, limit=arguments.limit) for name in arguments.prompts}
    options = {"draft": arguments.draft, "speculation": "chain", "max_batch": arguments.max_batch}
    shares = []
    with Engine(arguments.model, **options) as engine:

        def pooled(conversations: list[list[dict[str, str]]]) -> float:
            results = engine.chat(conversations, SamplingParams(max_tokens=arguments.max_tokens))
            return sum(sum(done.emitted) for done in results) / max(1, sum(len(done.emitted) for done in results))

        turns, document = contexts(engine, arguments.context)
        for name, records in sets.items():
            questions = [record.messages[-1]["content"] for record in records]
            alone = pooled([[user(text)] for text in questions])
            after = {
                "after turns": pooled([[*turns, user(text)] for text in questions]),
                "after a document": pooled([[user(f"{document}\n\n{text}")] for text in questions]),
            }
            shares += [value / alone for value in after.values()]
            figures = ", ".join(f"{what} {value:.3f} ({value / alone:.0%})" for what, value in after.items())
            print(f"{name}: alone {alone:.3f}, {figures}", flush=True)
    return int(min(shares) < arguments.min_share)


if __name__ == "__main__":
    run_script(main)
