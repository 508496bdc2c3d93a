"""Replies that `transformers` generates. Each stands as its tokens' log-probabilities."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch
from adapters import ALL, trained
from families import base
from tiny import Json, finish
from transformers import AutoTokenizer

PROMPT = [(37 * index + 11) % 300 for index in range(20)]
ENDS = list(range(3, 300, 9))
BEAMS: Json = {"num_beams": 4, "stop_token_ids": ENDS}
SETTINGS: list[Json] = [
    {"max_new_tokens": 60},
    {"max_length": 27},
    {"max_length": 27, "max_new_tokens": 9},
    {"stop_token_ids": ENDS},
    {"repetition_penalty": 1.4},
    {"no_repeat_ngram_size": 2, "logit_bias": {"7": 9.0, "8": 9.0, "9": 9.0}},
    {"num_beams": 3, "n": 3, "max_new_tokens": 40},
    {"num_beams": 16, "n": 2, "max_new_tokens": 8},
    {**BEAMS, "n": 4},
    {**BEAMS, "n": 4, "early_stopping": True},
    {**BEAMS, "n": 2, "early_stopping": "never", "length_penalty": 2.0},
    {**BEAMS, "n": 4, "length_penalty": 0.0},
    {**BEAMS, "length_penalty": -1.0, "repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
]
DRAWS: list[Json] = [
    {"temperature": 0.7, "top_k": 3, "max_new_tokens": 2},
    {"temperature": 0.4, "top_k": 0, "top_p": 0.5, "max_new_tokens": 1},
    {"temperature": 0.5, "top_k": 0, "min_p": 0.2, "max_new_tokens": 1},
    {"temperature": 0.8, "top_k": 4, "num_beams": 2, "max_new_tokens": 2},
]


def logprobs(model: Any, prompt: list[int], reply: list[int]) -> list[float]:
    with torch.no_grad():
        rows = model(input_ids=torch.tensor([prompt + reply])).logits[0, -len(reply) - 1 : -1].log_softmax(-1)
    return [float(row[token]) for row, token in zip(rows, reply, strict=True)]


def generate(model: Any, case: Path, fields: Json, times: int = 1) -> list[tuple[int, ...]]:
    settings, tokenizer = dict(fields), AutoTokenizer.from_pretrained(case / "model")
    ends, prompts = settings.pop("stop_token_ids", []), torch.tensor([PROMPT] * times)
    biases = [[[int(token)], bias] for token, bias in settings.pop("logit_bias", {}).items()]
    made = model.generate(
        input_ids=prompts,
        attention_mask=torch.ones_like(prompts),
        num_return_sequences=settings.pop("n", 1),
        do_sample="temperature" in settings,
        eos_token_id=ends or None,
        pad_token_id=0,
        sequence_bias=biases or None,
        # Rows that only pad the embedding are never said.
        suppress_tokens=list(range(len(tokenizer), 544)),
        **settings,
    )
    replies = made[:, len(PROMPT) :].tolist()
    lengths = [next((at + 1 for at, token in enumerate(one) if token in ends), None) for one in replies]
    return [tuple(one[:length]) for one, length in zip(replies, lengths, strict=True)]


def replies(model: Any, case: Path, settings: list[Json]) -> list[Json]:
    settings = [own if "max_length" in own else {"max_new_tokens": 24, **own} for own in settings]
    return [
        {"fields": own, "choices": [logprobs(model, PROMPT, list(one)) for one in generate(model, case, own)]}
        for own in settings
    ]


def make(root: Path) -> None:
    for family in ["llama3", "granite-moe", "gemma3", "phi3", "gpt2", "bloom"]:
        case = root / family
        model, encode = base(case, family)
        more: Json = {
            "replies": replies(model, case, SETTINGS),
            "echo": logprobs(model, PROMPT[:1], PROMPT[1:]),
        }
        for own in DRAWS if family == "llama3" else []:
            counts = Counter(generate(model, case, own, 4000))
            shares = [(logprobs(model, PROMPT, list(one)), count / 4000) for one, count in counts.items()]
            more.setdefault("draws", []).append({"fields": own, "shares": shares})
        if family != "granite-moe":
            adapted = trained(base(case, family)[0], **ALL, fan_in_fan_out=family == "gpt2")
            adapted.save_pretrained(case / "adapter")
            more["adapted"] = replies(adapted, case, SETTINGS[:1])
        finish(case, model, encode, prompt=PROMPT, **more)
