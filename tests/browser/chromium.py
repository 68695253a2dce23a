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
            tab = Tab(socket)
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
    def __init__(self, socket):
        self._socket, self._ids, self._asked = socket, itertools.count(), {}
        # Every URL that the page asked for, and its exceptions and console output.
        self.requested, self.complaints = [], []

    async def listen(self):
        async for frame in self._socket:
            match json.loads(frame.data):
                case {"id": number} as answer:
                    self._asked.pop(number).set_result(answer)
                case {"method": "Network.requestWillBeSent", "params": params}:
                    self.requested.append(params["request"]["url"])
                case {
                    "method": "Runtime.exceptionThrown"
                    | "Runtime.consoleAPICalled"
                    | "Log.entryAdded",
                    "params": params,
                }:
                    self.complaints.append(params)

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

    async def shows(self, selector, words):
        async def is_there():
            await asyncio.sleep(0.05)
            return words in await self.text(selector)

        await until(is_there, timeout_s=30)

    async def visit(self, url):
        await self.ask("Page.navigate", url=url)

    async def emulate(self, width, scheme="light", height=900):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        await self.ask("Emulation.setDeviceMetricsOverride", **size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        await self.ask("Emulation.setEmulatedMedia", features=features)

    async def picture(self):
        """A PNG of the whole page."""
        clip = await self.value(
            "({x: 0, y: 0, scale: 1, width: innerWidth, height: document.body.offsetHeight})"
        )
        taken = await self.ask("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        return base64.b64decode(taken["data"])
