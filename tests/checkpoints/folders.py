"""Folders with the files and keys that fine-tuning tools leave, and what `AutoTokenizer` makes of them.

The cases in `built/` have weights. Those in `read/` are only tokenizers.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import vocabularies as words
from templates import CHATS
from tiny import LLAMA, TEXTS, Json, create, edit, finish, write
from transformers import AutoModelForCausalLM, AutoTokenizer

Change = Callable[[Path], object]

SAMPLES = [
    *TEXTS,
    " a space first",
    "One<s>two</s> three <|end|> four <|new|> five<|endoftext|>SIX [SEP] Köln",
]
NAMES = "{{ bos_token }}|{{ eos_token }}|{{ image_token }}|{{ messages[0].content }}"
FOR_TOOLS = "{{ tools[0].function.name }}? " + words.TEMPLATE
SAFE = """{# it's | safe + #}{% set quoted = '"q"' | safe %}{% for m in messages %}
{{ '<a>' | safe + m.content + "'&" }} {{- m.content + quoted ~ '<' }}{{ '<' ~ quoted }}
{{ '<' + quoted if m.role else '' }}
{% set sum = loop.index + 1 %}{{ sum + 2 * 3 }}{{ loop.index - 1 + 1 }}
{{ ([1] + [2]) | length }}{{ 1e+2 | int }}
{% if 'e' in m.role + '<' and not m.role + 's' == 'users' %}
{{ {'k': {'a + b': '<' + quoted}['a + b']}.k }}{% endif %}
{% raw %}{{ a + b }}{% endraw %}{{ (m.role + '>')[1:loop.index + 5] + quoted -}} {% endfor %}"""
CONFIG, MAP = "tokenizer_config.json", "special_tokens_map.json"


def read(path: Path) -> Any:
    return json.loads(path.read_text())


def without(path: Path, *keys: str) -> None:
    write(path, {key: value for key, value in read(path).items() if key not in keys})


def keys(**changes: Any) -> Change:
    return lambda folder: edit(folder / CONFIG, **changes)


def file(name: str, contents: Any) -> Change:
    def change(folder: Path) -> None:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(contents if isinstance(contents, str) else json.dumps(contents))

    return change


def no_template_file(folder: Path) -> None:
    (folder / "chat_template.jinja").unlink()


def only_in_vocabulary(folder: Path) -> None:
    """`</s>` and `<|end|>` have the ids 500 and 501, and are no added tokens."""
    definition = read(folder / "tokenizer.json")
    definition["model"]["vocab"] |= {"</s>": 500, "<|end|>": 501}
    write(folder / "tokenizer.json", {**definition, "added_tokens": []})


def older_llama(folder: Path) -> None:
    """As `transformers` 4 saved Llama 2's."""
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    normalizer = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]}
    edit(folder / "tokenizer.json", normalizer=normalizer, pre_tokenizer=None)


def large_mistral(folder: Path) -> None:
    definition = read(folder / "tokenizer.json")
    definition["model"]["vocab"] |= {"</s>": 500} | {f"filler{id}": id for id in range(501, 100_100)}
    write(folder / "tokenizer.json", definition)
    write(folder / "config.json", {"model_type": "mistral", "transformers_version": "4.50.0"})


def cased(folder: Path) -> object:
    return words.word_piece(folder, lower_case=False)


def uncased(folder: Path) -> object:
    return words.word_piece(folder, lower_case=True)


def listed(id: int, content: str, **flags: bool) -> Json:
    return {str(id): {"content": content, "special": True, "normalized": False, **flags}}


names = file("chat_template.jinja", NAMES)
tool_use = file("additional_chat_templates/tool_use.jinja", FOR_TOOLS)
BUILT: dict[str, list[Change]] = {
    "tool-use-file": [words.plain, tool_use],
    "default-file": [words.plain, file("additional_chat_templates/default.jinja", NAMES), tool_use],
    "special-in-vocabulary": [words.plain, only_in_vocabulary, keys(additional_special_tokens=["<|end|>"])],
    "added-tokens-file": [words.plain, file("added_tokens.json", {"<|new|>": 501})],
    "llama-without-prefix": [words.llama2, keys(add_prefix_space=False)],
}
READ: dict[str, list[Change]] = {
    "safe-text": [words.plain, file("chat_template.jinja", SAFE)],
    "template-map": [
        words.plain,
        no_template_file,
        keys(chat_template={"default": NAMES, "tool_use": FOR_TOOLS}),
    ],
    "file-over-list": [words.plain, keys(chat_template=[{"name": "tool_use", "template": FOR_TOOLS}])],
    "listed-in-vocabulary": [
        words.plain,
        only_in_vocabulary,
        keys(added_tokens_decoder=listed(500, "</s>") | listed(501, "<|end|>", lstrip=True)),
    ],
    "listed-with-other-flags": [words.plain, keys(added_tokens_decoder=listed(500, "</s>", rstrip=True))],
    "extra-list": [words.plain, only_in_vocabulary, keys(extra_special_tokens=["<|new|>", "<|end|>"])],
    "extra-map": [words.plain, names, keys(extra_special_tokens={"image_token": "<|new|>"})],
    "new-tokens-in-order": [words.plain, keys(pad_token="<|new|>", unk_token="<|end|>", bos_token="<s>")],
    "map-over-config": [
        words.plain,
        names,
        only_in_vocabulary,
        file(MAP, {"eos_token": {"content": "<|end|>", "lstrip": True, "normalized": False}}),
    ],
    "list-over-older-files": [
        words.plain,
        names,
        keys(added_tokens_decoder=listed(500, "</s>")),
        file(MAP, {"eos_token": "<|end|>", "bos_token": "<s>"}),
        file("added_tokens.json", {"<|new|>": 501}),
    ],
    "names-of-the-class": [
        words.gpt2,
        names,
        lambda folder: without(folder / CONFIG, "bos_token", "eos_token"),
    ],
    "gpt2-prefix": [words.gpt2, keys(add_prefix_space=True)],
    "generic-prefix": [words.plain, keys(add_prefix_space=True)],
    "llama-legacy": [words.llama2, keys(legacy=True)],
    "llama-not-legacy": [words.llama2, older_llama, keys(legacy=False)],
    "llama-bos-of-the-file": [words.llama2, keys(add_bos_token=False, add_eos_token=True)],
    "mistral-ignores-the-class": [
        words.llama2,
        keys(add_prefix_space=False),
        file("config.json", {"model_type": "mistral"}),
    ],
    "mistral-regex": [words.plain, large_mistral, keys(fix_mistral_regex=True)],
    "bert-lower-case": [cased, keys(do_lower_case=True)],
    "bert-upper-case": [uncased, keys(do_lower_case=False)],
    "bert-accents": [uncased, keys(strip_accents=False, tokenize_chinese_chars=False)],
    "roberta-prefix": [words.unigram, keys(add_prefix_space=False)],
}


def answers(folder: Path) -> Json:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = [{"text": text, "ids": tokenizer(text)["input_ids"]} for text in SAMPLES]
    chats = []
    for chat in CHATS[:3] if tokenizer.chat_template else []:
        prompt = tokenizer.apply_chat_template(
            chat["messages"], chat.get("tools"), add_generation_prompt=True
        )
        chats.append({**chat, "ids": prompt["input_ids"]})
    return {"texts": texts, "chats": chats}


def other_weights(case: Path, index: bool) -> None:
    """`transformers_weights` names the model, and `model.safetensors` is another."""
    folder = case / "model"
    model = create(folder, LLAMA)
    model.lm_head.weight.data.neg_()
    model.save_pretrained(case / "saved", max_shard_size="200KB" if index else "1GB")
    for path in (case / "saved").glob("model*"):
        path.rename(folder / path.name.replace("model.", "tuned."))
    edit(folder / "config.json", transformers_weights="tuned.safetensors" + ".index.json" * index)
    finish(case, AutoModelForCausalLM.from_pretrained(folder), words.plain(folder))


def make(root: Path) -> None:
    for group, cases in [("built", BUILT), ("read", READ)]:
        for name, changes in cases.items():
            case = root / group / name
            (case / "model").mkdir(parents=True)
            if group == "built":
                create(case / "model", LLAMA)
            for change in changes:
                change(case / "model")
            write(case / "_spec.yaml", {"model": {"path": "./model"}})
            write(case / "expected.json", answers(case / "model"))
    other_weights(root / "weights/file", index=False)
    other_weights(root / "weights/index", index=True)
