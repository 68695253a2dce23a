"""One record for each route of each API, and the registry that finds it. No I/O."""
