"""The target's answers on disk: which are due, in what pieces, and reading them back.

They lie in a folder named by a hash of all that they depend on, so runs can share the folder above it. Any number of
processes can write at once: each locks the piece that it works on, and a piece appears whole or not at all.
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from dflash.errors import CheckpointError
from dflash.eval.digest import digest
from dflash.files import write_atomically
from dflash.models.tokenizer import Tokenizer
from dflash.prompts import PromptRecord
from dflash.train.batches import Example

FORMAT_VERSION = 1  # of the files, the order of the jobs and the rule for openings
PIECE = 128  # jobs


class Job(NamedTuple):
    record: PromptRecord
    prompt: int
    seed: int | None  # of the sampled opening; a prompt's first answer has none


@dataclass(frozen=True)
class AnswerSettings:
    """The settings that shape an answer."""

    raw: bool
    thinking: bool | None
    max_tokens: int


class Answers:
    """The answers to one set of prompts. Each round answers every prompt once, in an order shuffled by content."""

    def __init__(
        self,
        root: Path,
        records: Sequence[PromptRecord],
        target_hash: str,
        tokenizer: Tokenizer,
        settings: AnswerSettings,
    ) -> None:
        self.root, self.records, self.target_hash, self.settings = root, records, target_hash, settings
        copies: Counter[str] = Counter()
        entries = []
        for record in records:
            # Stored answers are found by these hashes, so a prompt without tools adds nothing to its own.
            prompt = digest([record.messages, json.dumps(record.tools)] if record.tools else record.messages)
            entries.append((digest([prompt, copies[prompt], record.follow_ups]), prompt, copies[prompt], record))
            copies[prompt] += 1
        self._order = sorted(entries, key=lambda entry: entry[0])
        self.prompts_hash = digest([entry[0] for entry in self._order])
        backend = tokenizer.backend
        identity = sorted(backend.get_vocab().items()), sorted(tokenizer.eos_ids), backend.chat_template
        self.tokenizer_hash = digest(identity)
        inputs = [FORMAT_VERSION, target_hash, self.tokenizer_hash, self.prompts_hash, vars(settings)]
        self.folder = root / digest(inputs)

    def pieces(self, rounds: int) -> list[str]:
        return [f"{round}-{start}" for round in range(rounds) for start in range(0, len(self._order), PIECE)]

    def path(self, piece: str) -> Path:
        return self.folder / f"{piece}.safetensors"

    def jobs(self, piece: str) -> list[Job]:
        round, start = map(int, piece.split("-"))
        return [
            Job(record, int(prompt, 16) >> 1, int(digest([name, round]), 16) if round or copy else None)
            for name, prompt, copy, record in self._order[start : start + PIECE]
        ]

    def save(self, piece: str, examples: Sequence[Example]) -> None:
        arrays = {
            "tokens": np.concatenate([np.empty(0, np.int32), *(example.tokens for example in examples)]),
            "learned": np.concatenate([np.empty(0, bool), *(example.learned for example in examples)]),
            "lengths": np.array([len(example.tokens) for example in examples], np.int64),
            "prompts": np.array([example.prompt for example in examples], np.int64),
            "sampled": np.array([example.sampled for example in examples], bool),
        }
        write_atomically(self.path(piece), save(arrays, {"format_version": str(FORMAT_VERSION)}))

    def load(self, piece: str, vocabulary: int) -> list[Example]:
        path = self.path(piece)
        try:
            arrays = load(path.read_bytes())
            tokens, learned, lengths = arrays["tokens"], arrays["learned"], arrays["lengths"]
            if not len(tokens) == len(learned) == lengths.sum() or ((tokens < 0) | (tokens >= vocabulary)).any():
                raise ValueError("its tokens do not fit")
            columns = arrays["prompts"], lengths.cumsum() - lengths, lengths.cumsum(), arrays["sampled"]
            return [
                Example(prompt, tokens[start:end], learned[start:end], sampled)
                for prompt, start, end, sampled in zip(*(column.tolist() for column in columns), strict=True)
            ]
        except (OSError, SafetensorError, KeyError, ValueError) as error:
            raise CheckpointError(f"{path} is damaged ({error}); delete it, and it will be written again") from None
