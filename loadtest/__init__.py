"""Load, fault and speed runs against the batchgate command. See README.md in this folder."""
