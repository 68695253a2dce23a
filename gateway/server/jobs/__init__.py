"""The two ways in for jobs: the Files and Batches API, and deferring an ordinary request."""
