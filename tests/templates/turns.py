"""Renders a turn with reasoning and two awkward calls under each template in a folder, with `transformers`.

Prints a JSON list. For each template that writes calls it has the prompt, the reply as a model would
generate it, and the reasoning and the calls that a parser must find there.
"""

import argparse
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2.sandbox
from transformers.utils import chat_template_utils

Json = dict[str, Any]

# The templates come without their tokenizers, so these stand for the models' end tokens.
END_TOKENS = [
    "</s>",
    "<|im_end|>",
    "<|ifm|im_end|>",
    "<seed:eos>",
    "<|END_OF_TURN_TOKEN|>",
    "<|end_of_msg|>",
    "<end_of_sentence>",
    "[e~[",
    "<SPECIAL_12>",
    "<sep>",
    "<｜end▁of▁sentence｜>",
    "<turn|>",
    "<|tool_response>",
    "<|end_of_text|>",
    "<|role_end|>",
    "<|call|>",
    "<|return|>",
    "<|calls|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|eot|>",
    "</assistant>",
    "<｜hy_eos:opensource｜>",
    "<|content_model_end_sampling|>",
    "<|assistant_end|>",
    "<|tools_suffix|>",
]
# Other templates write the first of these within a turn.
OWN_END_TOKENS = {
    "CohereForAI-c4ai-command-r-plus": "<|START_OF_TURN_TOKEN|>",
    "unsloth-Apriel-1.5": "<|end|>",
    "GigaChat3.1": "<|message_sep|>",
    "GigaChat3-": "<|message_sep|>",
}
VARIABLES = {"enable_thinking": True, "reasoning_effort": "high"}
REASONING = 'She asks for "two" things.\nOne is 3 < 4, in {braces}.'
AWKWARD_TEXT = (
    'She said "it\'s fine", then left.\n\tif a < b && c > d: print({"x": [1]})\n'
    "Tromsø, 日本語, مرحبا 🙂 \\d+\n"
    "<think> </think> <tool_call> </tool_call> </parameter> </arg_value> [TOOL_CALLS] }] done"
)
PLAIN_TEXT = "Oslo"


def tools() -> list[Json]:
    def described(schema: Json) -> Json:
        return {**schema, "description": "A value"}

    entry = {"type": "object", "properties": {"key": {"type": "string"}, "weight": {"type": "number"}}}
    options = {"depth": {"type": "integer"}, "entries": {"type": "array", "items": entry}}
    properties = {
        "write_note": {
            "text": described({"type": "string"}),
            "title": described({"type": "string"}),
            "count": described({"type": "integer"}),
        },
        "find_notes": {
            "tags": described({"type": "array", "items": {"type": "string"}}),
            "options": described(
                {"type": "object", "properties": options, "additionalProperties": {"type": "string"}}
            ),
            "exact": described({"type": "boolean"}),
        },
    }
    functions = []
    for name, own in properties.items():
        parameters = {"type": "object", "properties": own, "required": list(own)}
        functions.append({"name": name, "description": "A tool", "parameters": parameters})
    return [{"type": "function", "function": function} for function in functions]


def calls(text: str) -> list[Json]:
    options = {"depth": -2, "entries": [{"key": "a, b: c", "weight": 0.5}]}
    return [
        {"name": "write_note", "arguments": {"text": text, "title": "42", "count": 7}},
        {"name": "find_notes", "arguments": {"tags": ["it's", "日本"], "options": options, "exact": True}},
    ]


def assistant_messages(all_calls: list[Json]) -> Iterator[tuple[Json, list[Json]]]:
    """The forms that templates want the message in, the most complete first."""
    for written in (all_calls, all_calls[:1]):
        for as_text in (False, True):
            for content in ("", None):
                entries = []
                for index, call in enumerate(written):
                    arguments = (
                        json.dumps(call["arguments"], ensure_ascii=False) if as_text else call["arguments"]
                    )
                    function = {"name": call["name"], "arguments": arguments}
                    entries.append({"id": f"a1B2c3D4{index}", "type": "function", "function": function})
                reasoning = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], REASONING)
                yield {"role": "assistant", "content": content, "tool_calls": entries, **reasoning}, written


def split_turn(prompt: str, whole: str) -> tuple[str, str]:
    """Returns the prompt and the reply. Where the renderings differ, the prompt is what a model gets."""
    shared = os.path.commonprefix([prompt, whole])
    if shared == prompt:
        return prompt, whole[len(prompt) :]
    shared = re.sub(r"<[^<>]*$", "", shared)
    # One template has instructions between the question and its last tag, but only in a prompt.
    reply = whole[len(shared) :].removeprefix("<|CHATBOT_TOKEN|>")
    if REASONING in reply:
        return prompt, reply[reply.index(REASONING) :]
    if prompt.rstrip().endswith("<think>"):
        # The template opens the reasoning, but leaves it out of a turn that is over.
        return prompt, f"{REASONING}\n</think>\n\n{reply}"
    return prompt, reply


def sample(path: Path, text: str) -> Json | None:
    source = path.read_text()
    template = chat_template_utils._compile_jinja_template(source)
    question = {"role": "user", "content": "Note this."}
    ends = END_TOKENS + [token for name, token in OWN_END_TOKENS.items() if path.stem.startswith(name)]
    # One template reads its tools from a variable of its own.
    variables = (
        {**VARIABLES, "functions": json.dumps(tools()), "datetime": "today"}
        if "functools" in source
        else VARIABLES
    )

    def render(messages: list[Json], is_prompt: bool) -> str:
        named = {"bos_token": "<s>", "eos_token": "</s>"}
        return str(
            template.render(
                messages=messages, tools=tools(), add_generation_prompt=is_prompt, **named, **variables
            )
        )

    for message, written in assistant_messages(calls(text)):
        try:
            prompt = render([question], True)
            whole = render([question, message], False)
        except (jinja2.TemplateError, TypeError):
            continue
        prompt, reply = split_turn(prompt, whole)
        if not all(call["name"] in reply for call in written):
            continue
        last_name = reply.rindex(written[-1]["name"])
        stops = [reply.find(end, last_name) for end in ends if end in reply[last_name:]]
        reply = reply[: min(stops, default=len(reply))]
        reasoning = REASONING if REASONING in reply else ""
        return {
            "name": path.stem,
            "path": str(path),
            "ends": ends,
            "tools": tools(),
            "variables": variables,
            "question": question,
            "prompt": prompt,
            "reply": reply,
            "reasoning": reasoning,
            "calls": written,
        }
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--plain", action="store_true", help="use a single word in place of the awkward text")
    options = parser.parse_args()
    # Some templates append to lists, which llama.cpp allows and `transformers` does not. They count too.
    jinja2.sandbox.modifies_known_mutable = lambda obj, attr: False
    text = PLAIN_TEXT if options.plain else AWKWARD_TEXT
    samples = [sample(path, text) for path in sorted(options.folder.glob("*.jinja"))]
    json.dump([found for found in samples if found is not None], sys.stdout)


if __name__ == "__main__":
    main()
