"""HTTP with nothing normalised on the way out and nothing skipped on the way back."""

import asyncio
from typing import NamedTuple
from urllib.parse import urlsplit


class Answer(NamedTuple):
    status: int
    headers: dict[str, str]  # under lower-case names
    body: bytes


async def send(url, method, target, body=b"", headers=None, version="1.1"):
    """The connection's reader and writer, once the request is on its way."""
    address = urlsplit(url)
    fields = {"Host": address.netloc, "Connection": "close", "Content-Length": len(body), **(headers or {})}
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    writer.write(f"{method} {target} HTTP/{version}\r\n{head}\r\n".encode() + body)
    return reader, writer


async def read_head(reader):
    """The next status, interim or final, and its headers."""
    status_line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    headers = {}
    for name, _, value in (line.partition(": ") for line in lines):
        headers[name.lower()] = f"{headers[name.lower()]}, {value}" if name.lower() in headers else value
    return int(status_line.split()[1]), headers


async def read_chunks(reader):
    chunks = []
    while size := int(await reader.readline(), 16):
        chunks.append((await reader.readexactly(size + 2))[:-2])
    return chunks


async def exchange(*request, **options):
    reader, writer = await send(*request, **options)
    try:
        status, headers = await read_head(reader)
        if "transfer-encoding" not in headers:
            return Answer(status, headers, await reader.read())
        return Answer(status, headers, b"".join(await read_chunks(reader)))
    finally:
        writer.close()
