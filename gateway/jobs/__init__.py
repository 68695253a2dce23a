"""Durable work: batches and deferred requests, their store, and the two ways that lines go out."""
