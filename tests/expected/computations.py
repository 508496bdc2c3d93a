"""Writes what a chat template of `transformers` computes with a request's numbers.

pip install transformers jinja2
python tests/expected/computations.py
"""

import json
from pathlib import Path

import transformers
from tokenizers import Tokenizer, models

# Each is rendered by itself, with the variables below.
COMPUTATIONS = [
    "{{ small > 0 }} {{ small < 0.001 }} {{ small == 1e-7 }} {{ 0 < small < 1 }} {{ small in [1e-7] }}",
    "{{ small * 2 }} {{ small + 1 }} {{ -small }} {{ large / 4 }} {{ large - 1 }} {{ small | round(3) }}",
    "{{ large | int }} {{ -small | abs }} {{ [1, small, large] | sort }} {{ [small, 1] | min }}",
    "{{ 'a' ~ small * 2 ~ 'b' }} {{ (small + small) ~ (large if small else 1) }} {{ 1 / 10000000 ~ '' }}",
    "{{ 'é' ~ [small, {'k': {'l': large}}] }} {{ (small, 1) }} {{ {'k': small} | string }}",
    "{{ small | trim }} {{ small | safe }} {{ small | upper }} {{ small | replace('e', 'x') }}",
    "{{ [small, 2] | map('string') | join(' ') }} {{ {'k': small}.values() | join }}",
    "{% macro show(x, y='' ~ large) %}{{ x ~ y }}{% endmacro %}{% set z = small ~ '' %}{{ show(z) }}",
    "{{ '%s %.9f' | format(small, small) }} {{ '{} {}'.format(small, large) }}",
    "{{ '{}'.format([small]) }} {{ '%s' | format({'k': large}) }}",
    "{{ long > 0 }} {{ negative < 0 }} {{ long > negative }} {{ long > 1e60 }} {{ 1e39 < long <= long }}",
    "{{ long == 1e40 }} {{ long + 1 > long }} {{ long != long + 0 }} {{ long == 'a' }} {{ long in [long] }}",
    "{{ long + 1 }} {{ 1 - long }} {{ 2 * long + 3 * 4 }} {{ -long }} {{ long ** 2 }} {{ long - long }}",
    "{{ negative // 7 }} {{ negative % 7 }} {{ long % -7 }} {{ long / 4 }} {{ long * 0.5 }}",
    "{{ negative | abs }} {{ long | int }} {{ long | float }} {{ long | round }} {{ long is odd }}",
    "{{ [1, negative, long, 1e60] | sort }} {{ [1, negative] | min }} {{ [1e60, long] | max }}",
    "{{ [long, 1] | sum }} {{ [negative, 1] | select('gt', 0) | list }} {{ negative is lt(0) }}",
    "{{ 'n' ~ long ~ small + '!' }} {{ ('<' | safe) + '<' ~ (long + 1) }} {{ not long < 0 and 'a' < 'b' }}",
]
# A template runs in another way once a request has an integer past 128 bits, so both ways are tried.
FLOATS = '"small": 1e-7, "large": 1.5e20'
INTEGERS = f'"long": {10**40 + 1}, "negative": {-(10**45) - 3}'


def computations() -> list[dict[str, str]]:
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    cases = []
    for template in COMPUTATIONS:
        sets = [f"{{{FLOATS}, {INTEGERS}}}"]
        if "long" not in template and "negative" not in template:
            sets.append(f"{{{FLOATS}}}")
        for variables in sets:
            text = tokenizer.apply_chat_template(
                [{"role": "user", "content": "Hi"}],
                chat_template=template,
                tokenize=False,
                **json.loads(variables),
            )
            cases.append({"template": template, "variables": variables, "text": str(text)})
    return cases


if __name__ == "__main__":
    values = {"transformers": transformers.__version__, "cases": computations()}
    Path(__file__).with_name("computations.json").write_text(json.dumps(values, indent=1) + "\n")
