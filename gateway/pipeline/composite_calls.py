"""Which members of a composite batch share a call."""

from collections.abc import Sequence

from gateway.batching.base import BatchInput
from gateway.batching.composite.partition import Places, partition
from gateway.config.profiles import Profile
from gateway.pipeline.groups import MergeableGroup
from gateway.scheduling.constants import PACED_BACKLOG_MS
from gateway.scheduling.model import Permit


def composite_calls(
    inputs: Sequence[BatchInput],
    group: MergeableGroup,
    permit: Permit,
    profile: Profile,
    *,
    minimal: bool,
) -> list[Places]:
    """Under `auto` a call may lose tokens only while a request limit keeps requests waiting."""
    waiting = len(inputs) + permit.backlog + group.route.waiting_calls
    is_paced = permit.reason == "paced" or waiting * permit.call_ms > PACED_BACKLOG_MS
    return partition(inputs, profile, must_save=group.must_save and not is_paced, minimal=minimal)
