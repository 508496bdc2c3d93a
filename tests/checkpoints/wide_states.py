"""Models with few weights and large states, whose replicas' memory is mostly those states."""

from pathlib import Path

import vocabularies as words
from family_qwen import FULL, LINEAR, QWEN3_5
from tiny import SIZES, Json, create, write

GEMMA: Json = {
    **SIZES,
    "model_type": "gemma3_text",
    "max_position_embeddings": 2048,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 256,
    "sliding_window_pattern": 6,
}
DELTA_NET: Json = {
    **QWEN3_5,
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 12,
    "layer_types": 3 * [LINEAR, LINEAR, LINEAR, FULL],
    "linear_key_head_dim": 256,
    "linear_value_head_dim": 256,
    "linear_num_value_heads": 4,
}


def make(root: Path) -> None:
    for name, config, vocabulary in [("window", GEMMA, words.gemma), ("hybrid", DELTA_NET, words.qwen)]:
        case = root / name
        create(case / "model", config)
        vocabulary(case / "model")
        write(case / "_spec.yaml", {"model": {"path": "./model"}})
        write(case / "expected.json", {})
