"""Gathers the workers' reports, and writes them as a table and as JSON."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from versus.jobs import Job, Measure
from versus.order import OURS, OURS_FP8, VLLM


@dataclass
class Results:
    device: str
    versions: list[str]
    figures: list[dict[str, Any]] = field(default_factory=list)  # each has a job, a column, a measure and a value
    notes: list[str] = field(default_factory=list)

    def as_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"

    def as_markdown(self, jobs: dict[str, Job]) -> str:
        header = ["Job", "Measure", OURS, OURS_FP8, VLLM, "Ratio", "Ratio with the FP8 drafter"]
        rows = [self._row(name, measure) for name, job in jobs.items() for measure in job.measures]
        table = [f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows)]
        setting = f"{'; '.join([self.device, *self.versions])}. A ratio is vLLM's time over ours."
        return "\n\n".join([setting, "\n".join(table), *self.notes])

    def _row(self, job: str, measure: Measure) -> list[str]:
        values = {f["column"]: f["value"] for f in self.figures if (f["job"], f["measure"]) == (job, str(measure))}

        def ratio(column: str) -> str:
            if column not in values or VLLM not in values:
                return ""
            return f"{values[column] / values[VLLM] if measure.is_rate else values[VLLM] / values[column]:.2f}"

        figures = [written(values[column]) if column in values else "" for column in (OURS, OURS_FP8, VLLM)]
        return [job, str(measure), *figures, ratio(OURS), ratio(OURS_FP8)]


def written(value: float) -> str:
    return f"{value:,.{2 if value < 20 else 1 if value < 1000 else 0}f}"
