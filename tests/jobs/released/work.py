"""The work that a kept store holds. Kept stores depend on all of this, so only add to it."""

import hashlib

from tests.support.jobs import HELD_KEY

TENANT_KEY = "red's key"
KEYED_TENANT = f'[tenants.red]\nkey_sha256 = ["{hashlib.sha256(TENANT_KEY.encode()).hexdigest()}"]'
ENVIRON = {"HOSTED_KEY": HELD_KEY}
# The model that goes to a provider's Batch API. Any other goes through the queue.
HOSTED = {"model": "hosted"}

# Each batch's lines, by the name in its metadata.
TEXTS = {
    "completed": ["done 1", "done 東京", "poison"],
    "invalid": ["twice", "twice"],
    "cancelled": ["never 1", "never 2"],
    "at the provider": ["batched 1", "batched 2"],
    "half run": ["early 1", "early 2", "slow 1", "slow 2"],
    "validating": ["unread 1", "unread 2"],
}
# The fields of each deferred request, by its text.
DEFERRED = {"undelivered": {}, "deferred at the provider": HOSTED, "slow deferred": {}}


def config_for(upstream):
    hosted = f'url = "{upstream.url}"\nkind = "openai"\napi_key_env = "HOSTED_KEY"'
    return f'[upstreams.hosted]\n{hosted}\nmodels = ["hosted"]\n'
