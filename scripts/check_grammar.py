"""Checks structured output on a real pair, in float32: 200 answers over 20 schemas, greedy and sampled.

    python scripts/check_grammar.py                # the default pair; it needs the extra `dev`, for `jsonschema`

Each answer that ends must validate. With a chain and with a tree, beside free requests and with a preemption every few
steps, each must have the tokens of plain decoding under the same grammar. The exit code is 1 if one does not.
The schemas and the prompts are model-written.
"""

import argparse
import json
from dataclasses import replace
from itertools import count, product
from typing import Any

import jsonschema

from dflash import Completion, Engine, SamplingParams
from dflash.cli.script import positive_integer, run_script
from dflash.config import DEFAULT_TARGET, EngineOptions
from dflash.models.pair import PairSpec, placement

Job = tuple[list[dict[str, str]], SamplingParams]


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def array(items: Any, **bounds: int) -> dict[str, Any]:
    return {"type": "array", "items": items, **bounds}


TEXT, WHOLE, FLAG = ({"type": name} for name in ("string", "integer", "boolean"))
NODE = {"type": "object", "properties": {"name": TEXT, "part": {"$ref": "#/$defs/node"}}, "required": ["name"]}
SCHEMAS = {
    "its name and age": record(name=TEXT, age=WHOLE),
    "whether it is big": record(big=FLAG),
    "your mood about it": record(mood={"enum": ["glad", "sad", "calm"]}),
    "three words for it": array(TEXT, minItems=3, maxItems=3),
    "a score from 1 to 10": record(score=WHOLE | {"minimum": 1, "maximum": 10}),
    "its weight": record(weight={"type": "number"}, unit={"const": "kg"}),
    "a short title": record(title=TEXT | {"minLength": 3, "maxLength": 20}),
    "a code for it": record(code=TEXT | {"pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    "a date for it": record(date=TEXT | {"format": "date"}),
    "its owner, if any": record(owner={"type": ["string", "null"]}),
    "where it is": record(place=record(city=TEXT, country=TEXT)),
    "its name, and perhaps its colour": record(name=TEXT, colour=TEXT) | {"required": ["name"]},
    "some numbers about it": record(numbers=array(WHOLE, maxItems=4)),
    "its name and one part": {"$defs": {"node": NODE}, "$ref": "#/$defs/node"},
    "its size, as a number or a word": record(size={"anyOf": [WHOLE, {"enum": ["small", "large"]}]}),
    "its name and number, as a pair": {"type": "array", "prefixItems": [TEXT, WHOLE], "minItems": 2},
    "two things near it": array(record(name=TEXT), minItems=2, maxItems=2),
    "its name and whether it is old": {"allOf": [record(name=TEXT), record(old=FLAG)]},
    "counts of its parts": {"type": "object", "additionalProperties": WHOLE},
    "one fact": {"type": "object"},
}
SUBJECTS = ("a cat", "the Moon", "a bicycle", "an oak", "a lighthouse")
PREEMPT_EVERY = 7  # steps


def jobs(schemas: int, max_tokens: int) -> list[Job]:
    """A free request follows every ten with a schema."""
    listed: list[Job] = []
    for asked, schema in list(SCHEMAS.items())[:schemas]:
        for subject, temperature in product(SUBJECTS, (0.0, 0.8)):
            chat = [{"role": "user", "content": f"Think of {subject}. Give {asked} as JSON."}]
            listed.append((chat, SamplingParams(max_tokens, temperature, seed=len(listed), json_schema=schema)))
        listed.append((chat, listed[-1][1].without_grammar()))
    return listed


def answer(engine: Engine, listed: list[Job], preempts: bool) -> list[Completion]:
    ids, done = [engine.add(chat, params) for chat, params in listed], {}
    for step in count(1):
        if not engine.busy:
            break
        if preempts and step % PREEMPT_EVERY == 0 and engine.stats().running:
            engine.core.scheduler.preempt()
        done |= {piece.request_id: piece.completion for piece in engine.step() if piece.completion}
    return [done[request] for request in ids]


def is_valid(text: str, schema: Any) -> bool:
    try:
        jsonschema.validate(json.loads(text), json.loads(schema))
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_TARGET)
    parser.add_argument("--draft", default="auto")
    for flag, default in (("--schemas", len(SCHEMAS)), ("--max-tokens", 64), ("--rows", 6), ("--max-batch", 16)):
        parser.add_argument(flag, type=positive_integer, default=default)
    given = parser.parse_args()
    options = EngineOptions(given.model, given.draft, dtype="float32", max_batch=given.max_batch, max_seq_len=512)
    pair, listed = PairSpec.from_options(options).build(*placement(options)), jobs(given.schemas, given.max_tokens)

    with Engine.from_options(options, replace(pair, drafter=None)) as engine:
        plain = answer(engine, listed, preempts=False)
    constrained = [(done, params) for done, (_, params) in zip(plain, listed, strict=True) if params.json_schema]
    ended = [is_valid(done.text, params.json_schema) for done, params in constrained if done.finish_reason != "length"]
    print(f"plain: {len(ended)} of {len(constrained)} answers end, and {sum(ended)} of those validate", flush=True)
    is_sound = all(ended)
    for speculation, size in (("chain", {"block_size": given.rows}), ("tree", {"tree_size": given.rows})):
        with Engine.from_options(replace(options, speculation=speculation, **size), pair) as engine:
            drafted, preemptions = answer(engine, listed, preempts=True), engine.stats().preemptions
        same = [one.token_ids == other.token_ids for one, other in zip(drafted, plain, strict=True)]
        emitted = [tokens for done in drafted for tokens in done.emitted]
        figures = f"{preemptions} preemptions, acceptance length {sum(emitted) / len(emitted):.2f}"
        print(f"{speculation}: {sum(same)} of {len(same)} requests equal plain decoding; {figures}", flush=True)
        is_sound &= all(same)
    return int(not is_sound)


if __name__ == "__main__":
    run_script(main)
