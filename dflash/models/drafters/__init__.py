"""The drafter models, and the layouts of their checkpoints."""
