"""Talking to the LLM API, and what is known about each kind."""
