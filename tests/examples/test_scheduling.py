from runlane.examples.app import app
from runlane.worker.testing import ScriptedModel, call, embedded
from tests.support.runs import eventually


async def next_request(run):
    [request] = await eventually(run.pending)
    return request


async def test_an_ambiguous_name_is_asked_about_until_it_is_clear(client, deps):
    run = await client.submit("calendar", "Invite Alex and Sam to the design review")
    for answer in ("Alex", "the one in sales"):
        question = await next_request(run)
        assert question.arguments == {"question": "Do you mean Alex Kim (Design) or Alex Rivera (Sales)?"}
        await run.answer(question.id, answer)
    confirmation = await next_request(run)
    assert (confirmation.kind, deps.office.outbox) == ("confirmation", [])
    await run.confirm(confirmation.id)
    assert "Alex Rivera and Sam Okafor" in (await run.result(30)).output
    assert [address for _, address in deps.office.outbox] == ["alex.rivera@example.com", "sam.okafor@example.com"]


async def test_the_same_people_in_another_order_are_not_invited_twice(client, deps):
    for people, outcome in (("Priya and Sam", "ok"), ("Sam and Priya", "duplicate")):
        run = await client.submit("calendar", f"Invite {people} to lunch")
        await run.confirm((await next_request(run)).id)
        assert [effect.outcome for effect in (await run.result(30)).effects] == [outcome]
    assert len(deps.office.outbox) == 2


async def test_a_made_up_address_is_refused_before_the_user_is_asked(redis_server, deps):
    invite = call("send_invite", event_id="team-lunch", attendees=["eve@example.org"])
    model = ScriptedModel([invite, lambda sent: sent.messages[-1].content])
    async with embedded(app, model=model, deps=deps, redis=redis_server.url) as client:
        result = await (await client.submit("calendar", "Invite Eve")).result(30)
    assert "Not in the address book: eve@example.org" in result.output


async def test_triage_runs_both_desks_and_joins_their_replies(client):
    run = await client.submit("triage", "Where is A-102? And invite Sam to lunch.", context={"customer_id": 7})
    await run.confirm((await next_request(run)).id)
    shipped, invited = (await run.result(30)).output.splitlines()
    assert "has been shipped" in shipped
    assert "invited Sam Okafor" in invited


async def test_triage_starts_no_desk_for_a_message_that_needs_none(client):
    assert "I can help with" in (await (await client.submit("triage", "Hello")).result(30)).output
    assert {run.agent for run in (await client.runs()).runs} == {"triage", "classifier"}
