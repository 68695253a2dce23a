"""The front door: who is calling, how urgent it is, and what they are told."""
