"""Logs, metrics, traces and the admin routes."""
