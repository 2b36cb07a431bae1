"""What the tests share: tiny models, references that share no code with the engine, and planted faults."""
