"""Says why acceptance is low: the checkpoint, the engine or the workload."""

from dflash.eval.doctor.entry import diagnose
from dflash.eval.doctor.findings import Diagnosis, Finding

__all__ = ["Diagnosis", "Finding", "diagnose"]
