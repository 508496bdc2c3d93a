"""Stands in for the vendors' servers: the few routes that Enginery asks, answered by transformers.

With STAND_IN=wrong it computes another model, as a runtime with a fault would. A stream for the prompt
"hang" never ends.
"""

import argparse
import json
import os
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser()
for word in ("folder", "--host", "--port", "--served-model-name"):
    parser.add_argument(word)
options = parser.parse_known_args()[0]
if "--headless" in sys.argv:
    signal.pause()
model = AutoModelForCausalLM.from_pretrained(options.folder, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(options.folder)
if os.environ.get("STAND_IN") == "wrong":
    model.lm_head.weight.data = model.lm_head.weight.data.roll(1, 0)
print("devices:", os.environ.get("CUDA_VISIBLE_DEVICES"), "process:", os.getpid(), flush=True)


class Routes(BaseHTTPRequestHandler):
    def answer(self, status, text, kind="application/json", missing=0):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(text.encode()) + missing))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.answer(200, "")

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
        name, key = options.served_model_name, os.environ.get("VLLM_API_KEY")
        if name and (asked["model"], self.headers["authorization"]) != (name, f"Bearer {key}"):
            return self.answer(401, "{}")
        if None in asked.values() or asked.get("max_tokens", 0) > 512:
            return self.answer(400, json.dumps({"error": {"message": "out of range", "code": 400}}))
        if "messages" in asked:
            ids = tokenizer.apply_chat_template(asked["messages"], add_generation_prompt=True)["input_ids"]
        else:
            ids = (
                asked["prompt"] if isinstance(asked["prompt"], list) else tokenizer(asked["prompt"]).input_ids
            )
        made = model.generate(
            torch.tensor([ids]), do_sample=False, max_new_tokens=asked.get("max_tokens", 16)
        )
        text = tokenizer.decode(made[0, len(ids) :], skip_special_tokens=True)
        for stop in asked.get("stop", []):
            text = text.split(stop)[0]
        kind = "delta" if asked.get("stream") else "message"
        said = {kind: {"content": text}} if "messages" in asked else {"text": text}
        reply = {
            "model": asked["model"],
            "choices": [{"index": 0, **said, "finish_reason": "stop"}],
            "usage": {"prompt_tokens": len(ids), "completion_tokens": made.shape[1] - len(ids)},
        }
        if not asked.get("stream"):
            return self.answer(200, json.dumps(reply))
        event, kind = f"data: {json.dumps(reply)}\n\n", "text/event-stream; charset=utf-8"
        if asked.get("prompt") == "hang":
            self.answer(200, event, kind, missing=1)
            return threading.Event().wait()
        return self.answer(200, f"{event}data: [DONE]\n\n", kind)


ThreadingHTTPServer((options.host, int(options.port)), Routes).serve_forever()
