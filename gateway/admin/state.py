"""What the admin routes read."""

from typing import Protocol

from gateway.admin.history import History
from gateway.config.file import Config
from gateway.config.settings import Settings
from gateway.config.values import Address
from gateway.jobs.engine import Engine
from gateway.pipeline.submit import Pipeline
from gateway.telemetry.recorder import Recorder


class GatewayState(Protocol):
    settings: Settings
    config: Config
    pipeline: Pipeline
    recorder: Recorder
    history: History
    jobs: Engine | None
    ready: bool

    @property
    def healthy(self) -> bool: ...

    @property
    def addresses(self) -> tuple[Address, Address]: ...
