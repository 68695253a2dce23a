"""The memory that a replica may use, as its settings decide. docs/limits.md explains it."""

from gateway.config.settings import MB, Settings


def _budget_mb(settings: Settings) -> float:
    return max(settings.max_queued_mb, settings.max_body_mb)


def memory_bound_mb(settings: Settings, upstreams: int = 1) -> float:
    """Resident memory stays under this, whatever arrives. Each upstream has a cache of its own."""
    caches_mb = upstreams * settings.cache_mb if settings.cache_ttl_s else 0
    return 128 + 4 * _budget_mb(settings) + caches_mb


def connection_bytes(settings: Settings) -> int:
    """The part of the bound for what connections hold outside admitted requests."""
    return int((24 + _budget_mb(settings) / 2) * MB)
