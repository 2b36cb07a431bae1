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
MORE_TEXT = "More text would settle the lines marked unsure: add prompts, or raise --limit or --max-tokens."


@dataclass(frozen=True)
class Finding:
    """The outcome of one examination. It has a `cause` only if it found something."""

    name: str
    evidence: str
    cause: Cause | None = None
    advice: str = ""
    inconclusive: bool = False
    """Whether evidence is lacking: the examination has a lead that more text would settle, or could not run."""

    @property
    def label(self) -> str:
        return "found" if self.cause else "unsure" if self.inconclusive else "ok"


def lead(name: str, evidence: str, advice: str = MORE_TEXT) -> Finding:
    """Returns a finding that is left open."""
    return Finding(name, evidence, advice=advice, inconclusive=True)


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

    @property
    def inconclusive(self) -> bool:
        """Whether no cause was found, while an examination is still open."""
        return self.cause is None and any(found.inconclusive for found in self.findings)

    def __str__(self) -> str:
        lines = [f"{found.label:<7}{found.name:<12}{found.evidence}" for found in self.findings]
        verdict = _VERDICTS[self.cause] if self.cause else "inconclusive" if self.inconclusive else "nothing found"
        lines += ["", f"diagnosis: {verdict}"]
        advice = list(dict.fromkeys(found.advice for found in self.findings if found.cause or found.inconclusive))
        if self.cause == "engine" and (self.run and self.run.setting("server", "engine")) in (None, "dflash"):
            advice.append("Report this as a bug in dflash-engine, with this output and the file from --out.")
        return "\n".join([*lines, *(f"- {line}" for line in advice if line)])
