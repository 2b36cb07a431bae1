"""What the driver and a worker process tell each other.

The worker reads a pickled `Order` from its standard input. It appends its reports to a file, one JSON object a line,
since vLLM logs to the standard output. Once it has reported that it is ready, it waits for a line of input.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from versus.jobs import Answer, Job

OURS, OURS_FP8, VLLM = "Ours", "FP8 drafter", "vLLM"


@dataclass(frozen=True)
class Order:
    engine: str  # OURS or VLLM
    job: Job
    target: dict[str, Any]  # the two `config.json`
    draft: dict[str, Any] | None
    folder: Path  # the worker's own

    @property
    def cache_bytes(self) -> int:
        return int(self.job.cache_gib * 2**30)

    def warm_up(self, answer: Answer) -> None:
        for measure in self.job.measures:
            measure.take(answer, self.target["vocab_size"])

    def report(self, **facts: Any) -> None:
        with (self.folder / "reports.jsonl").open("a") as file:
            file.write(json.dumps(facts) + "\n")

    def reports(self) -> list[dict[str, Any]]:
        """Leaves out a line that is still being written."""
        file = self.folder / "reports.jsonl"
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []
