"""Continuous batching: the requests, the scheduler and the KV cache manager. Nothing here imports torch."""
