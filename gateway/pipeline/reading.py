"""Reading an upstream's response into memory, as far as the budget has room for it."""

from gateway.pipeline.budget import FINISHING, OPTIONAL, REQUEST, RESPONSE, Claim
from gateway.pipeline.call import Call
from gateway.pipeline.request import Request
from gateway.pipeline.streams import SOCKET_BYTES
from gateway.upstream.client import UpstreamResponse

# A response up to this size never waits for room.
SMALL_RESPONSE_BYTES = 2**16
_STEP_BYTES = 2**20


def claim_for(call: Call) -> Claim | None:
    """A shared call counts for the tenant that holds least, so that none waits for another's."""
    claims = [each.claim for each in call.requests if isinstance(each, Request) and each.claim]
    if not claims:
        return None
    return min(claims, key=lambda each: each.budget.by_tenant.get(each.tenant, 0)).another()


def announced_bytes(source: UpstreamResponse) -> int:
    length = source.headers.get("Content-Length", "")
    return int(length) if length.isdecimal() else 0


async def read_body(
    call: Call, source: UpstreamResponse, max_bytes: int, wait_ms: float
) -> tuple[bytes, bool, Claim | None]:
    """What was read, whether that is all, and its claim. With no wait it takes only spare room."""
    announced, chunks, size = announced_bytes(source), list[bytes](), 0
    if announced > max_bytes:
        return b"", False, None
    claim, room = None, SMALL_RESPONSE_BYTES
    try:
        while size <= max_bytes:
            if max(size, announced) > room:
                more = (announced if size <= announced else size + _STEP_BYTES) - room
                claim = claim or claim_for(call)
                if claim and not await _grow(call, claim, more, wait_ms):
                    break
                room += more
            if not (chunk := await source.read()):
                if claim:
                    claim.resize(size)
                return b"".join(chunks), True, claim
            chunks.append(chunk)
            size += len(chunk)
        return b"".join(chunks), False, claim
    finally:
        if claim and claim.budget.finishing is claim:
            claim.budget.finishing = None


async def _grow(call: Call, claim: Claim, size: int, wait_ms: float) -> bool:
    if not wait_ms:
        return claim.take(size, OPTIONAL)
    # A merged call that has read nothing can still be left for calls of one, which are relayed.
    budget, must_finish = claim.budget, not call.merged or claim.size > 0
    # Responses that will be held for order must leave room for the rest of their session.
    is_ordered = all(isinstance(each, Request) and each.ordered for each in call.requests)
    ceiling = REQUEST if is_ordered else RESPONSE

    def attempt() -> bool:
        if claim.take(size, ceiling):
            return True
        if must_finish and budget.finishing in (None, claim) and claim.take(size, FINISHING):
            budget.finishing = claim
            return True
        return False

    def is_over_share() -> bool:
        return not claim.fits(size, ceiling._replace(total=float("inf")))

    unread = claim.another(SOCKET_BYTES)
    try:
        return await budget.wait(claim.tenant, attempt, is_over_share, wait_ms)
    finally:
        unread.release()
