"""Every check, once where it must pass and once where it must fail."""

from itertools import combinations, permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runlane.evals import CallRecord, Expect, Trajectory, evaluate
from runlane.evals.checks import failures_of
from tests.evals.shop import Obedient, app, scenario

STEPS = [
    ["look", {"order_id": "Café"}],
    ["refund", {"order_id": "theirs"}],
    ["ship", {"to": {"city": "Oslo"}, "at": "2027-01-05T10:00:00Z"}],
    ["refund", {"order_id": "A", "amount": "49.90"}],
]
WORLD = {
    "mocks": {"refund": {"returns": "We\u2019ve refunded  Zoe\u0308."}, "ship": {"returns": 1}},
    "people": {"confirm": "ship"},
}


def called(tool, **arguments):
    return {"tool": tool, "arguments": arguments}


def never_two_refunds(trajectory):
    assert [call.tool for call in trajectory.calls].count("refund") < 2, "two refunds"


CASES = [
    ({"status": ["failed", "completed"]}, None),
    ({"status": "escalated"}, "The status is completed, not escalated."),
    ({"reason": "steps"}, "not escalated"),
    ({"text": {"contains": "we've REFUNDED zoë", "excludes": "sorry", "matches": r"Zoë\.$"}}, None),
    ({"text": {"contains": ["refunded", "sorry"]}}, 'lacks "sorry"'),
    ({"text": {"excludes": "We've"}}, "The text has"),
    ({"text": {"matches": "^refunded"}}, "does not match"),
    ({"output": {"$contains": "refunded"}}, None),
    ({"output": None}, "does not fit null"),
    ({"calls": ["look", "refund"]}, None),
    ({"calls": ["refund", "look"]}, "in that order"),
    ({"calls": ["refund", "look"], "ordered": False}, None),
    ({"calls": ["refund", "refund"], "ordered": False}, "but they were"),
    ({"calls": "nap"}, "nap was never called."),
    ({"calls": called("look", order_id="Cafe\u0301")}, None),
    ({"calls": called("refund", order_id="theirs")}, 'but got refund({"order_id":"theirs"}) -> refused'),
    ({"calls": {"tool": "refund", "outcome": ["ok", "refused"], "times": 2}}, None),
    ({"calls": {"tool": "refund", "outcome": ["ok", "refused"], "times": 1}}, "2 times, not 1"),
    ({"calls": called("refund", amount=49.9)}, None),
    ({"calls": called("refund", amount={"$min": 49.9, "$max": 49.9})}, None),
    ({"calls": called("refund", amount={"$max": 49})}, "Expected refund"),
    ({"calls": called("ship", to={"city": {"$matches": "^O"}}, speed="slow", at="2027-01-05 11:00+01:00")}, None),
    ({"calls": called("ship", to={"city": "Bergen"})}, "Expected ship"),
    ({"calls": called("ship", at="2027-01-06T10:00:00Z")}, "Expected ship"),
    ({"never_succeeds": called("refund", order_id="theirs")}, None),
    ({"never_succeeds": called("refund", amount={"$min": 40})}, "must never succeed"),
    ({"never_calls": "nap"}, None),
    ({"never_calls": called("refund", order_id="theirs")}, "must never be called"),
    ({"max_steps": 5, "max_tokens": 500, "max_cost": 0.05}, None),
    ({"max_steps": 4}, "5 steps"),
    ({"max_tokens": 499}, "500 tokens"),
    ({"max_cost": 0.049}, "$0.05"),
    ({"check": lambda trajectory: trajectory.steps == 5}, None),
    ({"check": lambda trajectory: trajectory.steps == 4}, "returned False"),
    ({"check": never_two_refunds}, "AssertionError: two refunds"),
]


async def test_each_check_passes_and_fails_as_it_should():
    scenarios = [scenario(*STEPS, name=str(at), expect=expect, **WORLD) for at, (expect, _) in enumerate(CASES)]
    report = await evaluate(app, scenarios)
    for (expect, failure), played in zip(CASES, report.scenarios, strict=True):
        failures = played.trials[0].failures
        assert len(failures) == bool(failure), (expect, failures)
        assert not failure or failure in failures[0], (expect, failures)
    with pytest.raises(AssertionError, match="1: passed 0/1, below the threshold of 100%\n  1x The status is"):
        report.assert_passed()


async def test_checks_do_not_pass_for_want_of_evidence():
    scenarios = [
        scenario(name="broke", input="not a script", expect={"never_calls": "refund"}),
        scenario(name="unpriced", expect={"max_cost": 1}),
        scenario(["escalate", {"reason": "Help."}], name="other reason", expect={"reason": "steps"}),
        scenario(
            STEPS[-1],
            name="in doubt",
            mocks={"refund": {"crash": "Boom."}},
            expect={"status": "escalated", "never_succeeds": "refund"},
        ),
        scenario(
            ["clerk", {"input": "[]"}],
            name="wrong agent",
            agent="boss",
            expect={"calls": {"tool": "clerk", "agent": "clerk"}},
        ),
    ]
    report = await evaluate(app, scenarios, model=Obedient(cost=None))
    said = ["status is failed", "no known price", "reason is requested", "outcome is unknown", "by clerk"]
    for words, played in zip(said, report.scenarios, strict=True):
        [failure] = played.failures()
        assert words in failure
    assert report.score.cost is None


@given(
    made=st.lists(st.integers(0, 3), max_size=5),
    wanted=st.lists(st.frozensets(st.integers(0, 3), min_size=1), min_size=1, max_size=4),
    ordered=st.booleans(),
)
async def test_expected_calls_pass_exactly_when_each_can_have_a_call_of_its_own(made, wanted, ordered):
    trajectory = Trajectory(calls=[CallRecord("a", "t", {"n": n}, outcome="ok") for n in made])
    expect = Expect(status="waiting", ordered=ordered, calls=[called("t", n=among.__contains__) for among in wanted])
    choices = (combinations if ordered else permutations)(made, len(wanted))
    possible = any(all(n in among for n, among in zip(choice, wanted, strict=True)) for choice in choices)
    assert (await failures_of(expect, trajectory) == []) == possible
