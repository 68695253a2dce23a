"""The adaptive controller's parameters. docs/adaptive.md has the formulas that use them.

The queue's part of the rule has a few more, which the Lua shares: see scheduling/constants.py.
"""

# The line that predicts a call's time.

# How much a call's time varies by chance, as a share of it.
NOISE = 0.2
# How far the costs may drift from one call to the next, as a share of a call's time.
DRIFT = 0.01
# The gain of a line's average miss. A run of misses in one direction moves the line at once.
BIAS_GAIN = 0.3
# Merging is held back only by a cost per token that is this many standard deviations above zero.
CONFIDENCE = 1
# A line is trusted up to this many times the largest call that it has seen.
REACH = 3
# What it is trusted with from the start: a few dozen short texts, or two passages.
FIRST_TOKENS = 512

# The upstream's workers.

# The counts that are considered, beside "unlimited".
WORKER_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
# A line's error is averaged over this many round trips. As it fades, more workers are tried again.
MEMORY = 20
# Errors this close are a tie, which goes to more workers.
TIE = 0.003
# Calls that queue in order are predicted to within this share of their time, even when noisy.
ORDERLY_ERROR = 0.18
# A larger error suggests a random balancer. The excess, times this, is the extra calls a worker.
HEADROOM = 30
# The calls in flight before any has been answered, and when they count as stalled.
FIRST_CALLS, FIRST_STALL_MS = 4, 250
# Slow start: the limit is at most this many times the calls in flight that have been seen.
RAMP = 2

# Batches.

# The gain of the moving means of a call's time and tokens.
MEAN_GAIN = 0.1
# A wait this short is hardly noticed. Longer ones are at most a call's fixed cost.
BRIEF_MS = 20
# While the upstream has room, merging may add this share of a call's time, or half the wait.
SLOWDOWN = 0.15
# A batch is efficient when its tokens cost this many times its fixed cost. Larger saves little.
EFFICIENT = 12
# Under a request limit, the backlog leaves within this share of a call's time.
DRAIN = 0.5
# Callers who were just answered are waited for during this share of a call's time.
RETURN_WAIT = 0.1
# Many callers take longer to return, so the wait may also be this share of the time that a call's
# tokens take. It then stays within this many fixed costs, since it saves one call at best.
RETURN_TOKEN_SHARE, RETURN_CALLS = 0.25, 1.5
# Under a request limit, one who just misses a batch loses the whole time between calls. So the wait
# may also be this share of that time.
PACED_RETURN_WAIT = 0.25
# A call that takes this many times what was predicted has stalled, and holds up no others.
STALL = 3
# After this many merged calls in a row one request is sent alone, and the other way round.
PROBE_INTERVAL = 512
# A replica that has seen this many calls knows as much as any other.
MAX_SAMPLES = 32
