"""Seeded two-layer models, and the folders in which the tests find them."""

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

Json = dict[str, Any]

SIZES: Json = {
    "vocab_size": 544,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": None,
    "eos_token_id": None,
    "bos_token_id": None,
}
LLAMA: Json = {"model_type": "llama", **SIZES}
TEXTS = [
    "12345+678",
    "People's philosophy, a sop to people",
    "One line.\n\n\nAnd after blank ones,  another.\r\n",
    "Déjà vu: naïve façade, Größe, 日本語",
    "🙂👍🏽 ok",
    "def f(x):\n\treturn x ** 2 # it's fine",
]


def randomize(model: Any, only: str = "") -> Any:
    """No norm, bias or adapter stays at its initial value."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if only in name:
                noise = torch.randn(
                    weight.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))
                )
                # As in a trained model, no single expert decides a token.
                noise *= 0.3 if name.endswith("experts.down_proj") else 1.0
                weight.copy_(weight + 0.2 * noise if weight.dim() == 1 else 0.12 * noise)
    return model.eval()


def create(folder: Path, config: Json, kind: Any = AutoModelForCausalLM) -> Any:
    """Saves the model with `config` as it is spelt here."""
    folder.mkdir(parents=True, exist_ok=True)
    write(folder / "config.json", config)
    model = randomize(kind.from_config(AutoConfig.from_pretrained(folder), attn_implementation="eager"))
    model.save_pretrained(folder)
    write(folder / "config.json", config)
    return model


def write(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, ensure_ascii=False))


def edit(path: Path, **changes: Any) -> None:
    write(path, {**json.loads(path.read_text()), **changes})


def finish(
    case: Path, model: Any, encode: Any, tokens: int = 300, spec: Json | None = None, **more: Any
) -> None:
    """Writes the spec and the right answers. `encode` gives the ids of a plain prompt."""
    spec = spec or {}
    write(case / "_spec.yaml", {**spec, "model": {"path": "./model", **spec.get("model", {})}})
    ids = [(37 * index + 11) % 300 for index in range(tokens)] + more.pop("last", [])
    positions, step = [0, 9, len(ids) // 2, len(ids) - 1], 7
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([ids])).logits[0, -len(ids) :]
    texts = [{"text": text, "ids": encode(text)} for text in TEXTS]
    forward = {"ids": ids, "positions": positions, "step": step, "logits": logits[positions, ::step].tolist()}
    write(case / "expected.json", {**forward, "texts": texts, **more})
