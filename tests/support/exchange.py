"""An HTTP client for the soaks, which can leave, stall or withhold a body at any point."""

import asyncio
import json

import h11

from tests.support.serving import KEY, NAME


class Exchange:
    """One request on its own connection. A broken reply raises h11's or the socket's error."""

    def __init__(self, port, path, body, key=KEY, withheld=0):
        self.port = port
        body = body if isinstance(body, bytes) else json.dumps({"model": NAME, **body}).encode()
        headers = {"Host": "soak", "Authorization": f"Bearer {key}"}
        headers["Content-Length"] = str(len(body) + withheld)
        self.parser = h11.Connection(h11.CLIENT)
        head = h11.Request(method="POST", target=path, headers=list(headers.items()))
        self.request = self.parser.send(head) + body

    async def __aenter__(self):
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", self.port, limit=4096)
        self.writer.write(self.request)
        return self

    async def __aexit__(self, *_):
        self.writer.transport.abort()

    async def next_event(self, pause=0):
        while (event := self.parser.next_event()) is h11.NEED_DATA:
            await asyncio.sleep(pause)
            self.parser.receive_data(await self.reader.read(65_536))
        return event

    async def status(self):
        return (await self.next_event()).status_code

    async def body(self, pause=0):
        pieces = []
        while isinstance(event := await self.next_event(pause), h11.Data):
            pieces.append(event.data)
        return b"".join(pieces).decode()
