"""Batchers: each recognises a request, merges several and splits the response. No I/O."""
