"""An OpenAI-compatible server over `AsyncEngine`."""
