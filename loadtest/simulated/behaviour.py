"""The options of the simulated upstream. With none set it answers at once and never fails."""

from dataclasses import dataclass

# A call gets 400, or no answer at all, if one of its items starts with this word.
REFUSED, HANGING = "refuse-me", "hang-on-me"


@dataclass(frozen=True, slots=True)
class Behaviour:
    call_ms: float = 0.0
    item_ms: float = 0.0
    # Each call's time varies evenly by up to this share, either way.
    jitter: float = 0.0
    # The calls that it works on at once, with the others waiting in order. 0: all of them.
    workers: int = 0
    # Calls allowed in any second. 0: no limit.
    calls_per_s: int = 0
    # False: its replies have no rate-limit headers.
    reports_limit: bool = True
    # A larger body gets a fixed answer unread, so that it delays no other call. 0: no limit.
    max_parsed_bytes: int = 0

    # Chat. A system message that was seen before is cached and costs no prefill.
    prefill_ms_per_token: float = 0.0
    decode_ms_per_token: float = 0.0
    answer_words: int = 1
    # The share of composite replies that are prose instead of JSON.
    garbled_share: float = 0.0

    # Shares of calls that fail.
    refused_share: float = 0.0
    error_share: float = 0.0
    reset_share: float = 0.0
    # The share of streams whose connection is reset partway.
    cut_share: float = 0.0

    # Remember every item, to count repeats, tokens by label and who met a fault.
    track_items: bool = False
