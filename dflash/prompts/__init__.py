"""Prompts to measure or train on: the built-in set, data sets, and users' files."""

from dflash.prompts.load import load_prompts
from dflash.prompts.record import PromptRecord

__all__ = ["PromptRecord", "load_prompts"]
