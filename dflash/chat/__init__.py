"""Tool calls and reasoning: how a chat template takes them, and how they are read from a model's reply."""
