"""`batchgate compare`: what merging would do to the answers and the bill, on real requests."""
