"""The device's side of the engine: the step, prefill, CUDA graphs, transfers, and the sizing of memory."""
