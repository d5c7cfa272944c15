import asyncio
import json
import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runlane.cli.options import safe
from runlane.cli.parsing import duration, fields, moment
from runlane.producers import SyncClient
from tests.worker.middleware.support import retried_under_redaction

ME = ("--context", "customer_id=7")
HOSTILE = "[bold red]x[/] [/oops] :smile: \x1b]0;title\x07\x9b2J\u202e\rover"


def outline(printed):
    """A trace without what differs from one run to the next."""
    printed = re.sub(r"[0-9a-f]{32}", "ID", printed)
    printed = re.sub(r"(<1|[\d.]+) m?s\b", "T", printed)
    return re.sub(r"[\d,]+ (in|out|tokens)\b", r"N \1", printed)


def test_a_trace_nests_sub_agents_and_shows_who_decided(cli, tenant):
    request = cli.until_asked("triage", "Refund A-101", *ME, "--tenant", tenant)
    [parent] = cli.json("runs", "--tenant", tenant, "--agent", "triage")
    assert f"waiting (approval)  runlane approve {request['id']}" in cli("show", parent["id"]).stdout
    cli("reject", request["id"], "No proof.", "--by", "dana")
    cli("tail", parent["id"])
    assert outline(cli("show", parent["id"]).stdout).replace(f" · tenant {tenant}", "").splitlines() == [
        "triage  completed · T · N tokens",
        "run ID",
        "├── user  Refund A-101",
        '├── classifier(input="Refund A-101")  completed · T · N tokens',
        "│   run ID",
        "│   ├── scripted-stand-in  step 1 · T · N in, N out",
        '│   └── answer  {"desks": ["support"]}',
        '├── support(input="Refund A-101")  completed · T · N tokens',
        "│   run ID",
        "│   ├── scripted-stand-in  step 1 · T · N in, N out",
        '│   ├── get_order(order_id="A-101")  ok · T',
        '│   │   └── {"id":"A-101","item":"espresso machine","total":249.0,"status":"delivered","age_days":9}',
        "│   ├── scripted-stand-in  step 2 · T · N in, N out",
        '│   ├── refund(order_id="A-101", amount=249.0)  refused',
        "│   │   ├── rejected by dana  No proof. · after T",
        "│   │   └── Error: Staff rejected this call, so it did not run. Reason: No proof.",
        "│   ├── scripted-stand-in  step 3 · T · N in, N out",
        "│   └── answer  Sorry, I couldn't do that. Staff rejected this call, so it did not run. Reason: No proof.",
        "└── answer  Sorry, I couldn't do that. Staff rejected this call, so it did not run. Reason: No proof.",
    ]
    [trace] = cli.json("show", parent["id"])
    assert trace["children"][request["run_id"]]["events"][-1]["effects"][0]["outcome"] == "refused"

    cli("delete", request["run_id"])
    assert 'support(input="Refund A-101")  ok' in cli("show", parent["id"]).stdout
    cli("tail", parent["id"])


def test_long_values_are_cut_unless_asked_for_whole(cli):
    text = "word " * 1000 + "end"
    [result] = cli.json("submit", "parrot", text, "--wait")
    brief = cli("show", result["run_id"]).stdout
    assert "more characters" in brief
    assert len(brief) < 4000
    assert cli("show", result["run_id"], "--full").stdout.count(text) == 4


def test_text_from_outside_stays_text(cli, tenant):
    place = ("--tenant", f"[/x]{tenant}")
    followed = cli("submit", "parrot", HOSTILE, "--follow", "--stream", "--thread", "t", *place)
    [run] = cli.json("runs", *place)
    others = [("runs", *place), ("show", run["id"]), ("wait", run["id"]), ("thread", "show", "t", *place)]
    for printed in (followed.output, *(cli(*command).output for command in others)):
        assert "[bold red]x[/] [/oops] :smile: \\x1b]0;title\\x07\\x9b2J\\u202e\\rover" in printed
        assert printed.replace("\n", "").isprintable()
    assert cli("wait", run["id"], "--json").stdout.strip().isprintable()
    assert cli.json("wait", run["id"])[0]["output"] == HOSTILE


def test_runs_filters_and_pages(cli, tenant):
    with SyncClient(cli.url) as client:
        client.submit_many([{"agent": "later", "input": "hi", "tenant": tenant, "delay": 3600}] * 1001)
    cli("submit", "parrot", "the newest", "--tenant", tenant, "--wait")

    def count(*filters):
        return len(cli.json("runs", "--tenant", tenant, "--limit", "5000", *filters))

    assert (count(), count("--agent", "parrot", "--since", "1h"), count("--status", "completed")) == (1002, 1, 1)
    assert (count("--until", "1h"), count("--since", "2999-01-01")) == (0, 0)
    listed = cli("runs", "--tenant", tenant, "-n", "2")
    heading, newest, _ = listed.stdout.splitlines()
    assert newest[heading.index("STATUS") :].startswith("completed")
    assert newest[heading.index("INPUT") :] == "the newest"
    assert "Raise --limit" in listed.stderr


def test_a_thread_is_read_and_deleted_within_its_tenant(cli, tenant):
    for text in ("I want a refund", "A-103"):
        cli("submit", "support", text, *ME, "--thread", "help", "--tenant", tenant, "--wait")
    said = cli("thread", "show", "help", "--tenant", tenant).stdout.splitlines()
    assert said[:3] == [
        "user   I want a refund",
        "agent  Which order is it? Its number looks like A-100.",
        "user   A-103",
    ]
    assert "past the 30 days" in said[-1]
    assert "no thread 'help'" in cli("thread", "delete", "help", code=1).stderr
    cli("thread", "delete", "help", "--tenant", tenant)
    cli("thread", "show", "help", "--tenant", tenant, code=1)


@given(st.text(st.characters(max_codepoint=0x2100) | st.characters(categories=["Cs"])))
def test_safe_text_holds_no_control_character(text):
    plain = safe(text).plain
    assert not re.search("[\x00-\x1f\x7f-\x9f\u202a-\u202e]", plain)
    assert plain.encode() or not text
    assert plain == text or not text.isprintable()


@given(st.integers(0, 999), st.integers(0, 999), st.integers(0, 999))
def test_durations_add_up(hours, minutes, seconds):
    assert duration(f"{hours}h{minutes}m {seconds}s") == duration(str(hours * 3600 + minutes * 60 + seconds))


def test_times_are_ages_or_dates():
    assert moment("2h") == pytest.approx(time.time() - 7200, abs=60)
    assert moment("2027-01-01T01:00+01:00") == moment("2027-01-01 00:00Z") == 1798761600


@pytest.mark.parametrize("text", ["5", "yesterday", "01/02/2027", "999999999w"])
def test_an_unclear_time_is_refused(cli, text):
    assert "neither an age" in cli("runs", "--since", text, code=2).stderr


def test_a_value_is_json_only_where_it_plainly_is():
    typed = ["a=7", "b=007", "c=12e3", "d=no", "e=true", 'f="7"', "g=[1]", "h=x=y", "i=", "j=-1.5"]
    assert list(fields(typed, "--set").values()) == [7, "007", "12e3", "no", True, "7", [1], "x=y", "", -1.5]
    assert fields(["zip=12345"], "--set", like={"zip": "90210"}) == {"zip": "12345"}


def test_staff_see_the_message_of_a_tools_exception(cli, tenant):
    with SyncClient(cli.url) as client:
        run = client.submit("cashier", "order-1", tenant=tenant)
        run.result(timeout=30)
        client.release_key("charge", "order-1", tenant=tenant)  # other tests list every key that is in doubt
    [_, below_the_call] = cli("show", run.id).stdout.split('charge(order="order-1")')
    assert "the line went dead" in below_the_call.partition("step 2")[0]


def test_threads_are_imported_and_listed(cli, tenant, tmp_path):
    history, theirs = tmp_path / "history.json", ("--tenant", tenant)
    history.write_text(json.dumps([{"role": "user", "content": HOSTILE}]), encoding="utf-8-sig")
    assert cli.json("thread", "import", "u7/a", str(history), *theirs)[0]["messages"] == 1
    cli("thread", "import", "u8/a", "-", *theirs, input=cli("thread", "show", "u7/a", "--json", *theirs).stdout)
    assert [one["preview"] for one in cli.json("threads", "--prefix", "u8/", *theirs)] == [HOSTILE]
    listing = cli("threads", *theirs).stdout
    assert "u7/a" in listing and "u8/a" in listing and "\x1b" not in listing


def test_a_trace_says_where_middleware_changed_the_users_earlier_words(cli):
    run_id = asyncio.run(retried_under_redaction(cli.url))
    assert re.search(r"earlier messages screened\W+1 changed", cli("show", run_id).stdout)
