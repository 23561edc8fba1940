"""Usage: floor.py URL STREAMS ROUNDS TOKENS. The least that a Python client can cost: it only reads the sockets."""

import asyncio
import json
import resource
import sys
from typing import cast
from urllib.parse import urlsplit

import uvloop

URL = urlsplit(sys.argv[1])
STREAMS, ROUNDS, TOKENS = map(int, sys.argv[2:])
BODY = json.dumps({"messages": [{"role": "user", "content": "word " * 128}], "max_tokens": TOKENS}).encode()
REQUEST = b"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(BODY), BODY)
LAST_CHUNK = b"\r\n0\r\n\r\n"
TIME_LIMIT_S = 600  # it notices no failure, so it must not wait for ever
SPARE_DESCRIPTORS = 256


class Stream(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.left = ROUNDS
        self.done = asyncio.Event()

    def send(self) -> None:
        self.left -= 1
        self.transport.write(REQUEST)

    def data_received(self, data: bytes) -> None:
        if not data.endswith(LAST_CHUNK):
            return
        if self.left:
            self.send()
        else:
            self.done.set()


async def main() -> None:
    loop = asyncio.get_running_loop()
    streams = []
    for _ in range(STREAMS):
        _, stream = await loop.create_connection(Stream, str(URL.hostname), URL.port or 80)
        streams.append(stream)
    for stream in streams:
        stream.send()
    async with asyncio.timeout(TIME_LIMIT_S):
        for stream in streams:
            await stream.done.wait()


_, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (STREAMS + SPARE_DESCRIPTORS, hard_limit))
uvloop.run(main())
