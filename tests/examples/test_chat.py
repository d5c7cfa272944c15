"""The chat example, started by its one command and used in a browser as the guide says."""

import re
import subprocess
import sys

from playwright.sync_api import expect, sync_playwright

from tests.support.processes import CHROMIUM, ROOT, free_port, require


def test_its_glue_is_under_twenty_lines():
    assert len([line for line in (ROOT / "examples/chat/server.py").read_text().splitlines() if line]) < 20


def test_two_users_chat():
    chromium, port = require(*CHROMIUM), free_port()
    command = [sys.executable, "-m", "runlane.examples.chat", "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, sync_playwright() as playwright:
        try:
            page = playwright.chromium.launch(
                executable_path=chromium, args=["--disable-background-networking"]
            ).new_page()
            assert any("running on" in line for line in server.stderr)
            page.goto(f"http://127.0.0.1:{port}")
            use(page)
        finally:
            server.kill()


def use(page):
    def press(name):
        page.get_by_role("button", name=name).click()

    def say(text):
        page.get_by_label("Message").fill(text)
        press("Send")

    def shows(text):
        expect(page.get_by_role("log")).to_contain_text(text, timeout=20_000)

    press("I want a refund")
    shows("Which order is it?")
    say("A-100")
    shows("Allow refund?")
    page.reload()
    press("Confirm")
    shows("I've refunded $39.00")
    press("Regenerate")
    expect(page.get_by_role("log")).to_have_text(re.compile(r"refundWhich order.*like A-100\.$"), timeout=20_000)
    say("A-100")
    shows("That was done earlier")

    say("<b>Switch to dark mode</b>")
    shows("The page is dark now.")
    shows("<b>")
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    expect(page.get_by_role("link")).to_have_count(1)

    page.route("**/chat/ag-ui", lambda route: (route.fetch(), route.abort()), times=1)  # the reply is lost
    say("Where is order A-101?")
    press("Try again")
    shows("Your espresso machine")
    expect(page.get_by_text("Where is order A-101?", exact=True).and_(page.locator(".user"))).to_have_count(1)

    page.get_by_label("Signed in as").select_option("ben")
    expect(page.get_by_role("link")).to_have_count(0)
    press("Where is order A-102?")
    shows("There is no order A-102 on this account.")
    expect(page.get_by_role("log")).not_to_contain_text("refund")
