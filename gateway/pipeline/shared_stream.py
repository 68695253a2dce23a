"""Reading a merged stream into its members' pipes."""

from gateway.apis.usage import UsageReader
from gateway.batching.base import MergedCall, StreamChunk
from gateway.config.profiles import Profile
from gateway.pipeline.call import Call, Result
from gateway.upstream.client import UpstreamResponse
from gateway.upstream.headers import for_rebuilt_body


async def demultiplex(
    call: Call, merged: MergedCall, source: UpstreamResponse, profile: Profile, result: Result
) -> None:
    demux, pipes = merged.demux(), call.pipes
    reader = UsageReader(call.target.api.usage, source.headers)
    headers = for_rebuilt_body(source.relayed_headers)

    def write(chunks: list[StreamChunk]) -> None:
        for member, data, last in chunks:
            pipes[member].write(headers, data, last=last)

    try:
        while chunk := await source.read():
            reader.feed(chunk)
            write(demux.feed(chunk))
            # With every stream ended there is only the usage left to read. But the upstream
            # should not go on writing for callers who have gone.
            if any(pipe.abandoned for pipe in pipes) and all(pipe.ended for pipe in pipes):
                return
        write(demux.end())
    finally:
        for pipe in pipes:
            if pipe.opened:
                pipe.abort()
    result.accepted, result.total = True, None if profile.choice_usage else reader.finish()
