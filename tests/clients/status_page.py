"""The status page in Chromium. Arguments: URL, the daemon's folder. ENGINERY_SCREENSHOTS names a folder."""

import os
import sys
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

url, home = sys.argv[1], Path(sys.argv[2])
ENDLESS = """
target: {batch_size: 1, sequence_length: 65536}
validate: {prompts: [&p {prompt: a, contains: b, max_new_tokens: 32768}, *p, *p, *p, *p, *p, *p, *p]}
"""
expect.set_options(timeout=60_000)

with sync_playwright() as playwright:
    page = playwright.chromium.launch(executable_path=os.environ["ENGINERY_TEST_CHROMIUM"]).new_page()
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on(
        "console", lambda line: line.type == "error" and "401" not in line.text and faults.append(line.text)
    )
    page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))

    def look(name):
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), name
        assert page.locator("main img, main b").count() == 0, "outside text became markup"
        if folder := os.environ.get("ENGINERY_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}.png", full_page=True)

    page.goto(url)
    for key in ["wrong", "sesame"]:
        page.get_by_label("needs a key").fill(key)
        page.get_by_role("button", name="Sign in").click()
        if key == "wrong":
            expect(page.get_by_text("That key was not accepted")).to_be_visible()
    expect(page.get_by_role("row", name="tiny suspended")).to_be_visible()

    # New jobs and their progress appear without a reload.
    (home / "jobs/slow.yaml").write_text(f"model: ../model{ENDLESS}")
    (home / "jobs/wrong.yaml").write_text("model: ../model\n<img src=x>: 1")
    expect(page.get_by_role("row", name="wrong failed")).to_contain_text("unknown key `<img src=x>`")
    expect(page.get_by_role("row", name="slow validating").get_by_role("progressbar")).to_be_visible()
    look("jobs")
    (home / "jobs/slow.yaml").unlink()
    page.get_by_label("Filter the jobs").fill("env=prod")
    expect(page.locator("#jobs tbody tr")).to_have_count(1)

    page.get_by_role("link", name="tiny").click()
    expect(page.get_by_role("row", name="generation passed")).to_contain_text('"<B>"')
    for plot in ["Mean KL from the original, in nats", "Size of the weights"]:
        expect(page.get_by_label(plot).locator("circle")).to_have_count(3)
    # After a rollback the page opens on the release, and marks the later engine as not released.
    expect(page.get_by_role("heading", name="Build 1:")).to_contain_text("current release")
    look("report")
    page.get_by_role("link", name="See the later build").click()
    expect(page.get_by_role("heading", name="Build 3:")).to_contain_text("not released")
    expect(page.get_by_role("link", name="See the report of the release")).to_be_visible()
    page.get_by_label("Size of the weights").locator("circle.failed").click()
    expect(page.get_by_role("row", name="prompt failed")).to_contain_text("<img src=x>")
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 390, "height": 800})
    look("refusal-on-a-phone")
    page.emulate_media(color_scheme="light")
    page.set_viewport_size({"width": 1280, "height": 720})

    page.get_by_role("link", name="History").click()
    expect(page.get_by_role("row", name="current")).to_have_count(1)
    look("history")
    page.get_by_role("link", name="Logs").click()
    expect(page.locator("#log")).to_contain_text("released the engine")
    look("logs")

    page.get_by_role("link", name="Chat").click()
    for turn in [1, 2]:
        page.get_by_label("Message").fill("<b>Hello</b>")
        with page.expect_request("**/chat/completions") as sent:
            page.get_by_role("button", name="Send").click()
        expect(page.locator("#conversation .assistant")).to_have_text(["<B>"] * turn)
        assert len(sent.value.post_data_json["messages"]) == 2 * turn - 1
    look("chat")
    assert not faults, faults

    page.context.set_offline(True)
    expect(page.get_by_text("The daemon does not answer")).to_be_visible()
    page.context.set_offline(False)
    expect(page.get_by_text("The daemon does not answer")).to_be_hidden()
