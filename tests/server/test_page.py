"""The chat page, in Chromium."""

import os
import re
import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from scripted import saying, spell
from served import PNG, pausing, serving, until

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium")
expect.set_options(timeout=30_000)

DELIVER = """([kind, data]) => {
    const files = new DataTransfer();
    const bytes = Uint8Array.from(atob(data), (c) => c.charCodeAt(0));
    files.items.add(new File([bytes], "a.png", {type: "image/png"}));
    const options = {bubbles: true, cancelable: true, dataTransfer: files, clipboardData: files};
    const event = new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options);
    document.getElementById("text").dispatchEvent(event);
}"""


@pytest.fixture(scope="module")
def model(thinker):
    return thinker


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--no-proxy-server"])


@pytest.fixture
def visit(browser):
    """Open the page. It may raise no error, and ask for nothing but the server's own routes."""
    faults, contexts = [], []

    def visit(server, **options):
        contexts.append(browser.new_context(**options))
        page, ours = contexts[-1].new_page(), rf"{server.url}/(|page/.*|v1/models|api/chat)|data:.*"
        page.on("pageerror", faults.append)
        page.on("request", lambda r: re.fullmatch(ours, r.url) or faults.append(r.url))
        page.goto(server.url)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not faults


def send(page, text):
    expect(page.get_by_label("Model")).not_to_have_value("")
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def finished(page):
    expect(page.get_by_role("button", name="Retry")).to_be_visible()
    return page.locator(".assistant").last


def test_a_conversation_is_answered_retried_kept_and_deleted(model, server, steer, visit):
    page = visit(server)
    steer(lambda: saying(model, "<think>", "Hm?", "</think>", "Four"))
    send(page, "2 + 2?")
    reply = finished(page)
    expect(reply.locator(".text")).to_have_text("Four")
    expect(reply.locator("footer")).to_contain_text(
        re.compile(r"tiny · 9 tokens · [\d.]+ tokens/s")
    )
    expect(reply.get_by_text("Hm?")).to_be_hidden()
    reply.get_by_text("Thoughts").click()
    expect(reply.get_by_text("Hm?")).to_be_visible()
    steer(lambda: saying(model, "Five"))
    page.get_by_role("button", name="Retry").click()
    expect(finished(page).locator(".text")).to_have_text("Five")
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("article")).to_have_count(0)
    page.reload()
    page.get_by_role("button", name="2 + 2?", exact=True).click()
    expect(page.locator("article .text")).to_have_text(["2 + 2?", "Five"])
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("article, #chats li")).to_have_count(0)


def test_a_reply_streams_and_escape_stops_it(model, served, server, steer, visit):
    release, turns = threading.Event(), iter(range(10**6))
    wait = pausing(lambda: next(turns) < 5 or release.wait(60))
    steer(lambda: wait | {"logit_bias": {spell(model, b"a")[0]: 1000}})
    page = visit(server)
    try:
        send(page, "Hi")
        expect(page.locator(".assistant .text")).to_have_text("aaaaa")
        expect(page.get_by_role("button", name="Stop")).to_be_visible()
        page.keyboard.press("Escape")
        expect(finished(page)).to_contain_text("stopped")
        server.wait_for(running=0)
    finally:
        release.set()
    until(lambda: served.streams[-1].reply.finish_reason == "cancelled")


def test_markdown_is_rendered_and_markup_stays_text(model, server, steer, visit):
    markup = "<img src=x onerror=alert(1)><script>alert(1)</script> [a](javascript:alert%281%29)"
    parts = ["# T", "**b** *i* `c<` a_b_c 2*3*4", "3. x\n   - y\n4. z", "```py\n<b>\n\n  1\n```"]
    parts += ["|h|\n|-|\n|d|", "> q", f"![cat]({server.url}/cat.png)", markup]
    steer(lambda: saying(model, "\n\n".join(parts)))
    page = visit(server, bypass_csp=True)  # so that only the page's own care is tested
    send(page, markup)
    text = finished(page).locator(".text")
    found = {"h1": "T", "strong": "b", "em": "i", "p code": "c<", "ol[start='3'] ul": "y"}
    found |= {"th": "h", "td": "d", "blockquote": "q", "a": "cat", "pre": "<b>\n\n  1"}
    assert {selector: text.locator(selector).text_content() for selector in found} == found
    expect(text.locator("ol > li")).to_have_count(2)
    expect(page.locator("#messages").get_by_text(markup)).to_have_count(2)
    expect(page.locator("body :is(img, script, b)")).to_have_count(0)


def test_a_dropped_or_pasted_image_is_sent_and_a_refusal_can_be_mended(model, server, steer, visit):
    page = visit(server)
    expect(page.get_by_label("Model")).to_have_value("tiny")
    for kind in ("drop", "paste"):
        page.evaluate(DELIVER, [kind, PNG])
    expect(page.locator("#attached img")).to_have_count(2)
    with page.expect_request("**/api/chat") as sent:
        send(page, "What is this?")
    assert (
        sent.value.post_data_json["messages"][0]["images"] == [f"data:image/png;base64,{PNG}"] * 2
    )
    expect(finished(page).locator(".error")).to_contain_text("image")
    page.get_by_role("button", name="Edit").click()
    for _ in range(2):
        page.get_by_role("button", name="Remove this image").first.click()
    steer(lambda: saying(model, "Text"))
    page.get_by_role("button", name="Send").click()
    expect(page.locator("article .text")).to_have_text(["What is this?", "Text"])


def test_a_dark_phone_gives_a_key_and_chooses_a_model(model, served, steer, visit):
    steer(lambda: saying(model, f"```\n{'x' * 200}\n```\n{'y' * 200}"))
    with serving(served, {"poet": served}, api_keys=["secret"]) as server:
        page = visit(server, viewport={"width": 360, "height": 640}, color_scheme="dark")
        for key, refusal in [("wrong", ""), ("secret", "The server refused that key.")]:
            expect(page.locator("#refused")).to_have_text(refusal)
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        page.get_by_label("Model").select_option("poet")
        send(page, "Hi")
        expect(finished(page).locator("footer")).to_contain_text("poet")
    assert page.evaluate("document.getElementById('scroller').scrollWidth") <= 360
    expect(page.locator("body")).to_have_css("background-color", "rgb(23, 26, 23)")
    expect(page.get_by_role("button", name="New chat")).to_be_hidden()
    page.get_by_role("button", name="Chats").click()
    expect(page.get_by_role("button", name="New chat")).to_be_visible()
