"""python -m loadtest.simulated PORT ['{"call_ms": 100}']"""

import argparse
import asyncio
import gc
import json
from dataclasses import asdict

import uvloop

from loadtest.client import HOST
from loadtest.simulated.behaviour import Behaviour
from loadtest.simulated.server import Exchange, Upstream


async def serve(port: int, behaviour: Behaviour) -> None:
    upstream = Upstream(behaviour)
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Exchange(upstream), HOST, port, backlog=4096)
    gc.freeze()
    await server.serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(description="A simulated LLM API on loopback.")
    parser.add_argument("port", type=int)
    defaults = json.dumps(asdict(Behaviour()))
    parser.add_argument(
        "behaviour", nargs="?", default="{}", help=f"JSON that changes any of {defaults}"
    )
    options = parser.parse_args()
    try:
        behaviour = Behaviour(**json.loads(options.behaviour))
    except (TypeError, ValueError) as error:
        parser.error(f"behaviour: {error}")
    uvloop.run(serve(options.port, behaviour))


if __name__ == "__main__":
    main()
