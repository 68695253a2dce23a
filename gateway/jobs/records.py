"""What the store holds, as values. Times are Unix seconds by the store's clock."""

from enum import StrEnum, auto
from typing import NamedTuple

import msgspec
from msgspec import Struct

from gateway.batching.usage import Usage
from gateway.upstream.headers import Header

HOUR_S, DAY_S = 3600, 86_400
# How long a file lasts unless it says otherwise, and the record of a batch that has ended.
RETENTION_S = 30 * DAY_S


class Status(StrEnum):
    """A job's. The last four are also the results that a line can have."""

    VALIDATING = auto()
    IN_PROGRESS = auto()
    COMPLETED = auto()
    FAILED = auto()
    CANCELLED = auto()
    EXPIRED = auto()


class Via(StrEnum):
    QUEUE = auto()
    PROVIDER = auto()


class Stage(StrEnum):
    """How far a provider batch has come. Each is stored before the step that it names begins."""

    GATHERING = auto()
    READY = auto()
    UPLOADING = auto()
    # It may or may not exist at the provider.
    CREATING = auto()
    RUNNING = auto()
    CLEANING = auto()


class Owner(NamedTuple):
    # A digest of whatever identifies the caller. Only an equal one sees its files and batches.
    digest: str
    tenant: str


class File(Struct):
    id: int
    public_id: str
    purpose: str
    filename: str
    bytes: int
    created_at: float
    expires_at: float


class Template(NamedTuple):
    """All of a job's requests but their bodies."""

    tenant: str
    path: str
    # As JSON. None of them is a credential.
    headers: str = "[]"
    # The caller's X-Batchgate-Mode, if that was `direct` or `composite`.
    mode: str = ""

    @property
    def header_list(self) -> list[Header]:
        return msgspec.json.decode(self.headers, type=list[Header])


class Job(NamedTuple):
    """Lines that share a template: those of one batch, or deferred requests that are alike."""

    id: int
    template: Template
    is_batch: bool


class Problem(Struct):
    """Why a whole batch failed."""

    code: str
    message: str
    line: int | None = None
    param: str | None = None


class Order(NamedTuple):
    """What a caller asks for when it creates a batch."""

    input_file: str
    endpoint: str
    completion_window: str = "24h"
    window_s: float = DAY_S
    output_ttl_s: float = RETENTION_S
    # As JSON.
    metadata: str = "null"


class Batch(Struct):
    job_id: int
    public_id: str
    tenant: str
    status: str
    # The status that it will end with, once it has been cancelled, has expired or has failed.
    ending: str | None
    total: int
    completed: int
    failed: int
    endpoint: str
    completion_window: str
    # These two are JSON.
    metadata: str
    errors: str
    input_file: str
    output_file: str | None
    error_file: str | None
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int
    created_at: float
    expires_at: float
    started_at: float | None
    ending_at: float | None
    ended_at: float | None

    @property
    def shown_status(self) -> str:
        """Always one of OpenAI's, since scripts loop on any other."""
        if self.ended_at or not self.ending:
            return self.status
        if self.ending == Status.CANCELLED:
            return "cancelling"
        return "finalizing" if self.started_at else Status.VALIDATING.value


class Destination(NamedTuple):
    """Lines may share a provider batch only if this is equal."""

    upstream: str
    api: str
    endpoint: str
    # Under the name that the upstream knows it by.
    model: str
    # As JSON.
    headers: str
    # Set for a job that can be cancelled, and for a tenant that is isolated or has a quota.
    job_id: int = 0
    tenant: str = ""


class Capacity(NamedTuple):
    """What one provider batch may hold."""

    lines: int
    bytes: int
    items: int


class Placement(NamedTuple):
    """A line's claim on a provider batch."""

    destination: Destination
    capacity: Capacity
    bytes: int
    items: int = 1
    # The time that it takes of its tenant's `rpm` or `tpm`.
    quota_s: float = 0


class NewLine(Struct):
    body: bytes
    # As a JSON string. A deferred request has none.
    custom_id: bytes = b""
    # The queue takes a job's lines in this order.
    sort_key: int = 0
    # None: it goes through the queue.
    placement: Placement | None = None


class Line(NamedTuple):
    id: int
    body: bytes


class Outcome(Struct):
    """The response that ends a line."""

    line_id: int
    via: Via
    status: int
    body: bytes
    request_id: str = ""
    content_type: str = "application/json"
    usage: Usage | None = None


class Ended(NamedTuple):
    """The labels under which a line is counted."""

    tenant: str
    via: Via
    result: Status


class ProviderBatch(Struct):
    id: int
    upstream: str
    api: str
    endpoint: str
    model: str
    headers: str
    stage: str
    # How many earlier submissions of its lines were not taken, and how many had an invalid line.
    failures: int
    bisections: int
    # How many steps in a row have made no progress.
    stalls: int
    # How often in a row the provider has said that it does not have the batch, or its results.
    misses: int
    # The rest describe its latest submission. This names the endpoint whose key made it.
    account: str
    # Random. It is in the batch's metadata, its file's name and each line's custom_id.
    token: str
    submitted_at: float
    submitted_lines: int
    remote_file: str
    remote_id: str
    # Its output and error files, separated by a space.
    remote_results: str


class NewRequest(NamedTuple):
    """A deferred request."""

    # Random. It stands for the connection that waits.
    caller: str
    # A digest of its owner, its significant headers and its body.
    fingerprint: str
    template: Template
    line: NewLine
    # Each model's requests are a job, so that one whose upstream is down holds up no other's.
    model: str = ""
    # When an earlier attempt to add it found an equal request on another replica.
    doubted_at: float | None = None


class Answer(Struct):
    """A deferred request's response."""

    status: int
    content_type: str
    request_id: str
    body: bytes
