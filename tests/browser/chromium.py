"""Headless Chromium, driven over its DevTools protocol."""

import asyncio
import base64
import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import time

from tests.support.waiting import until

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--hide-scrollbars"),
    *("--remote-debugging-port=0", "--no-proxy-server", "--disable-lcd-text"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


def find_chromium():
    chosen = os.environ.get("TEST_CHROMIUM")
    return next(filter(None, map(shutil.which, [chosen] if chosen else _NAMES)), None)


@contextlib.asynccontextmanager
async def open_tab(http, folder):
    """A new browser, with its profile in `folder`."""
    # Chromium will not start its sandbox as root.
    flags = [*_FLAGS, f"--user-data-dir={folder}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    process = subprocess.Popen(
        [find_chromium(), *flags, "about:blank"], stderr=subprocess.DEVNULL, process_group=0
    )
    try:
        announced = folder / "DevToolsActivePort"
        lines = await until(lambda: announced.exists() and announced.read_text().split(), 60)
        async with http.put(f"http://127.0.0.1:{lines[0]}/json/new?about:blank") as reply:
            target = await reply.json()
        async with http.ws_connect(target["webSocketDebuggerUrl"], max_msg_size=0) as socket:
            tab = Tab(socket, folder.parent)
            listening = asyncio.create_task(tab.listen())
            try:
                for domain in ("Page", "Runtime", "Log", "Network"):
                    await tab.ask(f"{domain}.enable")
                yield tab
            finally:
                listening.cancel()
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Tab:
    def __init__(self, socket, folder):
        self._socket, self._ids, self._asked = socket, itertools.count(), {}
        self._folder, self._password = folder, None
        # How often the browser would have asked for a password.
        self.prompts = 0
        # Every URL that the page asked for, and its exceptions and console output.
        self.requested, self.complaints = [], []

    async def listen(self):
        async for frame in self._socket:
            match json.loads(frame.data):
                case {"id": number} as answer:
                    if pending := self._asked.pop(number, None):
                        pending.set_result(answer)
                case {"method": "Fetch.requestPaused", "params": params}:
                    await self._tell("Fetch.continueRequest", requestId=params["requestId"])
                case {"method": "Fetch.authRequired", "params": params}:
                    await self._answer_prompt(params["requestId"])
                case {"method": "Network.requestWillBeSent", "params": params}:
                    self.requested.append(params["request"]["url"])
                case {
                    "method": "Runtime.exceptionThrown"
                    | "Runtime.consoleAPICalled"
                    | "Log.entryAdded",
                    "params": params,
                }:
                    self.complaints.append(params)

    async def _tell(self, method, **params):
        await self._socket.send_json({"id": next(self._ids), "method": method, "params": params})

    async def type_password(self, password):
        """At the browser's next prompt. Any later one is cancelled."""
        self._password = password
        await self.ask("Fetch.enable", handleAuthRequests=True)

    async def _answer_prompt(self, request_id):
        answer = {"response": "CancelAuth"}
        if self._password:
            answer = {"response": "ProvideCredentials", "username": "a", "password": self._password}
        self.prompts, self._password = self.prompts + 1, None
        await self._tell(
            "Fetch.continueWithAuth", requestId=request_id, authChallengeResponse=answer
        )

    async def ask(self, method, **params):
        number = next(self._ids)
        pending = self._asked[number] = asyncio.get_running_loop().create_future()
        await self._socket.send_json({"id": number, "method": method, "params": params})
        answer = await asyncio.wait_for(pending, 60)
        assert "error" not in answer, answer
        return answer["result"]

    async def value(self, expression):
        done = await self.ask("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in done, done
        return done["result"].get("value")

    async def text(self, selector):
        """What a reader sees there: "" if it is hidden or absent."""
        found = f"document.querySelector({json.dumps(selector)})"
        return await self.value(f"{found}?.checkVisibility() ? {found}.innerText : ''")

    async def count(self, selector):
        return await self.value(f"document.querySelectorAll({json.dumps(selector)}).length")

    async def texts(self, selector):
        found = f"document.querySelectorAll({json.dumps(selector)})"
        return await self.value(f"[...{found}].map((node) => node.innerText)")

    async def shows(self, selector, words, timeout_s=30):
        """Returns all of the text there."""
        deadline_s = time.monotonic() + timeout_s
        while words not in (text := await self.text(selector)) and time.monotonic() < deadline_s:
            await asyncio.sleep(0.1)
        assert words in text
        return text

    async def box(self, selector):
        """Its place in the window."""
        found = f"document.querySelector({json.dumps(selector)})"
        return await self.value(f"{found}.getBoundingClientRect().toJSON()")

    async def point_at(self, selector, *, click=False):
        found = f"document.querySelector({json.dumps(selector)})"
        await self.value(f"{found}.scrollIntoView({{block: 'center'}})")
        box = await self.box(selector)
        at = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        await self.ask("Input.dispatchMouseEvent", type="mouseMoved", **at)
        for kind in ("mousePressed", "mouseReleased") if click else ():
            await self.ask("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **at)

    async def refreshed(self):
        """Returns when the page has been filled again from /stats."""
        seen = len(self.requested)
        await until(lambda: len(self.requested) >= seen + 2, timeout_s=30)

    async def visit(self, url):
        await self.ask("Page.navigate", url=url)

    async def emulate(self, width, scheme="light", height=900):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        await self.ask("Emulation.setDeviceMetricsOverride", **size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        await self.ask("Emulation.setEmulatedMedia", features=features)

    async def keep_picture(self, name):
        """In the test's temporary folder, for people to look at."""
        (self._folder / f"{name}.png").write_bytes(await self.picture())

    async def picture(self):
        """A PNG of the whole page."""
        clip = await self.value(
            "({x: 0, y: 0, scale: 1, width: innerWidth, height: document.body.offsetHeight})"
        )
        taken = await self.ask("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        return base64.b64decode(taken["data"])
