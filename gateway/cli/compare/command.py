"""The flags of `batchgate compare`, and its steps in order."""

import argparse
import asyncio
import json
import os
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from typing import Any

from gateway import __version__
from gateway.batching.agreement import TOLERANCE
from gateway.batching.base import Json
from gateway.cli.compare import display
from gateway.cli.compare.bodies import Template, is_path
from gateway.cli.compare.plan import Plan, make_plan
from gateway.cli.compare.records import InputError
from gateway.cli.compare.replay import Replay, Tally, UpstreamFailure
from gateway.cli.compare.results import Prices, make_rows, recommend
from gateway.cli.compare.samples import FORMATS, read_samples
from gateway.config.file import DEFAULT, load_config
from gateway.config.profiles import Profile
from gateway.config.settings import PREFIX, SettingError, Settings, load_settings
from gateway.config.values import Kind, number, whole
from gateway.telemetry.logs import silenced_logs
from gateway.upstream.headers import Header

_MAX_REQUESTS = 50_000
_NO_LABEL = re.compile("embed|rerank|score|moderations", re.IGNORECASE)
_HEADER = re.compile(r"([A-Za-z0-9_-]+): *([ -~]*)")


def _typed(kind: Kind) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            return kind.parse(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"{text!r} must be {kind.allowed}") from None

    return parse


def _sizes(text: str) -> list[int]:
    return [_typed(whole(2))(size) for size in text.split(",")]


def _path(text: str) -> str:
    if not is_path(text):
        raise argparse.ArgumentTypeError(f"{text!r} must be a path such as /v1/embeddings")
    return text


def _text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError("must be UTF-8") from None
    return text


def _header(text: str) -> Header:
    if not (match := _HEADER.fullmatch(text)):
        raise argparse.ArgumentTypeError("must be 'Name: value', in ASCII")
    return match[1], match[2]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        help="CSV, TSV, JSON or JSON Lines of texts or of requests, or lines of text. - is stdin.",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="Show the number of calls and the first merged one, and send nothing.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON in place of the table.")
    _add_file_flags(parser.add_argument_group("the file").add_argument)
    _add_request_flags(parser.add_argument_group("the requests").add_argument)
    _add_comparison_flags(parser.add_argument_group("the comparison").add_argument)


def _add_file_flags(add: Callable[..., object]) -> None:
    add("--column", metavar="NAME", help="The column or field of the text, if there are several.")
    add("--label-column", metavar="NAME", help="Score each round against the labels in this one.")
    add("--format", choices=FORMATS, help="Default: by the file's name, or else its content.")


def _add_request_flags(add: Callable[..., object]) -> None:
    add("--model", type=_text, help="Needed for texts. In requests, replaces the model.")
    add("--system", type=_text, metavar="TEXT", help="The system prompt for texts.")
    add("--max-tokens", type=_typed(whole(1)), metavar="N", help="The output limit for texts.")
    add("--query", type=_text, metavar="TEXT", help="What texts are reranked or scored against.")
    add("--path", type=_path, help="The route, such as /v1/moderations. Default: by the requests.")
    add(
        "--header",
        type=_header,
        action="append",
        default=[],
        metavar="'NAME: VALUE'",
        help="Send this header too. May be repeated.",
    )
    add(
        "--limit",
        type=_typed(whole(2, _MAX_REQUESTS)),
        default=200,
        metavar="N",
        help="Replay only the first N requests. Default: 200.",
    )


def _add_comparison_flags(add: Callable[..., object]) -> None:
    add(
        "--sizes",
        type=_sizes,
        metavar="N,N",
        help="Items in a merged call. Default: 4,8,16 for composite and 8,32,128 for native.",
    )
    add(
        "--mode",
        choices=("native", "composite"),
        help="How to merge where both are possible. Default: native.",
    )
    add(
        "--concurrency",
        type=_typed(whole(1, 256)),
        default=8,
        metavar="N",
        help="Calls at once. Default: 8.",
    )
    for kind in ("input", "cached", "output"):
        rest = {"input": "", "cached": " Default: as input.", "output": " Needed for chat."}[kind]
        text = f"The price of a million {kind} tokens.{rest}"
        add(f"--price-{kind}", type=_typed(number(0)), metavar="PRICE", help=text)
    add(
        "--tolerance",
        type=_typed(number(0)),
        default=TOLERANCE,
        metavar="X",
        help="How far vectors (relative to their length) or scores may differ. Default: 0.01.",
    )
    add(
        "--margin",
        type=_typed(number(0, 100)),
        default=2.0,
        metavar="POINTS",
        help="Agreement that merging may lose and still be recommended. Default: 2.",
    )


def run(args: argparse.Namespace) -> int:
    """0: compared, whatever the verdict. 1: the upstream answered nothing. 2: bad input."""
    try:
        _compare(args)
    except (InputError, SettingError, UpstreamFailure) as error:
        print(f"batchgate compare: {display.printable(str(error))}", file=sys.stderr)
        return 1 if isinstance(error, UpstreamFailure) else 2
    except KeyboardInterrupt:
        print("batchgate compare: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _compare(args: argparse.Namespace) -> None:
    chosen = _settings(args)
    settings = _gateway_settings(chosen, args.concurrency)
    profile = _profile(settings)
    template = Template(
        *(args.path, args.model, args.system, args.max_tokens, profile),
        *(args.column, args.label_column, args.format, args.query),
    )
    samples, notes = read_samples(args.file, template)
    plan = make_plan(samples[: args.limit], settings, profile, args.sizes, args.mode)
    if args.label_column and _NO_LABEL.search(plan.route.api.path):
        raise InputError(f"--label-column: {plan.path} answers with numbers, not with a label")
    prices = _prices(args, plan)
    facts = display.overview(plan, len(samples), notes)
    if args.dry_run:
        facts |= display.dry_run(plan)
        _show(args, facts, [*display.overview_lines(facts), *display.dry_run_lines(facts)])
        return
    print(*display.overview_lines(facts), sep="\n", file=sys.stderr)
    tallies, schema_refused = asyncio.run(_replay(plan, chosen.upstream_api_key, args))
    rows = make_rows(plan, tallies, prices, args.tolerance, args.label_column or "")
    recommendation = recommend(plan, rows, args.margin)
    facts |= {
        "schema_refused": schema_refused,
        "rounds": list(map(asdict, rows)),
        "recommendation": asdict(recommendation),
    }
    _show(args, facts, display.report_lines(rows, recommendation, schema_refused=schema_refused))


def _settings(args: argparse.Namespace) -> Settings:
    environ = dict(os.environ)
    if args.dry_run and not environ.get(f"{PREFIX}UPSTREAM_URL"):
        # A dry run calls nobody, so it needs no upstream.
        environ[f"{PREFIX}UPSTREAM_URL"] = "http://localhost"
    return load_settings(environ, vars(args))


def _gateway_settings(chosen: Settings, concurrency: int) -> Settings:
    """Those of a gateway that takes every request at once, and sends each batch as it is."""
    return Settings(
        chosen.upstream_url,
        chosen.upstream_kind,
        upstream_timeout_s=chosen.upstream_timeout_s,
        upstream_rpm=chosen.upstream_rpm,
        max_batch_tokens=chosen.max_batch_tokens,
        ignore_fields=chosen.ignore_fields,
        max_in_flight=concurrency,
        adaptive=False,
        max_wait_ms=0,
        queue_timeout_ms=86_400_000,
        max_queued_per_tenant=_MAX_REQUESTS,
    )


def _profile(settings: Settings) -> Profile:
    profile = load_config(settings, {}).upstreams[DEFAULT].profile
    return replace(profile, max_tokens=settings.max_batch_tokens or profile.max_tokens)


def _prices(args: argparse.Namespace, plan: Plan) -> Prices | None:
    if args.price_input is None:
        if args.price_cached is not None or args.price_output is not None:
            raise InputError("--price-input is needed with the other prices")
        return None
    if args.price_output is None and not plan.batcher.idempotent:
        raise InputError("--price-output is needed too: merging changes the output tokens")
    cached = args.price_input if args.price_cached is None else args.price_cached
    return Prices(args.price_input, cached, args.price_output or 0)


def _headers(plan: Plan, key: str | None, extra: Iterable[Header]) -> list[Header]:
    headers = [("Content-Type", "application/json"), ("User-Agent", f"batchgate/{__version__}")]
    headers += plan.route.api.required_headers
    if key:
        headers.append(plan.route.api.key_header(plan.profile, key))
    return list({name.lower(): (name, value) for name, value in (*headers, *extra)}.values())


async def _replay(
    plan: Plan, key: str | None, args: argparse.Namespace
) -> tuple[list[Tally], bool]:
    progress = display.Progress(len(plan.samples) * len(plan.rounds), sys.stderr)
    replay = Replay(plan, _headers(plan, key, args.header), key, progress.advance)
    try:
        # The report says what went wrong with a call.
        with silenced_logs():
            return await replay.run(), replay.schema_refused
    finally:
        progress.clear()


def _show(args: argparse.Namespace, facts: Json, lines: Iterable[str]) -> None:
    text = json.dumps(facts, indent=2) if args.json else "\n".join(lines)
    # A report that has been paid for must not be lost to a console that lacks some character.
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
