"""Structured output: what an answer may say, as a grammar, and the token masks that hold the sampler to it."""
