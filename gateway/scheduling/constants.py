"""Every number that the Python and the Lua share.

The Lua uses the same names, and redis/scripts.py fills in their values at load. The order of
fields comes from the named tuples themselves.
"""

# GCRA's burst tolerance: unspent quota accumulates for this long.
BURST_MS = 1000
# Providers refill tokens by the minute, so a learned token limit needs no finer pace than this.
LEARNED_BURST_MS = 30_000
# The burst tolerance of call spacing, which only makes up for late timers.
CALL_SLACK_MS = 5
# One call is charged at most this much against a token limit that tenants share.
MAX_CHARGE_MS = 60_000
# What high priority may spend of such a limit during a debt of lower ones: a tenth of a minute.
HIGH_ALLOWANCE_MS = 6000
# A guessed spacing is halved after this long. It fades slowly at first, because finding the
# limit again costs everyone a pause, and then ever faster.
FADE_MS = 150_000
# The window in which a scope's calls are counted, to guess a spacing from a 429.
RECENT_MS = 10_000
# A scope's debt can shrink when another group's call is settled, so it is looked at this often.
RECHECK_MS = 1000
# Nobody knows when a call will end, so a tenant at its `max_in_flight` is told to wait this long.
CAP_WAIT_MS = 1000

# How often the stall timeout doubles while no call is answered.
MAX_DOUBLINGS = 4
# A backlog is divided among the workers. Tokens in flight count at this weight, which is under 1
# so that batches shrink again once the backlog has gone.
IN_FLIGHT_WEIGHT = 0.8
# A probe that pairs requests has room for this many typical items, which allows for their spread.
PAIR_ITEMS = 2.5
# Cutting a batch short to spare it padding costs each request that is left behind a call's spacing.
# This is the share of the backlog that it is expected to leave behind.
LEFT_BEHIND = 0.5
# Each request that joins a batch saves a call. Padding may use up this share of that.
PADDING_SHARE = 0.5
# A priority that has been skipped this often goes next, which keeps it above 5% of dispatches.
MAX_SKIPS = 16
# Long answers merge when a request limit would take longer than this to clear the queue.
PACED_BACKLOG_MS = 1000
# Grouping by length is not worth reordering for less of a spread than this.
LENGTH_SPREAD = 1.5

# A group, tenant or scope is forgotten after this long, or the second if it has learned a pace.
IDLE_MS = 2000
PACE_MEMORY_MS = 30_000

# The rest concerns Redis only.
KEY_TTL_MS = 10_000
# In hex digits. An entry id starts with the id of its origin.
BATCH_KEY_LENGTH = 32
TENANT_ID_LENGTH = 16
REPLICA_ID_LENGTH = 12
ENTRY_ID_LENGTH = 22
# An entry's flags: it does not wait for its batch to fill; its origin is shutting down.
URGENT = 1
DRAINING = 2
# A step returns this in place of a delay if it found the stored state corrupt.
STATE_DROPPED = -2
