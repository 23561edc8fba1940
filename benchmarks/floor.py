"""Usage: floor.py URL STREAMS ROUNDS TOKENS. The least that a Python client can cost: it only reads the sockets."""

import asyncio
import json
import resource
import sys
from typing import cast
from urllib.parse import urlsplit

import uvloop

URL, (STREAMS, ROUNDS, TOKENS) = urlsplit(sys.argv[1]), map(int, sys.argv[2:])
BODY = json.dumps({"messages": [{"role": "user", "content": "word " * 128}], "max_tokens": TOKENS}).encode()
REQUEST = b"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(BODY), BODY)


class Stream(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport, self.left, self.done = cast(asyncio.Transport, transport), ROUNDS, asyncio.Event()

    def send(self) -> None:
        self.left -= 1
        self.transport.write(REQUEST)

    def data_received(self, data: bytes) -> None:
        if data.endswith(b"\r\n0\r\n\r\n"):
            self.send() if self.left else self.done.set()


async def main() -> None:
    loop = asyncio.get_running_loop()
    streams = [(await loop.create_connection(Stream, str(URL.hostname), URL.port or 80))[1] for _ in range(STREAMS)]
    for stream in streams:
        stream.send()
    async with asyncio.timeout(600):
        for stream in streams:
            await stream.done.wait()


resource.setrlimit(resource.RLIMIT_NOFILE, (STREAMS + 256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
uvloop.run(main())
