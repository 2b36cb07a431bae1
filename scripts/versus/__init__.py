"""The parts of `versus_vllm.py`. Those that vLLM's process imports need no `dflash`."""
