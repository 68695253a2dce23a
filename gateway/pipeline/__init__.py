"""From a request to its response. `submit.py` is the way in."""
