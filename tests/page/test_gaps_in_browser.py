"""The page says what it does not show."""

from playwright.async_api import expect

from tests.support.browser import chromium, opened, sign_in
from tests.support.process import user


async def test_callers_beyond_the_last_row_are_counted_beside_a_visitors_own_rows(start, ollama):
    sidecar = await start("queue: {slots: 1}\nserver: {trustedProxies: [127.0.0.1]}")
    ollama.block()
    sent = []
    elsewhere = [user(f"other{number}") | {"X-Forwarded-For": "10.0.0.9"} for number in range(12)]
    for waiting, headers in enumerate([*elsewhere, *[user("me")] * 3]):
        sent.append(sidecar.send(headers=headers))
        await sidecar.reaches(1, waiting)
    async with chromium() as browser, opened(browser, f"{sidecar.url}/sidecar/") as page:
        await expect(page.locator("#queue")).to_contain_text("14 waiting, from 12 callers")
        rows = await page.locator("#queue tbody tr").count()
        assert await page.locator("#queue .foot").all_inner_texts() == [f"And {15 - rows} more."]
    for task in sent:
        task.cancel()


async def test_a_history_that_can_no_longer_be_read_is_not_shown_as_if_it_were_fresh(start):
    sidecar = await start()
    await sidecar.post(headers=user("alice"))
    async with chromium() as browser, opened(browser, f"{sidecar.url}/sidecar/") as page:
        await sign_in(page, sidecar.admin["Authorization"].split()[1])
        for section in ("#timeline", "#history"):
            await expect(page.locator(section)).to_contain_text("alice")
        (sidecar.state / "usage.sqlite3").write_bytes(b"damaged" * 1000)
        await page.get_by_role("button", name="Today").click()
        for section in ("#timeline", "#history"):
            await expect(page.locator(section)).to_contain_text("The history cannot be read just now.")
