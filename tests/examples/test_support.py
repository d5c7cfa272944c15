import asyncio

import pytest

from runlane.examples.app import app
from runlane.schemas import streamed_text
from runlane.worker.testing import ScriptedModel, call, embedded

ME = {"customer_id": 7}


def refunds(deps):
    return deps.store.db.execute("SELECT order_id, amount FROM refunds").fetchall()


async def ask(client, text, context=ME, **options):
    return await (await client.submit("support", text, context=context, **options)).result(30)


async def test_one_stand_in_answers_many_conversations_at_once(client):
    expected = {
        "where is a-102?": "coffee grinder (order A-102, $89.00) has been shipped",
        "How long is the warranty?": "two-year warranty",
        'Do you take "cards" OR (NEAR': "bank transfers",
        "Where is order B-200?": "no order B-200 on this account",
        "Where is order Z-999?": "no order Z-999 on this account",
        "🙂": "scripted stand-in",
    }
    results = await asyncio.gather(*(ask(client, text) for text in [*expected] * 3))
    for result, words in zip(results, [*expected.values()] * 3, strict=True):
        assert words in result.output


async def test_nobody_is_signed_in_by_default(client):
    assert "signed-in customer" in (await ask(client, "Where is order A-100?", context=None)).output


async def test_an_order_is_refunded_once_however_often_it_is_asked_for(client, deps):
    assert "refunded $39.00" in (await ask(client, "Refund A-100")).output
    again = await ask(client, "Refund $5 of A-100")
    assert [effect.outcome for effect in again.effects] == ["duplicate"]
    assert "done earlier" in again.output
    assert refunds(deps) == [("A-100", 39.0)]


async def test_a_large_refund_waits_for_staff_who_may_lower_it(client, deps):
    run = await client.submit("support", "Refund A-101", context=ME)
    await run.wait(30)
    [request] = await run.pending()
    assert (request.kind, refunds(deps)) == ("approval", [])
    await run.approve(request.id, arguments={"amount": 120})
    assert "refunded $120.00" in (await run.result(30)).output
    assert refunds(deps) == [("A-101", 120.0)]


@pytest.mark.parametrize(
    ("order_id", "amount", "why"),
    [
        ("B-200", 10, "no order B-200"),
        ("A-102", 10, "until it is delivered"),
        ("A-103", 10, "past the 30 days"),
        ("A-100", 39.01, "cost only $39.00"),
        ("A-100", -5, "greater than 0"),
    ],
)
async def test_the_rules_hold_whatever_the_model_asks(redis_server, deps, order_id, amount, why):
    model = ScriptedModel([call("refund", order_id=order_id, amount=amount), lambda sent: sent.messages[-1].content])
    async with embedded(app, model=model, deps=deps, redis=redis_server.url) as client:
        assert why in (await ask(client, "Refund me")).output
    assert refunds(deps) == []


async def test_a_thread_carries_the_request_over_a_question(client):
    assert "Which order" in (await ask(client, "I want a refund", thread="t")).output
    assert "refunded $39.00" in (await ask(client, "A-100", thread="t")).output


async def test_asking_for_a_person_escalates(client):
    assert (await ask(client, "Get me a human")).reason == "requested"


async def test_the_stand_in_streams_under_its_own_name(client):
    run = await client.submit("support", "Can I return it?", stream=True)
    events = [event async for event in run.events()]
    assert streamed_text(events) == events[-1].output == "Delivered orders can be refunded for 30 days."
    assert {event.model for event in events if event.type == "model.replied"} == {"scripted-stand-in"}
