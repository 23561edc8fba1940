"""Usage: relay.py HOST PORT. Lets another network namespace reach the simulator, which binds only loopback."""

import asyncio
import sys
from contextlib import suppress

HOST, PORT, LIFETIME_S = sys.argv[1], int(sys.argv[2]), 300


async def copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
    writer.close()


async def relay(reader, writer):
    print(writer.get_extra_info("peername")[0], flush=True)
    server_reader, server_writer = await asyncio.open_connection("127.0.0.1", PORT)
    await asyncio.gather(copy(reader, server_writer), copy(server_reader, writer))


async def main():
    await asyncio.start_server(relay, HOST, PORT)
    await asyncio.sleep(LIFETIME_S)


asyncio.run(main())
