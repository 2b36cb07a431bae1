"""An OpenAI-compatible server over `Engine`."""
