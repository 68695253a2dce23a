"""`make bench`: every speed and memory target, each beside its baseline in the same run."""
