"""The scheduler that replicas share through Redis."""
