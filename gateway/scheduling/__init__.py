"""When a request is sent, and which requests share its call."""
