"""The example's page, when a response is not what the router meant to send. No server is needed."""

import json

from playwright.sync_api import expect, sync_playwright

from tests.support.processes import CHROMIUM, ROOT, require

STATIC = ROOT / "examples/chat/static"
SORRY = {"type": "TEXT_MESSAGE_CONTENT", "messageId": "m", "delta": "Sorry."}


def stream(*events):
    return {"body": "".join(f"data: {json.dumps(event)}\n\n" for event in events)}


def test_it_offers_to_try_again_unless_the_run_has_ended():
    responses = [
        stream({"type": "RUN_STARTED"}),
        stream({"type": "RUN_ERROR", "message": "Not now."}),
        {"status": 502, "body": "<html>"},
        stream(SORRY, {"type": "RUN_ERROR", "message": "Sorry."}),
    ]
    with sync_playwright() as playwright:
        options = {"executable_path": require(*CHROMIUM), "args": ["--disable-background-networking"]}
        page = playwright.chromium.launch(**options).new_page()
        page.route("**/*", lambda route: route.fulfill(path=STATIC / route.request.url.rpartition("/")[2]))
        page.route("**/chat", lambda route: route.fulfill(json={"chats": []}))
        page.route("**/chat/ag-ui", lambda route: route.fulfill(**responses.pop(0)))
        page.goto("http://localhost/index.html")
        for words in ("The connection was lost.", "Not now.", "The server answered 502."):
            expect(page.locator(".error")).to_have_text(words, timeout=20_000)
            page.get_by_role("button", name="Try again").click()
        expect(page.get_by_role("log")).to_have_text("Sorry.Regenerate", timeout=20_000)
