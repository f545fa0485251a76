"""The pages in headless Chromium, served by the command."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from playwright.async_api import async_playwright, expect

from harness.proxy import Proxy
from mqdelay import Reject
from tests.support import ROOT, dead_letters, wait_for_dead

ZONE = "Asia/Kathmandu"
TIMEOUT_MS = 60_000


@pytest.fixture
async def page(no_leaked_tasks):
    if not (chromium := shutil.which("chromium")) and not os.environ.get("CI"):
        pytest.skip("needs chromium on the PATH")
    expect.set_options(timeout=TIMEOUT_MS)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic"]
        )
        page = await browser.new_page(
            viewport={"width": 360, "height": 700}, timezone_id=ZONE, locale="en-GB"
        )
        page.set_default_timeout(TIMEOUT_MS)
        complaints = []
        page.on("pageerror", complaints.append)
        page.on("console", lambda line: "Failed to load" in line.text or complaints.append(line.text))
        yield page
        await browser.close()
    assert complaints == []


@pytest.fixture
def serve(site):
    async def start(url, *options):
        command = [sys.executable, "-m", "mqdelay", "web", "--listen", "0", "--url", url, *options]
        process = site.enter_context(subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True))
        site.callback(process.kill)
        return re.search("http://[^,]+", await asyncio.to_thread(process.stderr.readline))[0], process

    return start


async def press(page, name):
    """As someone with no mouse would: Tab until it has the focus, and then Enter."""
    control = page.get_by_role("link", name=name, exact=True).or_(
        page.get_by_role("button", name=name, exact=True)
    )
    await expect(control.first).to_be_visible()
    await page.wait_for_load_state()
    assert await page.evaluate("document.documentElement.scrollWidth") <= 360
    for _ in range(40):
        if await control.first.evaluate("control => control === document.activeElement"):
            async with page.expect_navigation():
                return await page.keyboard.press("Enter")
        await page.keyboard.press("Tab")
    pytest.fail(f"Tab never reaches {name}")


@pytest.mark.targets("sqlite", "rabbitmq-4.3")
async def test_the_order_story(page, site, url, mq, serve):
    is_broken = True

    def expire(message):
        if is_broken:
            raise Reject("the payment provider is down")

    orders = await site.record(act=expire)
    receipt = await mq.publish("order", {"order": 7}, delay="12m", key="order-7")
    address, _ = await serve(url, "--allow-changes")

    await page.goto(address)
    await press(page, "Waiting")
    await page.get_by_label("Key").fill("order-7")
    await press(page, "Find")
    await press(page, "order-7")
    await expect(page.get_by_text("Due in 12 minutes")).to_contain_text(
        f"{receipt.due_at.astimezone(ZoneInfo(ZONE)):%H:%M:%S}"
    )

    await press(page, "Postpone")
    await expect(page.get_by_text("Due in 22 minutes")).to_be_visible()
    assert (await mq.get("order", key="order-7")).due_at == receipt.due_at + timedelta(minutes=10)
    tomorrow = datetime.now(UTC).replace(second=0, microsecond=0) + timedelta(days=1)
    await page.get_by_label("Move to").fill(f"{tomorrow.astimezone(ZoneInfo(ZONE)):%Y-%m-%dT%H:%M}")
    await press(page, "Move")
    assert (await mq.get("order", key="order-7")).due_at == tomorrow

    await mq.publish("order", {"order": 7}, key="order-7")
    await wait_for_dead(mq, 1)
    await press(page, "Dead letters")
    await press(page, "order-7")
    await expect(page.get_by_text("the payment provider is down")).to_be_visible()
    await expect(page.get_by_text('"order": 7')).to_be_visible()

    is_broken = False
    await press(page, "Replay")
    await expect(page.get_by_text("Replayed 1 dead letter")).to_be_visible()
    await expect(page.get_by_text("No dead letters")).to_be_visible()
    assert await orders.wait_for(2) == [{"order": 7}] * 2
    assert await dead_letters(mq) == []


@pytest.mark.targets("sqlite")
async def test_a_typed_time_is_in_the_zone_shown_or_is_refused(page, url, mq, serve):
    await mq.publish("order", 1, delay="1h", key=7)
    address, _ = await serve(url, "--allow-changes")
    at = (datetime.now(UTC) + timedelta(days=30)).replace(hour=9, minute=0, second=0, microsecond=0)

    for zone, has_script in (("America/Los_Angeles", True), ("UTC", False)):
        tab = await page.context.browser.new_page(
            timezone_id="America/Los_Angeles", java_script_enabled=has_script
        )
        await tab.goto(f"{address}message?topic=order&key=7")
        await (field := tab.get_by_label(f"Move to {zone}")).fill(f"{at:%Y-%m-%dT%H:%M}")
        await tab.goto(f"{address}waiting")
        await tab.go_back()
        await expect(field).to_have_value(f"{at:%Y-%m-%dT%H:%M}")
        await tab.get_by_role("button", name="Move").click()
        await expect(tab.get_by_text("The message is rescheduled")).to_be_visible()
        assert (await mq.get("order", key=7)).due_at == at.replace(tzinfo=ZoneInfo(zone))

    in_london = await page.context.browser.new_page(timezone_id="Europe/London")
    await in_london.goto(f"{address}message?topic=order&key=7")
    field = in_london.get_by_label("Move to")
    for day in ("2030-03-31", "2030-10-27"):  # The clocks skip an hour, and then repeat one.
        for time, is_clear in (("00:30", True), ("02:30", True), ("01:30", False)):
            await field.fill(f"{day}T{time}")
            assert await field.evaluate("field => field.checkValidity()") == is_clear
    await in_london.goto(f"{address}waiting")
    await in_london.go_back()
    await in_london.get_by_role("button", name="Move").click()
    assert "comes twice" in await field.evaluate("field => field.validationMessage")


@pytest.mark.targets("postgres")
async def test_it_refreshes_through_an_outage_and_keeps_typing_and_focus(page, site, mq, serve):
    await mq.publish("order", 1, delay="1h", key="first")
    with Proxy(site.url) as proxy:
        proxy.refuse()
        address, process = await serve(proxy.url, "--timeout", "2s")
        await page.goto(f"{address}waiting")
        await expect(page.get_by_text("Cannot get an answer")).to_be_visible()
        proxy.heal()
        await page.get_by_label("Key").fill("half typ")
        await expect(page.get_by_text("Cannot get an answer")).to_be_hidden()

        await page.get_by_role("link", name="first").focus()
        await mq.publish("order", 2, delay="1m", key="second")
        await expect(page.get_by_role("link", name="second")).to_be_visible()
        await expect(page.get_by_role("link", name="first")).to_be_focused()
        await expect(page.get_by_label("Key")).to_have_value("half typ")

        process.kill()
        await expect(page.get_by_text("lost touch with its web server")).to_be_visible()
