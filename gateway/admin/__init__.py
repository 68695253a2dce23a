"""The admin port: probes, /metrics, /stats and the status page."""
