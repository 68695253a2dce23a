"""Tests against inference servers and client libraries that others wrote: `make test-real`."""
