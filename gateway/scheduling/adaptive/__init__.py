"""The adaptive controller, which tunes the flush rule. No I/O and no clock."""
