"""Servers and clients that the tests share."""
