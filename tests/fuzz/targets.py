"""Every fuzz target, by name."""

from tests.fuzz import composite, models, redis_messages, streams, usage

TARGETS = {
    name: target
    for module in (streams, composite, usage, models, redis_messages)
    for name, target in module.TARGETS.items()
}
