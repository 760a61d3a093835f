"""A real Chromium on the page. Whatever it complains of, such as a breach of the page's policy, fails the test."""

import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

from tests.support.needs import missing

PATIENCE_MS = 30_000
_NAMES = ("chromium", "chromium-browser", "google-chrome")


@asynccontextmanager
async def chromium(*flags):
    path = next(filter(None, map(shutil.which, _NAMES)), None) or missing("`chromium` on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=flags)
        try:
            yield browser
        finally:
            await browser.close()


@asynccontextmanager
async def opened(browser, url, **options):
    """The page has `urls`, of all that it has asked for."""
    page = await browser.new_page(**options)
    page.urls, complaints = [], []

    def note(message):
        if message.type == "error" and "Failed to load resource" not in message.text:  # as with any 401
            complaints.append(message.text)

    page.on("console", note)
    page.on("pageerror", lambda error: complaints.append(error.stack or error.message))
    page.on("request", lambda request: page.urls.append(request.url))
    await page.goto(url)
    try:
        yield page
    finally:
        await page.close()
        assert complaints == []


async def sign_in(page, secret):
    await page.get_by_role("button", name="Sign in", exact=True).click()
    await page.get_by_label("Key or admin token").fill(secret)
    await page.keyboard.press("Enter")
