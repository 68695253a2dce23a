"""Several chat requests in one prompt: who may join, what is sent, and who gets what. No I/O."""
