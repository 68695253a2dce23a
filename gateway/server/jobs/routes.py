"""Which requests the job engine answers. Any other goes to the pipeline, as without jobs."""

from collections.abc import Collection
from urllib.parse import unquote

from aiohttp import web

from gateway.config.file import DEFAULT
from gateway.errors import Code, GatewayError
from gateway.jobs import placement
from gateway.jobs.engine import Engine
from gateway.jobs.store import batches, files, provider_batches
from gateway.pipeline.request import Request
from gateway.pipeline.response import Response
from gateway.server.bodies import Body
from gateway.server.job_heads import Deferral, JobsHead, StorageRoute
from gateway.server.jobs import batch_api, deferral, file_api
from gateway.server.jobs.spool import SpoolSpace
from gateway.server.jobs.uploads import Upload

_OWN_PURPOSES = ("", "batch", "batch_output")
_IN_DOUBT = "The gateway cannot yet tell whether this batch is one of its own. Try again shortly."


class JobRoutes:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._worker, self._store = engine, engine.worker, engine.store
        self._spool_space = SpoolSpace(engine.store.folder)

    async def answer(self, http: web.BaseRequest, request: Request, body: Body) -> Response:
        """Raises GatewayError."""
        head, response = request.head, None
        if isinstance(head, JobsHead):
            if head.storage:
                response = await self._serve(http, request, head, head.storage)
            elif head.deferral is not Deferral.NONE:
                response = await deferral.answer(self._engine, http, request, head, body)
            if head.named_ids and response is None:
                # In this order, so that a batch which gets its id in between is caught.
                await self._hide_unnamed_batches(head)
                await self._hide_own_work(head.named_ids)
        return response or await self._worker.pipeline.submit(request)

    async def _serve(
        self, http: web.BaseRequest, request: Request, head: JobsHead, route: StorageRoute
    ) -> Response | None:
        """None for what belongs to the upstream."""
        if route.id.startswith((files.ID_PREFIX, batches.ID_PREFIX)):
            self._refuse_web_page(head)
            return await self._serve_one(head, route)
        if route.id:
            return None
        # Anthropic has an API of its own at /v1/files.
        is_anthropics = route.collection == "files" and head.header("anthropic-version")
        if is_anthropics and (http.method != "GET" or not self._may_list_own_files(http)):
            return None
        match http.method, route.collection:
            case "GET", "files" if _asks_for_batch_files(http):
                self._refuse_web_page(head)
                return await file_api.page(self._store, head.owner, http.query)
            case "GET", "batches":
                self._refuse_web_page(head)
                return await batch_api.page(self._store, head.owner, http.query)
            case "POST", "files" if request.upload and "Content-Encoding" not in http.headers:
                return await self._upload(http, request, head)
            case "POST", "batches":
                return await self._create(request, head, route)
        return None

    async def _serve_one(self, head: JobsHead, route: StorageRoute) -> Response:
        store, owner = self._store, head.owner
        match head.method, route.collection, route.action:
            case "GET", "files", "":
                return await file_api.retrieve(store, owner, route.id)
            case "GET", "files", "content":
                return await file_api.content(store, owner, route.id)
            case "DELETE", "files", "":
                return await file_api.delete(store, owner, route.id)
            case "GET", "batches", "":
                return await batch_api.retrieve(store, owner, route.id)
            case "POST", "batches", "cancel":
                return await batch_api.cancel(self._worker, owner, route.id)
        raise GatewayError(Code.not_found, "The Files and Batches API has no such route.")

    async def _upload(self, http: web.BaseRequest, request: Request, head: JobsHead) -> Response:
        with self._spool_space.spool(head.owner.tenant) as spool:
            upload = Upload(request, spool)
            if await upload.find_purpose() != "batch":
                return await self._worker.pipeline.submit(request)
            self._refuse_web_page(head)
            file = await upload.store(self._store, head.owner, http.content_length or 0)
        return file_api.respond_with(file)

    async def _create(
        self, request: Request, head: JobsHead, route: StorageRoute
    ) -> Response | None:
        await request.take_turn()
        fields = batch_api.read_order(request.body)
        if type(file_id := fields.get("input_file_id")) is not str:
            return None
        if not file_id.startswith(files.ID_PREFIX):
            await self._hide_own_work([file_id])
            return None
        self._refuse_web_page(head)
        return await batch_api.create(self._worker, head, route.prefix, fields)

    def _refuse_web_page(self, head: JobsHead) -> None:
        """Without tenant keys, the refusal is that of a request with an Origin."""
        config = self._worker.config
        holds_key = any(upstream.holds_key for upstream in config.upstreams.values())
        if head.held_key_refusal and holds_key and not config.has_keys:
            raise GatewayError(Code.not_allowed, head.held_key_refusal)

    def _may_list_own_files(self, http: web.BaseRequest) -> bool:
        """Whether the upstream's list could name a result file that no poll has shown yet."""
        upstreams = self._worker.config.upstreams
        first = upstreams[self._worker.pipeline.router.claimant("") or DEFAULT]
        # A body could name a model, and so any upstream.
        names = upstreams if http.body_exists else filter(None, (first.name, first.fallback))
        return any(upstreams[name].resolved_batch_api == "openai" for name in names)

    async def _hide_unnamed_batches(self, head: JobsHead) -> None:
        """Anthropic's list is forwarded, and shows a batch whose id a lost reply has withheld."""
        if (
            "/messages/batches" in unquote(head.path).lower()
            and self._may_have_own_work
            and await self._store.read(provider_batches.is_any_in_doubt, "anthropic")
        ):
            raise GatewayError(Code.store_unavailable, _IN_DOUBT)

    @property
    def _may_have_own_work(self) -> bool:
        has_batches = bool(self._engine.overview.provider_batches)
        return has_batches or placement.uses_providers(self._worker.config)

    async def _hide_own_work(self, ids: Collection[str]) -> None:
        """What the gateway has put at a provider may hold any tenant's prompts."""
        if not self._may_have_own_work:
            return
        known = await self._store.read(provider_batches.known_among, ids)
        if known:
            raise GatewayError(Code.not_found, "No such file or batch.")


def _asks_for_batch_files(http: web.BaseRequest) -> bool:
    """Servers differ on which of several purposes counts."""
    return any(each.strip().lower() in _OWN_PURPOSES for each in http.query.getall("purpose", [""]))
