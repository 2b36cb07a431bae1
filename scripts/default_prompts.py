"""Builds the prompt file that the default drafter is trained on. The same input and seed give the same file.

    python scripts/default_prompts.py train-prompts.jsonl.gz prompts.jsonl

The input has a `prompt` and a `source` on each line: GSM8K's train split (`gsm8k-train`), GPTeacher (`gpteacher-code`,
`-roleplay`, `-general`) and Self-Instruct's tasks (`self-instruct`). Model-written templates add what those lack.
A prompt that stands several times is answered greedily once, and with a sampled opening the other times.
"""

import argparse
import gzip
import json
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml
from default_functions import composed_function, described_function, described_task

BOXED = "\nPlease reason step by step, and put your final answer within \\boxed{}."
CHARACTERS_A_TOKEN = 4


class Grammar:
    def __init__(self, rng: random.Random) -> None:
        rules = yaml.safe_load(Path(__file__).with_name("default_prompts_grammar.yaml").read_text(encoding="utf-8"))
        self._rng = rng
        self._rules = {
            symbol: [choice.strip() for choice in own.split("|")] if isinstance(own, str) else own
            for symbol, own in rules.items()
        }

    def expand(self, text: str, kept: dict[str, str] | None = None) -> str:
        kept = {} if kept is None else kept

        def fill(match: re.Match[str]) -> str:
            if match["low"]:
                return str(self._rng.randint(int(match["low"]), int(match["high"])))
            while not match["label"] or match[0] not in kept:
                choice = self.expand(self._rng.choice(self._rules[match["symbol"]]), kept)
                if not match["label"]:
                    return choice
                if choice not in kept.values():
                    kept[match[0]] = choice
            return kept[match[0]]

        return re.sub(r"<(?:(?P<low>\d+)-(?P<high>\d+)|(?P<symbol>[a-z_]+)(?P<label>:\d)?)>", fill, text)


class Mixer:
    def __init__(self, sources: dict[str, list[str]], seed: int) -> None:
        self.rng, self.sources = random.Random(seed), sources
        self.expand = Grammar(self.rng).expand
        self.problems = [text.removesuffix(BOXED) for text in sources["gsm8k-train"]]
        self.tasks = list(filter(None, map(described_task, sources["gpteacher-code"])))
        text = " ".join(self.problems)
        subjects = set(re.findall(r"\b([A-Z][a-z]{2,}) (?:has|had|bought|buys|wants|decides)\b", text))
        self.names = sorted(subjects - {word.title() for word in re.findall(r"\b[a-z]+\b", text)})
        self._is_name = set(self.names).__contains__

    def problem(self) -> str:
        """Changes a word problem's names and numbers. One factor for all large numbers keeps most quotients whole."""
        rng, factor = self.rng, self.rng.choice((1, 2, 2, 3, 4, 5))
        names: dict[str, str] = defaultdict(lambda: rng.choice(self.names))
        small: dict[str, str] = {}

        def number(match: re.Match[str]) -> str:
            if int(match[0]) >= 10:
                return str(int(match[0]) * factor)
            changes = match[0] != "1" and rng.random() < 0.4
            return small.setdefault(match[0], str(rng.randint(2, 9)) if changes else match[0])

        text = re.sub(r"[A-Z][a-z]+", lambda m: names[m[0]] if self._is_name(m[0]) else m[0], rng.choice(self.problems))
        text = re.sub(r"(?<![\d.,/:])[1-9]\d{0,3}(?![\d%/:a-z]|[.,]\d| percent)", number, text)
        return text + BOXED * (rng.random() < 0.12)

    def function(self) -> str:
        rng = self.rng
        if rng.random() < 0.4:
            task = rng.choice(self.tasks) if rng.random() < 0.9 else self.expand("<algorithm>.")
            code = described_function(rng, task, self.expand)
        else:
            code = composed_function(rng, self.expand)
        if rng.random() < 0.8:
            return code
        return self.expand("<code_request>\n") + rng.choice((code, f"```python\n{code.strip()}\n```"))

    def question(self) -> str:
        return self.expand("<question>").strip()

    def public(self) -> str:
        return self.rng.choice(self.sources[self.rng.choice(sorted(self.sources))])

    def any(self) -> str:
        return self.rng.choice((self.problem, self.function, self.question, self.question, self.public))()

    def chat(self) -> list[str]:
        return [self.any(), *(self.expand("<follow_up>") for _ in range(self.rng.choice((1, 1, 2))))]

    def long_chat(self) -> list[str]:
        return [self.any() for _ in range(self.rng.randint(7, 11))]

    def document(self) -> list[str]:
        """Makes a text of some thousands of tokens, then questions that are mostly about something else."""
        rng, parts = self.rng, []
        size = CHARACTERS_A_TOKEN * rng.choice((700, 1200, 1800, 2000, 2200, 2600, 4000))
        while sum(map(len, parts)) < size:
            parts.append(
                self.expand(" ".join(["<sentence>"] * rng.randint(2, 6))) if rng.random() < 0.5 else self.public()
            )
        opening = rng.choice(("", "", "Here are my notes.\n\n", "Background:\n", "Read this first.\n\n"))
        question = self.any() if rng.random() < 0.85 else self.expand("<extract> <shape>")
        return [opening + "\n\n".join([*parts, question]), *(self.any() for _ in range(rng.randint(0, 3)))]

    def records(self, scale: float) -> Iterator[dict[str, Any]]:
        copies = {"gpteacher-code": 1.5, "gpteacher-roleplay": 3, "gpteacher-general": 0.7, "self-instruct": 5}
        public = {"gsm8k-train": (self.problems, 1.5)} | {name: (self.sources[name], n) for name, n in copies.items()}
        for category, (prompts, times) in public.items():
            shuffled = self.rng.sample(prompts, len(prompts))
            for index in range(round(len(prompts) * times * scale)):
                yield {"turns": [shuffled[index % len(shuffled)]], "category": category}
        made: dict[str, tuple[Callable[[], str | list[str]], int, float]] = {  # how many, and the share that repeats
            "problem": (self.problem, 22_000, 0.3),
            "function": (self.function, 22_000, 0.15),
            "question": (self.question, 26_000, 0.2),
            "chat": (self.chat, 1_500, 0),
            "long-chat": (self.long_chat, 400, 0),
            "document": (self.document, 600, 0),
        }
        for category, (make, count, repeats) in made.items():
            for _ in range(round(count * scale)):
                turns = make()
                record = {"turns": [turns] if isinstance(turns, str) else turns, "category": category}
                yield from [record] * (1 + (self.rng.random() < repeats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of prompts of each kind")
    arguments = parser.parse_args()
    sources = defaultdict(list)
    with gzip.open(arguments.source, "rt", encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            sources[row["source"]].append(row["prompt"])
    mixer = Mixer(dict(sources), arguments.seed)
    records = list(mixer.records(arguments.scale))
    mixer.rng.shuffle(records)
    arguments.out.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    print(f"{len(records):,} prompts in {arguments.out}: {dict(Counter(record['category'] for record in records))}")


if __name__ == "__main__":
    main()
