"""A chat in Open WebUI's page, through OpenAI's API or Ollama's. Arguments: PROGRAM URL API.

The parrot calls the built-in tool `calculate_timestamp`. Once the prompt has a tool's result, it says `END.`.
"""

import os
import socket
import subprocess
import sys
import time

from playwright.sync_api import expect, sync_playwright

program, url, api = sys.argv[1:]
CONNECTIONS = {
    "openai": {"OPENAI_API_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "unused", "ENABLE_OLLAMA_API": "false"},
    "ollama": {"OLLAMA_BASE_URL": url, "ENABLE_OPENAI_API": "false"},
}
settings = {
    **CONNECTIONS[api],
    # By default its data would go into the installed package.
    "DATA_DIR": os.getcwd(),
    "DEFAULT_MODELS": "tiny",
    "WEBUI_AUTH": "false",
    # It neither looks for updates nor downloads an embedding model.
    "OFFLINE_MODE": "true",
    "ANONYMIZED_TELEMETRY": "false",
}
with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]


def wait_until_listening(server):
    deadline = time.monotonic() + 300
    while True:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        assert server.poll() is None and time.monotonic() < deadline, "Open WebUI did not start"
        time.sleep(0.2)


command = [program, "serve", "--host", "127.0.0.1", "--port", str(port)]
with subprocess.Popen(command, env=os.environ | settings) as server, sync_playwright() as playwright:
    try:
        wait_until_listening(server)
        page = playwright.chromium.launch(executable_path=os.environ["ENGINERY_TEST_CHROMIUM"]).new_page()
        page.goto(f"http://127.0.0.1:{port}/")
        page.get_by_role("button", name="Okay, Let's Go!").click(timeout=120_000)
        page.locator("#chat-input").fill("Hello")
        page.keyboard.press("Enter")
        expect(page.locator("#response-content-container")).to_contain_text("END.", timeout=120_000)
        # The stored chat shows that the tool ran, and did not merely fail.
        chat = page.url.replace("/c/", "/api/v1/chats/")
        deadline = time.monotonic() + 120
        while "calculated_timestamp" not in (stored := page.request.get(chat).text()):
            assert time.monotonic() < deadline, stored
            time.sleep(0.2)
    finally:
        server.kill()
