"""The page in a real Chromium, in front of the simulated GPU."""

import asyncio
import re
from urllib.parse import quote

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from playwright.async_api import expect

from sidecar.service.admin import urls
from tests.support.browser import chromium, opened, sign_in
from tests.support.process import bearer, chat, key_entry, until, user
from tests.support.reverse_proxy import reverse_proxy

CONFIG = "queue: {slots: 1}\nserver: {trustedProxies: [127.0.0.1]}\nrateLimiting: {global: {requestsPerDay: 900}}"
ELSEWHERE = {"X-Forwarded-For": "10.0.0.9"}
NAMES = ('<img src=x onerror="alert(1)">', "</bdi><script>alert(2)</script>", "*", "a&for=1s#", "W" * 64, "张伟", "שרה")


@pytest.fixture
async def browser():
    async with chromium() as started:
        yield started


def token_of(sidecar):
    return sidecar.admin["Authorization"].split()[1]


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def waiting_count(page):
    return int(await page.locator("#now dd").last.inner_text())


async def tab_to(page, name):
    for _ in range(60):
        await page.keyboard.press("Tab")
        if await page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent") == name:
            return
    raise AssertionError(f"the keyboard does not reach {name}")


async def test_a_visitor_and_then_an_operator_watch_a_flood(start, browser):
    sidecar = await start(CONFIG)
    async with opened(browser, f"{sidecar.url}/sidecar") as page:
        await expect(page.locator("#now")).to_contain_text("The GPU is free")

        flood = [sidecar.send(chat(100), headers=user("nightly") | ELSEWHERE) for _ in range(200)]
        await expect(page.locator("#now")).to_contain_text("The GPU is busy")
        await expect(page.locator("#queue")).to_contain_text(re.compile(r"Someone else\+19\d more"))
        most = await waiting_count(page)

        async def has_moved():
            return await waiting_count(page) < most

        await until(has_moved)

        own = [sidecar.send(chat(100), headers=user("me") | {"X-Request-Id": f"mine-{n}"}) for n in range(8)]
        await expect(page.locator("#yours")).to_contain_text(re.compile(r"mestarts in ~.*mine-\d"))
        await expect(page.locator("#quota")).to_contain_text("892 of 900 requests left")
        await expect(page.locator("#use dd").first).not_to_have_text("0")
        assert "nightly" not in await page.content()

        await sign_in(page, "not the token")
        await expect(page.get_by_role("alert")).to_contain_text("neither a key nor the admin token")
        await page.keyboard.press("Escape")
        await sign_in(page, token_of(sidecar))
        for section in ("#queue", "#timeline", "#by-caller"):
            await expect(page.locator(section)).to_contain_text("nightly")

        await button(page, "Pause nightly").click()
        await page.get_by_label("For an hour").check()
        await button(page, "Pause").click()
        await expect(page.locator("#queue")).to_contain_text("Paused by an operator")
        await expect(page.locator("#timeline")).to_contain_text("Paused nightly, still going on")
        (pause,) = (await sidecar.status())["pauses"]
        assert pause["caller"] == "nightly"
        assert 3000 < pause["secondsLeft"] <= 3600
        assert {response.status for response in await asyncio.gather(*own)} == {200}
        await expect(page.locator("#now")).to_contain_text("The GPU is free")

        await button(page, "Resume nightly").first.click()
        await expect(page.locator("#now")).to_contain_text("The GPU is busy")
        await sidecar.reconfigure(f"{CONFIG}\nprices: {{m: {{input: 1}}}}")
        await expect(page.locator("#timeline")).to_contain_text("Configuration reloaded")

        await button(page, "Cancel every request of nightly").click()
        await button(page, "End them all").click()
        assert {response.status for response in await asyncio.gather(*flood)} == {200, 409}
        for span in ("1 h", "24 h", "Today", "30 days"):
            await button(page, span).click()
            await expect(button(page, span)).to_have_attribute("aria-pressed", "true")

        await button(page, "Sign out").click()
        await expect(page.locator("#yours")).to_be_visible()
        assert "nightly" not in await page.content()
        assert all(url.startswith(sidecar.url) and token_of(sidecar) not in url for url in page.urls)


@pytest.mark.parametrize(("width", "scheme"), [(390, "dark"), (1440, "light")])
async def test_any_name_stays_text_fits_and_is_paused_alone(start, ollama, browser, width, scheme):
    sidecar = await start(CONFIG)
    await asyncio.gather(*(sidecar.post(path=f"/as/{quote(name, safe='')}/api/chat") for name in NAMES))
    ollama.block()
    sent = [sidecar.send(path=f"/as/{quote(name, safe='')}/api/chat") for name in NAMES]
    await sidecar.reaches(1, len(NAMES) - 1)
    sent.append(sidecar.send(headers=user("bystander")))
    await sidecar.reaches(1, len(NAMES))

    size = {"width": width, "height": 800}
    async with opened(browser, f"{sidecar.url}/sidecar/", viewport=size, color_scheme=scheme) as page:

        async def shows_them_in(*sections):
            for section in sections:
                for name in NAMES:
                    await expect(page.locator(section).get_by_title(name, exact=True)).to_have_text(name)
            assert await page.locator("main :is(img, script)").count() == 0
            assert await page.evaluate("document.documentElement.scrollWidth") == width

        await shows_them_in("#yours", "#queue")
        await sign_in(page, token_of(sidecar))
        await shows_them_in("#callers", "#queue", "#timeline", "#by-caller")

        for name in ("*", "a&for=1s#", "张伟"):
            await button(page, f"Pause {name}").click()
            await button(page, "Pause").click()
            await expect(page.locator(".notice")).to_contain_text(f"Paused {name}, until resumed")
            pauses = (await sidecar.status())["pauses"]
            assert [(pause["caller"], pause["waiting"] + pause["running"]) for pause in pauses] == [(name, 1)]
            await button(page, f"Resume {name}").first.click()
            await expect(page.locator(".notice")).to_have_count(0)
    for task in sent:
        task.cancel()


async def test_it_works_from_the_keyboard_with_keys_and_under_a_sub_path(start, ollama, browser):
    sidecar = await start(f"queue: {{slots: 1}}\nauth: {{keys: [{key_entry('alice')}, {key_entry('bob')}]}}")
    ollama.block()
    bobs = sidecar.send(headers=bearer("bob-secret"))
    await sidecar.reaches(1, 0)
    alices = sidecar.send(headers=bearer("alice-secret") | {"X-Request-Id": "job:1"})

    async def type_secret(secret):
        await tab_to(page, "Sign in")
        await page.keyboard.press("Enter")
        await page.keyboard.type(f"{secret}\n")

    async with reverse_proxy(sidecar.url, "/gpu") as proxy, opened(browser, f"{proxy}/gpu/sidecar") as page:
        await expect(page.locator("main")).to_contain_text("Sign in to see the queue")
        await type_secret("alice-secret")
        await expect(page.locator("#yours")).to_contain_text("job:1")
        assert "bob" not in await page.content()
        await page.reload()
        await expect(page.locator("#yours")).to_contain_text("job:1")
        await tab_to(page, "Sign out")
        await page.keyboard.press("Enter")
        await expect(page.locator("main")).to_contain_text("Sign in to see the queue")

        await type_secret(token_of(sidecar))
        await expect(page.locator("#queue")).to_contain_text("bob")
        await tab_to(page, "Cancel request job:1")
        bobs.cancel()
        ollama.block()
        await expect(page.locator("#queue")).not_to_contain_text("bob")
        await expect(button(page, "Cancel request job:1")).to_be_focused()  # though its row has moved up
        await page.keyboard.press("Enter")
        await tab_to(page, "End the request")
        await page.keyboard.press("Enter")
        assert (await alices).status == 409
        assert all(url.startswith(f"{proxy}/gpu/") and "secret" not in url for url in page.urls)


async def test_it_says_when_it_is_not_live_and_comes_back(start, ollama, browser):
    first = await start()
    async with opened(browser, f"{first.url}/sidecar/") as page:
        await expect(page.locator("#now")).to_contain_text("The GPU is free")
        await first.close()
        await expect(page.locator(".notice")).to_contain_text("The sidecar does not answer")
        await ollama.down()
        await start(listen=first.address)
        await expect(page.locator("#now")).to_contain_text("Ollama does not answer")
        await expect(page.locator(".notice")).to_have_count(0)


async def test_another_origin_can_neither_read_it_nor_frame_it_nor_act(start, browser):
    sidecar = await start()

    async def blank(request):
        return web.Response(text=f'<iframe src="{sidecar.url}/sidecar/"></iframe>', content_type="text/html")

    other = web.Application()
    other.router.add_get("/", blank)
    attempt = "([url, method]) => fetch(url, {method}).then((response) => response.status, () => 'blocked')"
    async with TestServer(other) as site:
        page = await browser.new_page()
        await page.goto(f"{sidecar.url}/sidecar/")
        await sign_in(page, token_of(sidecar))
        await expect(page.locator("#timeline")).to_be_visible()

        await page.goto(f"http://localhost:{site.port}/")  # an origin that Ollama allows
        assert await page.evaluate(attempt, [f"{sidecar.url}/sidecar/queue", "GET"]) == 200
        for path, method in (("/sidecar/", "GET"), (urls.VIEW, "GET"), (f"{urls.PAUSES}?caller=*", "PUT")):
            assert await page.evaluate(attempt, [sidecar.url + path, method]) == "blocked"
        assert await page.frames[1].locator("#main").count() == 0
    assert (await sidecar.status())["pauses"] == []
