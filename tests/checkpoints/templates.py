"""Chat templates, as `transformers` renders them. TEMPLATES may name a folder with more."""

import datetime
import os
from pathlib import Path
from unittest.mock import MagicMock

import transformers
import vocabularies as words
from tiny import Json, write
from transformers.utils import chat_template_utils

WEATHER: Json = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's weather, in °C & <words>",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Where"},
                "days": {"type": "integer", "description": "How far ahead", "enum": [1, 2]},
            },
            "required": ["city"],
        },
    },
}
CALL: Json = {
    "id": "call12345",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Köln", "days": 2, "exact": True, "ratio": 0.5}},
}
CHATS: list[Json] = [
    {"messages": [{"role": "user", "content": " Hello there \n"}]},
    {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Name a colour."},
            {"role": "assistant", "content": "<think>\nAny.\n</think>\n\nBlue."},
            {"role": "user", "content": 'Why "blue"?'},
        ]
    },
    {"messages": [{"role": "user", "content": "Rain in Köln?"}], "tools": [WEATHER]},
    {
        "messages": [
            {"role": "user", "content": "Rain in Köln?"},
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "content": "Dry, 21 °C", "name": "weather", "tool_call_id": "call12345"},
        ],
        "tools": [WEATHER],
    },
]
TEMPLATES = {
    "date": """{{ bos_token }}{{ strftime_now('%d %b %Y, %-d %B, %A') }}{{ messages[0].content }}""",
    "tools": """{% if tools %}{{ tools | tojson(indent=2) }}{{ tools[0].function | tojson }}{% endif %}
{% for m in messages %}{{ m.role }}={{ m.content }}{{ m.get('tool_call_id', '') }}
{% for call in m.tool_calls or [] %}{{ call.function.arguments | tojson }}
{% for key, value in call.function.arguments.items() %}{{ key }}:{{ value }};{% endfor %}
{% endfor %}{% endfor %}""",
    "strings": r"""{% for m in messages %}{% set text = m.content %}
{{ text.split('</think>')[-1].lstrip('\n') }}|{{ text.strip().upper() }}|{{ m.role.title() }}
{{ text.startswith(('Be', 'Why')) }}|{{ text.replace('e', '3', 1) }}|{{ '-'.join(text.split()) }}
{{ '{}: {x}'.format(m.role, x=2) }}|{{ text[::-1] }}|{{ text.rsplit(' ', 1) }}|{{ text.rsplit(none, 1) }}
{{ text.rpartition('e')[0] }}|{{ text.partition('x') | list }}|{{ text | indent(2, first=true) }}
{{ m.role.removeprefix('us').removesuffix('ant') }}{% endfor %}""",
    "python values": """{{ tools }}|{{ messages[-1] }}|{{ messages | map(attribute='role') | list | string }}
{{ none }} {{ true }} {{ 1 / 2 }} {{ 'a' ~ messages[0] }}
{{ tools is iterable }} {{ tools | length if tools }}""",
    "blocks": """{%- set ns = namespace(count=0) %}
  {% for m in messages %}
    {% generation %}{{ m.content }}{% endgeneration %}
  {% set ns.count = ns.count + 1 %}{% if loop.index > 2 %}{% break %}{% endif %}
{% endfor %}
{{ ns.count }}{{ eos_token }}
""",
}
NOW = datetime.datetime(2025, 1, 15, 12)


def make(root: Path) -> None:
    root.mkdir(parents=True)
    chat_template_utils.datetime = MagicMock(now=lambda *_: NOW)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words.byte_level(), bos_token="<s>", eos_token="</s>"
    )
    folder = os.environ.get("TEMPLATES")
    others = {path.stem: path.read_text() for path in sorted(Path(folder).glob("*.jinja"))} if folder else {}
    cases = []
    for name, template in {**TEMPLATES, **others}.items():
        for chat in CHATS:
            settings = {"chat_template": template, "add_generation_prompt": True}
            try:
                text = tokenizer.apply_chat_template(
                    chat["messages"], chat.get("tools"), tokenize=False, **settings
                )
            except Exception:
                if name in TEMPLATES:
                    raise
                continue
            cases.append({"name": name, "template": template, **chat, "text": text})
    write(root / "cases.json", cases)
