"""Composite prompts on a simulated chat model: where they lose, where they pay, when they break."""

import asyncio
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from loadtest.bench.row import Result, RunLength, at_least, at_most
from loadtest.command import Figure
from loadtest.load import caller_pool, open_loop
from loadtest.processes import Gateway
from loadtest.questions import Question, Workload, chat, endless
from loadtest.rig import Rig, Simulated
from loadtest.simulated.answers import CHARS_PER_TOKEN
from loadtest.simulated.behaviour import Behaviour

CHAT_MODEL = Behaviour(
    call_ms=20, prefill_ms_per_token=0.05, decode_ms_per_token=10, track_items=True
)
SHARED_PROMPT = "Sort the message under one label. ".ljust(1000 * CHARS_PER_TOKEN, "x")
RULES = " ".join(f"Rule {n}: weigh point {n}." for n in range(200))
TEMPLATE = RULES[: 1000 * CHARS_PER_TOKEN - 11] + "\n\nMessage: "
# Example prices, relative to an input token.
OUTPUT_PRICE = 4.0
CACHED_PRICE = 0.1


class Usage(NamedTuple):
    served_per_s: float
    counts: Counter[str]

    def per_request(self, name: str) -> float:
        # Requests as the upstream met them, so that both counts cover the same calls.
        return self.counts[name] / (self.counts["items"] - self.counts["repeated_items"])

    def cost(self, cached_price: float) -> float:
        prompt = self.per_request("prompt_tokens")
        saved = (1 - cached_price) * self.per_request("cached_tokens")
        return prompt - saved + OUTPUT_PRICE * self.per_request("output_tokens")


def _labels() -> Workload:
    return endless(chat, system=SHARED_PROMPT, max_tokens=4)


def _in_template(text: str) -> Question:
    return chat(TEMPLATE + text, system="", max_tokens=4)


def _fewer_prompt_tokens(merged: Usage, unmerged: Usage) -> Figure:
    prompt, off_prompt = merged.per_request("prompt_tokens"), unmerged.per_request("prompt_tokens")
    return Figure(
        "prompt tokens a request",
        f"{1 - prompt / off_prompt:.0%} fewer ({prompt:.0f} and {off_prompt:.0f})",
        "at least 80% fewer",
        prompt <= 0.2 * off_prompt,
    )


async def _steady_usage(
    upstream: Simulated,
    gateway: Gateway,
    workload: Workload,
    callers: int,
    settle_s: float,
    duration_s: float,
) -> Usage:
    async with caller_pool([gateway.port], workload, callers, ramp_s=0.2) as load:
        await asyncio.sleep(settle_s)
        before = await upstream.counts()
        tally = (await load.watch(duration_s)).all_served()
        return Usage(tally.served_per_s, await upstream.counts() - before)


async def long_answers(rig: Rig, length: RunLength) -> Result:
    """Five 200-token answers from a simulated model that writes a token in 10 ms"""
    upstream = await rig.simulated(replace(CHAT_MODEL, answer_words=100))
    workload = endless(chat, words=100, max_tokens=256)
    # A fixed wait, or the first of the five would leave alone.
    always = await rig.gateway(upstream, COMPOSITE="always", ADAPTIVE="false", MAX_WAIT_MS=50)
    auto = await rig.gateway(upstream, COMPOSITE="auto")

    async def five_s(port: int) -> float:
        return (await open_loop(port, workload, [0.0] * 5)).all_served().elapsed_s

    side_s = auto_s = 0.0
    # A second round, because by then `auto` has seen how long the answers are.
    for _ in length.rounds(2):
        side_s += await five_s(upstream.port) / len(length.rounds(2))
        auto_s += await five_s(auto.port) / len(length.rounds(2))
    always_s = await five_s(always.port)
    return Result(
        [
            Figure(
                "always",
                f"{always_s / side_s:.2f} times side by side ({always_s:.2f} and {side_s:.2f} s)",
                "about 5: from 4.5 to 5.5",
                4.5 <= always_s / side_s <= 5.5,
            ),
            at_most("auto", auto_s / side_s, 1.05, f"times side by side ({auto_s:.2f} s)"),
        ]
    )


async def short_answers(rig: Rig, length: RunLength) -> Result:
    """One-word answers under a 1,000-token prompt; 128 callers; simulated cap of 5 calls/s"""
    usages = []
    for mode in ("off", "auto"):
        upstream = await rig.simulated(replace(CHAT_MODEL, calls_per_s=5))
        gateway = await rig.gateway(upstream, COMPOSITE=mode, UPSTREAM_RPM=300)
        usages.append(
            await _steady_usage(upstream, gateway, _labels(), 128, 2.5, max(4, length.seconds(8)))
        )
    off, auto = usages
    output, off_output = auto.per_request("output_tokens"), off.per_request("output_tokens")
    rates = f"times unmerged ({auto.served_per_s:.1f} and {off.served_per_s:.1f} requests/s)"
    return Result(
        [
            at_least("throughput", auto.served_per_s / off.served_per_s, 10, rates),
            _fewer_prompt_tokens(auto, off),
            Figure("output tokens a request", f"{output:.1f}, and {off_output:.1f} unmerged"),
            *(
                Figure(
                    f"net cost, output at {OUTPUT_PRICE:g} times the input price, {discount}",
                    f"{auto.cost(price) / off.cost(price):.0%} of unmerged",
                )
                for discount, price in (
                    ("no cache discount", 1.0),
                    (f"cached input at {CACHED_PRICE:g} times", CACHED_PRICE),
                )
            ),
        ]
    )


async def template(rig: Rig, length: RunLength) -> Result:
    """A 1,000-token template in one user message; `auto`; 128 callers; simulated, with no cap"""
    usages = []
    for mode in ("off", "auto"):
        upstream = await rig.simulated(CHAT_MODEL)
        gateway = await rig.gateway(upstream, COMPOSITE=mode)
        workload = endless(_in_template)
        usages.append(await _steady_usage(upstream, gateway, workload, 128, 2, length.seconds(5)))
    off, auto = usages
    rates = f"{auto.served_per_s:.0f}, and {off.served_per_s:.0f} unmerged"
    return Result(
        [
            _fewer_prompt_tokens(auto, off),
            Figure("requests a call", f"{1 / auto.per_request('calls'):.1f}"),
            Figure("requests/s", rates),
        ]
    )


async def garbled(rig: Rig, length: RunLength) -> Result:
    """`auto` on a simulated model that garbles 80% of composite replies; 32 callers"""
    upstream = await rig.simulated(replace(CHAT_MODEL, garbled_share=0.8))
    gateway = await rig.gateway(upstream, COMPOSITE="auto")
    usage = await _steady_usage(upstream, gateway, _labels(), 32, 4, length.seconds(9))
    total = (await upstream.counts())["garbled"]
    return Result(
        [
            at_most("upstream calls after 4 s", usage.per_request("calls"), 1.1, "a request"),
            Figure(
                "garbled replies",
                f"{total}, of which {usage.counts['garbled']} after 4 s",
                "some, or the run shows nothing",
                total > 0,
            ),
        ]
    )
