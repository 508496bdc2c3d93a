"""A reply that outgrows its context, which keeps its first tokens as attention sinks."""

from pathlib import Path
from typing import Any

import torch
from families import FAMILIES
from generation import PROMPT
from tiny import LLAMA, create, finish
from transformers import AutoTokenizer

WINDOW, SINKS = 32, 4


def endless(model: Any, size: int) -> list[float]:
    """With one layer, a shifted cache equals one that is computed from the tokens that it has kept."""
    kept, found = [*PROMPT, *PROMPT[::-1]], []
    for _ in range(80):
        with torch.no_grad():
            row = model(input_ids=torch.tensor([kept])).logits[0, -1].log_softmax(-1)
        kept.append(int(row[:size].argmax()))
        found.append(float(row[kept[-1]]))
        if len(kept) > WINDOW:
            del kept[SINKS : SINKS + len(kept) - WINDOW + (WINDOW - SINKS) // 8]
    return found


def make(root: Path) -> None:
    case = root / "llama3"
    model = create(case / "model", {**LLAMA, "num_hidden_layers": 1})
    encode = FAMILIES["llama3"][1](case / "model")
    size = len(AutoTokenizer.from_pretrained(case / "model"))
    finish(case, model, encode, prompt=[*PROMPT, *PROMPT[::-1]], reply=endless(model, size))
