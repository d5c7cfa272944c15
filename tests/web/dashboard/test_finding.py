"""The pages that list and add up: runs, threads, usage, unknown outcomes and the overview."""

import asyncio
import re

from playwright.async_api import expect

from runlane.producers import Client
from runlane.schemas import Usage
from runlane.worker import Agent, ToolContext, tool
from runlane.worker.models import ModelError, Reply
from runlane.worker.testing import ScriptedModel, call
from tests.support.runs import eventually, until_event
from tests.web.dashboard.support import SHARED_LOOP, audit, button, lose_reply, visit
from tests.web.support import gateway_on, obedient_app, refund

pytestmark = SHARED_LOOP
CLICK_AGAIN_ONCE_CHANGED = """button => new MutationObserver((_, observer) => {
  observer.disconnect();
  button.click();
}).observe(button, { attributeFilter: ["aria-label"] })"""
"""As the second half of a double click does, if it is too slow for the browser to count it as one."""
PHONE = {"viewport": {"width": 360, "height": 740}}


def link(page, name):
    return page.locator("main").get_by_role("link", name=name, exact=True)


async def search(page, query, *found):
    await page.get_by_role("searchbox").fill(query)
    await page.keyboard.press("Enter")
    await expect(page.locator("a.stretched")).to_have_text(found)


async def test_one_box_finds_a_run_by_its_id_its_metadata_or_its_words(redis_url, serve, tmp_path, page):
    archive = f"sqlite:///{tmp_path}/archive.db"
    async with gateway_on(redis_url, archive=archive) as api, Client(redis_url, archive=archive) as client:

        async def is_archived(text):
            return (await client.runs(text=text)).runs

        await serve(obedient_app(), archive=archive)
        await api.run("Where is 70777?", metadata={"customer": 7, "name": "Ann Lee"})
        await api.run("Cancel my order", metadata={"customer": 8})
        doubtful, failed = await api.run("doubt"), await api.run("fail")
        await api.post(f"/v1/runs/{failed['id']}/retry")
        await eventually(lambda: is_archived("doubt"))

        await visit(page, api, "runs")
        await search(page, "customer=8", "Cancel my order")
        await search(page, "70777", "Where is 70777?")
        await search(page, "ORDER cancel", "Cancel my order")
        await search(page, 'name="Ann Lee" where', "Where is 70777?")
        await search(page, "customer=8 where")
        await search(page, doubtful["id"][:8], "doubt")
        await expect(page.locator("tbody")).to_contain_text("a tool failed")
        await search(page, failed["id"], "fail")
        await expect(page.locator("tbody")).to_contain_text("retried")
        await page.close()


async def test_the_list_keeps_its_filters_and_its_place(bare_api, client, page):
    await client.submit_many([{"agent": "one", "input": f"Run {number}"} for number in range(110)])
    await client.submit("other", "Another")
    await visit(page, bare_api, "runs")
    await search(page, "two words")
    await expect(page.locator(".empty")).to_contain_text("archive")
    await link(page, "Clear the filters").click()
    await expect(page.get_by_role("searchbox")).to_be_empty()  # keys can come before the browser reports a new address

    first = page.locator("a.stretched").first
    await page.get_by_label("Agent").fill("one")
    await link(page, "queued").click()
    await expect(first).to_have_text("Run 109")
    assert "agent=one" in page.url and "status=queued" in page.url
    for name, text in ("Older", "Run 59"), ("Older", "Run 9"), ("Newer", "Run 59"):
        await link(page, name).click()
        await expect(first).to_have_text(text)
        await expect(first).to_be_in_viewport()

    for go_back in (page.go_back, link(page, "Runs").click):
        await link(page, "Run 12").click()
        await expect(page.get_by_text("Not started yet")).to_be_visible()
        await go_back()
        await expect(link(page, "Run 12")).to_be_in_viewport()
        await expect(page.get_by_label("Agent")).to_have_value("one")


async def test_what_is_typed_while_a_list_loads_is_kept(bare_api, client, page):
    await client.submit_many([{"agent": "one", "input": "First"}, {"agent": "other", "input": "Second"}])
    await visit(page, bare_api, "runs")
    await expect(link(page, "Second")).to_be_visible()
    held = asyncio.Queue()
    await page.route("**/v1/runs?*status=queued*", held.put, times=1)
    await link(page, "queued").click()
    route = await held.get()

    await page.get_by_label("Agent").fill("one")
    await route.continue_()
    await expect(link(page, "queued")).to_have_attribute("aria-current", re.compile("."))
    await page.get_by_label("Agent").press("Enter")

    await expect(page.locator("a.stretched")).to_have_text(["First"])
    assert "agent=one" in page.url and "status=queued" in page.url


async def test_a_thread_shows_each_turn_as_it_stands_and_goes_on_with_its_agent_and_context(
    bare_api, serve, client, page
):
    @tool(effect="read")
    async def who(ctx: ToolContext) -> str:
        """Say who is asking."""
        return f"customer {ctx.context['customer']}"

    async def obey(request):
        last = request.messages[-1]
        if last.role == "tool":
            return f"It is **{last.content}**."
        if last.content == "stream":
            request.on_text("Half an answer. ")
            await asyncio.Event().wait()
        return {"fail": ModelError("Down."), "refund": call(refund, amount=5), "who": call(who)}[last.content]

    model = ScriptedModel([obey], repeat_last=True)
    await serve(Agent("another", model=model), Agent("support", model=model, tools=[who, refund]))
    job = {
        "thread": "user/7",
        "tenant": "acme",
        "context": {"customer": 7},
        "metadata": {"customer": 7},
        "stream": True,
    }
    await (await client.submit("support", "fail", **job)).result(timeout=30)
    streaming = await client.submit("support", "stream", **job)
    await visit(page, bare_api, "threads")
    await link(page, "user/7").click()
    turns = page.locator(".turn")
    await expect(turns).to_contain_text(["The run failed.", "Half an ans"])
    await streaming.cancel()
    await expect(turns.last).to_contain_text("The run was cancelled.")

    await page.get_by_label("Message").fill("who")
    await page.reload()
    await expect(page.get_by_role("form", name="Carry on")).to_contain_text("run of support")
    await page.route("**/v1/runs", lose_reply, times=1)
    await button(page, "Send").click()
    await expect(turns.last.locator(".markdown strong")).to_have_text("customer 7")
    await page.get_by_label("Message").fill("refund")
    await button(page, "Send").click()
    await expect(button(page, "Approve")).to_be_visible()
    await expect(turns.locator("> header .badge")).to_have_text(["failed", "cancelled", "completed", "waiting"])
    assert len((await client.runs(metadata={"customer": 7})).runs) == 4


async def test_usage_is_shown_by_tenant_agent_and_model_against_the_caps(redis_url, serve, tmp_path, page):
    archive = f"sqlite:///{tmp_path}/archive.db"
    model = ScriptedModel([Reply("Hi.", usage=Usage(input_tokens=1000, output_tokens=50, cost=2))], repeat_last=True)
    async with gateway_on(redis_url, archive=archive) as api, Client(redis_url, archive=archive) as client:
        await serve(Agent("agent", model=model), archive=archive)
        await client.fleet.set_caps("acme", daily_spend=2, monthly_spend=50)
        for tenant in ("globex", "globex", "acme"):
            await api.run("Hello", tenant=tenant)
        await eventually(lambda: client.usage(tenant="acme"))

        def rows(name):
            return page.get_by_role("region", name=name).locator("tbody tr")

        await visit(page, api, "usage")
        await expect(rows("Caps")).to_contain_text(["acmeNew runs waitToday$2.00of $2.00Month$2.00of $50.00", "globex"])
        await expect(rows("By tenant")).to_have_text(["globex22,000100$4.00", "acme11,00050$2.00"])
        await expect(rows("By agent")).to_have_text(["agent33,000150$6.00"])
        await audit(page)
        await visit(page, api, "usage", "acme")
        await expect(rows("By model")).to_have_text(["scripted11,00050$2.00"])
        await expect(rows("Caps")).to_have_count(1)
        async with page.expect_download() as download:
            await button(page, "CSV").click()
        assert "acme,agent,scripted," in (await (await download.value).path()).read_text()
        await page.close()


async def test_an_admin_releases_a_key_and_is_told_if_someone_else_has(api, client, page):
    for tenant in ("acme", "globex"):
        await api.run("doubt", tenant=tenant)
    await visit(page, api, "usage", "read")
    await expect(page.locator("main")).to_contain_text("needs an archive")
    await visit(page, api, "unknown", "read")
    await expect(page.locator("tbody tr")).to_contain_text(["Needs an admin key"] * 2)

    await visit(page, api, "overview")
    await link(page, "Check and release them").click()
    await expect(button(page, "It happened")).to_have_count(2)
    await audit(page)
    dialog = page.get_by_role("dialog")
    await button(page.locator("tr", has_text="acme"), "It did not happen").click()
    await audit(page)
    await client.release_key("ship", "order-1", tenant="acme", done=True)
    await button(dialog, "It did not happen").click()
    await expect(page.locator("#toasts")).to_contain_text("Nothing was changed. The key is done.")
    await button(page.locator("tr", has_text="globex"), "It did not happen").click()
    await button(dialog, "It did not happen").click()
    await expect(page.locator("#toasts")).to_contain_text("is released")
    for tenant, outcome in ("acme", "duplicate"), ("globex", "unknown"):
        run = client.get_run((await api.run("doubt", tenant=tenant))["id"], tenant=tenant)
        assert (await until_event(run, "tool.finished")).outcome == outcome


async def test_the_overview_totals_failures_and_pauses_once_on_a_phone(api, client, new_page):
    for _ in range(2):
        await api.run("fail")
    page = await visit(await new_page(**PHONE), api, "overview")
    await expect(page.locator(".figures", has_text="Failed in 15m")).to_contain_text("Failed in 15m2100%")

    pause = button(page, "Pause default")
    place = await pause.bounding_box()
    assert place["x"] + place["width"] <= PHONE["viewport"]["width"]
    await pause.evaluate(CLICK_AGAIN_ONCE_CHANGED)
    await pause.click()
    await expect(page.locator("tbody").first).to_contain_text("paused")
    await page.reload()
    await expect(button(page, "Resume default")).to_be_visible()
    assert (await client.fleet.queue()).paused
    await button(page, "Resume default").click()
    await expect(pause).to_be_visible()
