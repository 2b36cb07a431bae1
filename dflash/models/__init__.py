"""The target and the drafter: their shapes, their layers and their checkpoints."""
