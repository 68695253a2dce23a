"""What Redis spends on a request that no other accompanies, as most of a quiet sidecar's are."""

from loadtest.bench.overhead import Cost, compare_costs, watch_cost
from loadtest.bench.row import Result, RunLength
from loadtest.load import caller_pool
from loadtest.processes import Server
from loadtest.questions import Workload, chat, embedding, endless
from loadtest.rig import Rig
from loadtest.simulated.behaviour import Behaviour

# Never reached, but every request has to ask.
UPSTREAM_RPM = 60_000


async def _lone_cost(port: int, workload: Workload, measured: Server, duration_s: float) -> Cost:
    async with caller_pool([port], workload, 1) as caller:
        return await watch_cost(caller, [measured], duration_s)


async def redis_lone(rig: Rig, length: RunLength) -> Result:
    """Redis's CPU for a lone request under a limit: one caller, simulated upstream of 20 ms"""
    upstream, redis = await rig.simulated(Behaviour(call_ms=20)), await rig.redis()
    bare = await rig.bare_proxy(upstream)
    gateway = await rig.gateway(upstream, redis, UPSTREAM_RPM=UPSTREAM_RPM)
    figures, duration_s = [], length.seconds(4)
    for name, workload in (("embeddings", endless(embedding)), ("chat", endless(chat))):
        ours, theirs = [], []
        for _ in length.rounds(5):
            ours.append(await _lone_cost(gateway.port, workload, redis, duration_s))
            theirs.append(await _lone_cost(bare.port, workload, bare, duration_s))
        figures.append(compare_costs(name, ours, theirs, 0.5, "bare proxies")[0])
    return Result(figures)
