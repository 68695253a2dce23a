"""A simulated LLM API: no model, only its timing, limits and faults."""
