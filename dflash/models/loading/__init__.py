"""Strict loading: where the files come from, and how their tensors fill a model."""
