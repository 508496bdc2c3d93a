"""Numbers in a request, as a template of `transformers` prints them."""

import json
import random
import struct
from pathlib import Path

import transformers
import vocabularies as words
from tiny import write

TEMPLATE = """{% if tools %}{{ tools | tojson }}{{ tools[0].function.parameters }}{% endif %}
{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}
{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}
{% for x in listed %}{{ x }} {{ x | string }} {{ '<' ~ x }} {{ x | tojson }}
{{ x is number }} {{ x is float }} {{ x is integer }} {{ x is mapping }} {{ x | float }}
{% endfor %}{{ listed | join(',') }} {{ 1 / 10000000 }} {{ [1 / 30000] | tojson }}"""
# As a client may spell them, which is not always as Python does.
NUMBERS = (
    "1e-7 1E-05 0.0001 0.00009 2.5e-300 1e15 1e16 -1.5E+16 1e100 -0.0 100.0 0.1 7 1e20 100000000000000000000 "
    "18446744073709551615 18446744073709551616 18446744073709551617 -9223372036854775809 "
    "0.12345678901234567890123 123456789012345678901234567890123456789012345678901234567890"
)


def make(root: Path) -> None:
    root.mkdir(parents=True)
    draw = random.Random(0)
    floats = [struct.unpack("d", struct.pack("Q", draw.getrandbits(62)))[0] for _ in range(12)]
    listed = f"[{', '.join(NUMBERS.split() + [repr(number) for number in floats])}]"
    arguments = f'{{"all": {listed}, "text": "\\"18446744073709551617\\\\"}}'
    schema = '{"type": "object", "properties": {"n": {"minimum": 1e-7, "maximum": 36893488147419103233}}}'
    tools = [{"type": "function", "function": {"name": "f", "parameters": json.loads(schema)}}]
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": json.loads(arguments)}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words.byte_level())
    text = tokenizer.apply_chat_template(
        messages, tools, chat_template=TEMPLATE, tokenize=False, listed=json.loads(listed)
    )
    case = {"template": TEMPLATE, "listed": listed, "arguments": arguments, "schema": schema, "text": text}
    write(root / "case.json", case)
