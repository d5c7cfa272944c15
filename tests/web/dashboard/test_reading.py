"""The page of a run: its timeline, its whole values, what its model was sent, and its forks."""

import asyncio
import re

from playwright.async_api import expect

from runlane.schemas import File, Limits, Text, Usage
from runlane.worker import Agent, App, tool, workflow
from runlane.worker.models import ModelError, Reply
from runlane.worker.testing import ScriptedModel, call
from tests.support.runs import eventually, until_event
from tests.web.dashboard.support import MARKUP, SHARED_LOOP, assert_no_markup, button, lose_reply, visit
from tests.worker.middleware.support import retried_under_redaction

pytestmark = SHARED_LOOP


@tool(effect="read")
async def look(page: int) -> str:
    """Look at a page."""
    return f"Page {page}"


def row(page, name):
    return page.locator(".timeline .row", has_text=name)


async def test_a_sub_agents_bar_ends_with_it_and_a_step_has_its_name(bare_api, serve, client, page):
    seen = asyncio.Event()

    @tool(effect="read")
    async def slow() -> str:
        """Outlast the sub-agent."""
        [child] = await eventually(finished_children)
        await asyncio.sleep(3 * (child.finished_at - child.created_at) + 0.2)
        await seen.wait()
        return "slow"

    async def finished_children():
        return (await client.runs(agent="clerk", status="completed")).runs

    @workflow
    async def chores(flow, _):
        return await flow.call(look, page=1, step="first look")

    clerk = Agent("clerk", model=ScriptedModel([Reply("Done.", usage=Usage(input_tokens=20, cost=2))]))
    script = [Reply("", [call("clerk", input="Go"), call(slow)], Usage(input_tokens=10, cost=1)), "Done."]
    await serve(App([Agent("boss", model=ScriptedModel(script), tools=[clerk.as_tool(), slow]), chores]))
    boss, flow = [await client.submit(name, "Go") for name in ("boss", "chores")]
    await visit(page, bare_api, f"runs/{boss.id}")
    await expect(page.locator(".figures").first).to_contain_text("Model calls2Tool calls2Tokens30Cost$3.00")
    seen.set()
    await expect(page.locator(".figures").first).to_contain_text("Model calls3Tool")
    short, long = [await row(page, name).locator(".bar").bounding_box() for name in ("clerk", "slow")]
    assert short["width"] < long["width"] / 2

    await page.goto(f"{bare_api.url}/#/runs/{flow.id}")
    await expect(row(page, "first look (look)")).to_be_visible()
    await expect(button(page, "Fork step 1")).to_be_visible()


async def test_results_answers_and_files_are_whole_and_markdown_is_inert(bare_api, serve, client, new_page):
    result = "x" * 40_000 + " The end."
    answer = (
        f"# Title\n\n**Bold** {MARKUP}\n\n| a |\n|--:|\n| 1 |\n\n[good](https://example.com/)"
        f" [bad](javascript:alert(1)) ![picture]({bare_api.url}/picture.png)\n\n{'word ' * 5000}Last."
    )

    @tool(effect="read")
    async def export() -> list:
        """Export."""
        return [result, File(name="rows.csv", data=b"a,b")]

    limits = Limits(result_chars=50_000)
    await serve(Agent("agent", model=ScriptedModel([call(export), answer]), tools=[export], limits=limits))
    run = await client.submit("agent", [Text(text="Go"), File(name="given.txt", data=b"given")])
    page, fetched = await new_page(permissions=["clipboard-read", "clipboard-write"]), []
    page.on("request", lambda request: fetched.append(request.url))
    await visit(page, bare_api, f"runs/{run.id}")

    shown = page.locator(".markdown")
    await expect(shown.locator("h3, strong, td, a")).to_have_text(["Title", "Bold", "1", "good"])
    await expect(shown).to_contain_text(re.compile(rf"{re.escape(MARKUP)}.*\(javascript:.*picture\.png.*Last\.$", re.S))
    await assert_no_markup(page)
    assert not [url for url in fetched if "picture" in url]
    await expect(page.locator("pre", has_text="xxx")).to_contain_text("The end.")
    await button(page, "Copy").last.click()
    assert await page.evaluate("navigator.clipboard.readText()") == answer
    for name, data in ("given.txt", b"given"), ("rows.csv", b"a,b"):
        async with page.expect_download() as download:
            await button(page, name).click()
        assert (await (await download.value).path()).read_bytes() == data


async def test_a_failed_call_says_so_and_a_dead_workers_bar_stops(
    bare_api, serve, client, start_worker, redis_url, page
):
    worker = await asyncio.to_thread(start_worker, "tests.web.support:stuck_app", redis_url, lease=0.5)
    run, parent = [await client.submit(agent, "Go") for agent in ("agent", "boss")]
    for one in (parent, run):
        await visit(page, bare_api, f"runs/{one.id}")
        await expect(page.locator(f'.page:has-text("{one.id}") .bar.model.open')).to_be_visible()
    worker.kill()
    await expect(page.locator(".notice")).to_contain_text("Its worker has died or frozen.")
    await expect(page.locator(".bar.open, .streaming")).to_have_count(0)
    await page.goto(f"{bare_api.url}/#/runs/{parent.id}")
    await expect(page.locator(".page:has(.bar.agent) .bar.lost")).to_have_count(1)
    await expect(page.locator(".bar.model.open, .streaming")).to_have_count(0)

    script = [ModelError("Broken."), ModelError("Broken, and billed.", usage=Usage(input_tokens=1))]
    await serve(*(Agent(f"agent-{number}", model=ScriptedModel([error])) for number, error in enumerate(script)))
    for number in range(2):
        await page.goto(f"{bare_api.url}/#/runs/{(await client.submit(f'agent-{number}', 'Go')).id}")
        await expect(page.locator("h1")).to_have_text(f"agent-{number}failed")
        await expect(row(page, "failed").locator(".bar.failed")).to_be_visible()
        await expect(page.locator("main")).not_to_contain_text(re.compile("Cut short|Tried again"))


async def test_a_long_run_opens_short_with_its_answer_first(bare_api, serve, client, page):
    script = [*(call(look, page=number) for number in range(199)), "The answer."]
    await serve(Agent("agent", model=ScriptedModel(script), tools=[look], limits=Limits(steps=200)))
    run = await client.submit("agent", "Go")
    await run.result(timeout=30)
    await visit(page, bare_api, f"runs/{run.id}")
    await expect(page.get_by_role("region", name="Answer").get_by_text("The answer.")).to_be_in_viewport()
    assert await page.evaluate("document.body.scrollHeight") < 5000
    for number in (3, 150):
        await row(page, "look").nth(number).click()
        await expect(page.locator(".entry:focus")).to_contain_text(f"Page {number}")


async def test_a_streaming_answer_is_followed_until_the_reader_scrolls_away(bare_api, serve, client, page):
    pieces = asyncio.Queue()

    async def stream(request):
        request.on_reasoning("Let me think.")
        while piece := await pieces.get():
            request.on_text(piece)
        return Reply("Done.")

    async def write(name):
        pieces.put_nowait("A line.\n" * 100 + f"{name}. ")
        await expect(page.locator(".streaming")).to_contain_text(name)
        return await page.locator(".streaming").evaluate("text => text.getBoundingClientRect().bottom <= innerHeight")

    await serve(Agent("agent", model=ScriptedModel([stream])))
    run = await client.submit("agent", "Go", stream=True)
    await until_event(run, "model.reasoning")
    await visit(page, bare_api, f"runs/{run.id}")
    await page.get_by_text("Reasoning").click()
    await expect(page.get_by_text("Let me think.")).to_be_visible()
    assert await write("First") and await write("Second")
    await page.evaluate("scrollTo(0, 300)")
    assert not await write("Third")
    assert await page.evaluate("scrollY") == 300
    pieces.put_nowait("")


async def test_a_step_is_inspected_and_forked_once_and_both_runs_are_shown(bare_api, serve, client, page):
    model = ScriptedModel([call(look, page=1), "A bad answer.", "A good answer."])
    await serve(Agent("agent", model=model, tools=[look], instructions=f"Be brief. {MARKUP}"))
    run = await client.submit("agent", "Go")
    await visit(page, bare_api, f"runs/{run.id}")
    await button(page, "Inspect step 2").click()
    sent = page.get_by_role("dialog")
    await expect(sent).to_contain_text(
        re.compile(rf"Be brief\. {re.escape(MARKUP)}.*Look at a page.*3 messages.*Page 1", re.S)
    )
    await expect(sent).not_to_contain_text("A bad answer.")
    await button(sent, "Close").click()

    await page.route("**/fork", lose_reply, times=1)
    await button(page, "Fork step 2").click()
    await button(page, "Fork the run").click()
    for side, text in ("Original", "A bad answer."), ("Fork", "A good answer."):
        region = page.get_by_role("region", name=side, exact=True)
        await expect(region.get_by_text(text)).to_be_visible()
        await expect(region.get_by_text("Page 1")).to_be_hidden()
    assert len((await client.runs()).runs) == 2


async def test_a_run_says_where_middleware_changed_the_users_earlier_words(bare_api, redis_url, page):
    await visit(page, bare_api, f"runs/{await retried_under_redaction(redis_url)}")
    await expect(page.get_by_text("Middleware changed what the user wrote above.")).to_be_visible()
