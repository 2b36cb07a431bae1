"""What the doctor reports."""

from dataclasses import dataclass
from typing import Literal

from dflash.eval.run import Run

Cause = Literal["checkpoint", "engine", "workload"]

# Only the named cause is spelt out, so that a script can search the output for it.
_VERDICTS: dict[Cause, str] = {
    "engine": "engine fault",
    "checkpoint": "the checkpoint does not fit",
    "workload": "the drafter does not suit this workload",
}


@dataclass(frozen=True)
class Finding:
    """The outcome of one examination. It has a `cause` only if it found something."""

    name: str
    evidence: str
    cause: Cause | None = None
    advice: str = ""


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]
    run: Run | None = None
    """The live run, or None if the models did not load."""

    @property
    def cause(self) -> Cause | None:
        """The cause to deal with first: the engine, then the checkpoint, then the workload."""
        return next((cause for cause in _VERDICTS if any(found.cause == cause for found in self.findings)), None)

    @property
    def passed(self) -> bool:
        """Whether both the checkpoint and the engine are sound."""
        return self.cause in (None, "workload")

    def __str__(self) -> str:
        lines = [f"{'found' if found.cause else 'ok':<7}{found.name:<12}{found.evidence}" for found in self.findings]
        lines += ["", f"diagnosis: {_VERDICTS[self.cause] if self.cause else 'nothing found'}"]
        advice = list(dict.fromkeys(found.advice for found in self.findings if found.cause))
        if self.cause == "engine":
            advice.append("Report this as a bug in dflash-engine, with this output and the file from --out.")
        return "\n".join([*lines, *(f"- {line}" for line in advice if line)])
