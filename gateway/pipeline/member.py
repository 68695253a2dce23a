"""A request's part in the batch that holds it."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from gateway.batching.base import BatchInput
from gateway.pipeline.request import Waiter
from gateway.pipeline.streams import Pipe


@dataclass(slots=True, eq=False)
class Member:
    waiter: Waiter
    job: BatchInput
    # It needs nothing more from this batch: it has its whole outcome, or its caller has left.
    done: bool = False
    left: bool = False
    # The status that it was answered with.
    status: int = 0
    pipe: Pipe | None = None
    # The call that it is in, and who else is.
    task: "asyncio.Task[object] | None" = None
    mates: Sequence["Member"] = ()
