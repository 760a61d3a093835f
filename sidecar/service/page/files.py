"""The page's own files, and the headers that keep other sites away from it."""

import asyncio
from functools import cache
from pathlib import Path

from aiohttp import web

from sidecar.protocol.text import digest

_FOLDER = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# Trusted types make the browser refuse any text as markup, whatever a script may try.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
GUARDING_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


async def serve_file(http: web.Request) -> web.Response:
    name = http.match_info.get("name", "index.html")
    text = (await asyncio.to_thread(_files)).get(name)
    if text is None:
        raise web.HTTPNotFound(headers=GUARDING_HEADERS)
    tag = f'"{digest(text)[:16]}"'
    headers = GUARDING_HEADERS | {"ETag": tag, "Cache-Control": "no-cache"}  # so an upgrade never mixes two releases
    if http.headers.get("If-None-Match") == tag:
        return web.Response(status=304, headers=headers)
    return web.Response(text=text, content_type=_TYPES[Path(name).suffix], headers=headers)


@cache
def _files() -> dict[str, str]:
    return {path.name: path.read_text("utf-8") for path in _FOLDER.iterdir() if path.suffix in _TYPES}
