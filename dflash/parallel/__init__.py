"""The ranks of a run, on `torch.distributed`. With one rank nothing here does any work."""
