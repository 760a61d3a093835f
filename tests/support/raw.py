"""HTTP by hand, for what no client library would send."""

import asyncio
import json


def request(body=b"", path="/api/chat", method="POST", version="1.1", length=None, **headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    fields = {"Host": "localhost", "Content-Length": len(body) if length is None else length}
    fields |= {name.replace("_", "-"): value for name, value in headers.items()}
    lines = [
        f"{method} {path} HTTP/{version}",
        *(f"{name}: {value}" for name, value in fields.items() if value is not None),
    ]
    return "\r\n".join(lines).encode(errors="surrogateescape") + b"\r\n\r\n" + body


async def send(sidecar, data):
    """Returns (reader, writer), with the connection still open."""
    reader, writer = await asyncio.open_connection("127.0.0.1", sidecar.port)
    writer.write(data)
    await writer.drain()
    return reader, writer


async def exchange(sidecar, *arguments, **options):
    """Everything that comes back, until the connection closes."""
    reader, writer = await send(sidecar, request(*arguments, **{"Connection": "close"} | options))
    try:
        return await asyncio.wait_for(reader.read(), 30)
    finally:
        writer.close()
