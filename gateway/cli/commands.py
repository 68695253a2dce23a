"""The `batchgate` command."""

import argparse
import asyncio
import contextlib
import gc
import json
import os
import re
import resource
import secrets
import signal
import sys
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

import structlog
import uvloop

from gateway import __version__
from gateway.admin.collect import collect
from gateway.app import Gateway
from gateway.cli import check
from gateway.cli.compare import command as compare
from gateway.cli.overlaps import overlaps
from gateway.config.certificate import load_certificate
from gateway.config.file import Config, key_digest, load_config
from gateway.config.settings import (
    PREFIX,
    SettingError,
    Settings,
    add_flags,
    did_you_mean,
    load_settings,
    unknown_variables,
)
from gateway.telemetry.export import Export
from gateway.telemetry.logs import configure_logs

log = structlog.get_logger()

_COMMANDS = {
    "serve": "run the gateway (the default)",
    "check": "validate and print the configuration, and test the way to Redis and each endpoint",
    "keygen": "make a tenant key and its hash",
    "compare": "replay your own requests side by side and merged, to see whether merging pays",
}
_COMPARE_SETTINGS = (
    "upstream_url",
    "upstream_kind",
    "upstream_api_key",
    "upstream_timeout_s",
    "upstream_rpm",
    "max_batch_tokens",
    "ignore_fields",
)


def _parser(command: str) -> argparse.ArgumentParser:
    if command != "serve":
        about = _COMMANDS[command]
        parser = argparse.ArgumentParser(
            f"batchgate {command}", description=f"{about[0].upper()}{about[1:]}."
        )
    else:
        listed = "\n".join(f"  {name:<9}{text}" for name, text in _COMMANDS.items())
        about = "A reverse proxy that merges LLM API requests into fewer calls."
        parser = argparse.ArgumentParser(
            "batchgate",
            usage="batchgate [COMMAND] [options]",
            description=f"{about}\n\ncommands:\n{listed}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
    parser.allow_abbrev = False
    parser.add_argument("--version", action="version", version=f"batchgate {__version__}")
    if command == "keygen":
        parser.add_argument("tenant", nargs="?", default="NAME", help="the tenant's name")
    elif command == "compare":
        compare.add_arguments(parser)
        add_flags(parser, _COMPARE_SETTINGS)
    else:
        if command == "check":
            parser.add_argument("--offline", action="store_true", help="connect to nothing")
        add_flags(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    command = words.pop(0) if words and words[0] in _COMMANDS else "serve"
    parser = _parser(command)
    args, unknown = parser.parse_known_args(words)
    if unknown:
        # What follows a mistyped flag may be a secret.
        name = unknown[0].partition("=")[0]
        flags = re.findall(r"--[a-z-]+", parser.format_help())
        hint = did_you_mean(name, [*flags, *_COMMANDS])
        shown = repr(name) if name.startswith("-") or hint else "an argument (not shown)"
        parser.error(f"{shown} is not a flag or command{hint}")
    try:
        if command == "keygen":
            return _keygen(args.tenant)
        if command == "compare":
            return compare.run(args)
        settings = load_settings(os.environ, vars(args))
        config = load_config(settings, os.environ)
        if command == "check":
            return _check(settings, config, offline=args.offline)
        configure_logs(settings.log_level, settings.log_format)
        for warning in _warnings(settings, config):
            log.warning("setting", problem=warning)
        _allow_many_sockets()
        uvloop.run(_serve(settings, config, vars(args)))
    except SettingError as error:
        print(f"batchgate: {error}", file=sys.stderr)
        # A misspelt name is the usual reason for a missing setting.
        for warning in unknown_variables(os.environ):
            print(f"batchgate: {warning}", file=sys.stderr)
        return 2
    return 0


def _warnings(settings: Settings, config: Config) -> list[str]:
    warnings = unknown_variables(os.environ, config.variables) + overlaps(config)
    warnings += check.ignored_credentials(settings)
    if settings.redis_url and not settings.fleet_secret:
        warnings.append(
            f"{PREFIX}FLEET_SECRET is not set: what goes through Redis is encrypted with the "
            "upstream credential alone, so it is readable by whoever can guess that"
        )
    return warnings


def _keygen(tenant: str) -> int:
    key = "bg-" + secrets.token_urlsafe(32)
    name = (
        tenant
        if re.fullmatch(r"[A-Za-z0-9_-]+", tenant)
        else json.dumps(tenant, ensure_ascii=False)
    )
    print(f"Give this key to the tenant. It is not stored anywhere:\n\n{key}\n")
    print(f'Add this to the config file:\n\n[tenants.{name}]\nkey_sha256 = ["{key_digest(key)}"]')
    return 0


def _check(settings: Settings, config: Config, *, offline: bool) -> int:
    certificate = load_certificate(settings)
    print("\n".join(check.describe(settings, config, certificate)), flush=True)
    dates = certificate.warnings(datetime.now(UTC)) if certificate else []
    for warning in _warnings(settings, config) + dates:
        print(f"warning: {warning}", file=sys.stderr)
    results = [] if offline else uvloop.run(check.try_connections(settings, config))
    for verdict, line in results:
        print(f"{verdict:<6} {line}")
    return int(any(verdict is check.Verdict.FAILED for verdict, _ in results))


def _allow_many_sockets() -> None:
    """Each open request takes two descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 2**20)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


async def _serve(settings: Settings, config: Config, flags: Mapping[str, Any]) -> None:
    gateway = Gateway(settings, config, os.environ, flags)
    export = Export(gateway.recorder, partial(collect, gateway))
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, gateway.reload)
    try:
        export.start()
        await gateway.start()
        # What start-up made lives for good; the collector need not walk it again and again.
        gc.freeze()
        gc.set_threshold(20_000)
        await signals.get()
        # A second signal means now.
        ends = [asyncio.create_task(gateway.drain()), asyncio.create_task(signals.get())]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        for end in ends:
            end.cancel()
        log.info("stopped", cut_off=gateway.handler.open)
    finally:
        await gateway.stop()
        await export.stop()
