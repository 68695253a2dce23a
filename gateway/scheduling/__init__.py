"""When a request leaves, and with whom."""
