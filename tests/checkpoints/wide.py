"""Models that are wide enough for groups of 64 on each of four ranks."""

from pathlib import Path
from typing import Any

import torch
import vocabularies as words
from families import of
from tiny import Json, create, finish, write

SIZES: Json = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 4}
MODELS: dict[str, Json] = {
    "llama": of("llama", **SIZES, vocab_size=550),
    "tied": of("llama", **SIZES, num_key_value_heads=4, tie_word_embeddings=True),
    "mixtral": of(
        "mixtral",
        **{**SIZES, "num_hidden_layers": 2},
        num_key_value_heads=4,
        num_local_experts=4,
        num_experts_per_tok=2,
    ),
}


def tame(model: Any) -> None:
    """As in a trained model, a layer only adjusts what comes to it."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if ".layers." in name and weight.dim() > 1:
                weight *= 0.2


def make(root: Path) -> None:
    for name, config in MODELS.items():
        folder = root / name / "model"
        model = create(folder, config)
        tame(model)
        model.save_pretrained(folder)
        write(folder / "config.json", config)
        finish(root / name, model, words.plain(folder))
