"""One end of a connection, written against the first release and never changed to suit a later one.

It takes an order on each line of its input, as [name, arguments...], and prints the answer as JSON.
"""

import asyncio
import json
import random
import sys

import rdmad

SIZES = [0, 1, 64, 5000, 70_000, 900_000]
WINDOW_BYTES = 600_000


def numbered(number):
    return random.Random(number).randbytes(SIZES[number % len(SIZES)])


class Peer:
    def __init__(self):
        self.sent = self.received = 0

    async def listen(self, options):
        self.listener = await rdmad.listen("127.0.0.1", 0, **options)
        return self.listener.port

    async def accept(self):
        async with self.listener:
            self.connection = await self.listener.accept()
        return await self.grant()

    async def connect(self, port, options):
        self.connection = await rdmad.connect("127.0.0.1", port, **options)
        return await self.grant()

    async def grant(self):
        return self.connection.grant.model_dump()

    async def send(self, count):
        for _ in range(count):
            await self.connection.send(numbered(self.sent))
            self.sent += 1

    async def receive(self, count):
        for _ in range(count):
            assert await self.connection.recv() == numbered(self.received)
            self.received += 1

    async def trade(self, count):
        await asyncio.gather(self.send(count), self.receive(count))
        return self.received

    async def receive_rest(self):
        async for message in self.connection:
            assert message == numbered(self.received)
            self.received += 1
        return self.received

    async def expose(self):
        self.buffer = bytearray(WINDOW_BYTES)
        self.registration = await rdmad.register(self.buffer)
        self.window = await self.connection.expose(self.buffer, writable=True)
        return self.window.token.hex()

    async def fill(self, token, value):
        """Gives the value that the window held before."""
        (before,) = set(await self.connection.read(bytes.fromhex(token)))
        await self.connection.write(bytes.fromhex(token), bytes([value]) * WINDOW_BYTES)
        return before

    async def exposed(self):
        return sorted(set(self.buffer))

    async def call(self, method):
        await getattr(self.connection, method)()

    async def close(self):
        await self.connection.close()


async def main():
    peer = Peer()
    while line := await asyncio.to_thread(sys.stdin.readline):
        name, *arguments = json.loads(line)
        try:
            answer = {"result": await getattr(peer, name)(*arguments)}
        except (rdmad.Error, EOFError) as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
