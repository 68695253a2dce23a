"""batchgate: a reverse proxy that merges concurrent LLM API requests into fewer calls."""

__version__ = "0.1.0"
