"""Windows and rotary scalings that show only in texts far longer than the gate's windows."""

from pathlib import Path
from typing import Any

import torch
import vocabularies as words
from families import FACTORS, GEMMA2, GEMMA3, GPT2, LLAMA3, of
from tiny import Json, create, finish

POSITIONS, ORIGINAL, TOKENS = 2048, 600, 1400
REPLY_TOKENS = 12
# The weights have more rows, which a server never chooses.
TOKENIZER_SIZE = 501
FROM_ORIGINAL: Json = {"original_max_position_embeddings": ORIGINAL}
YARN: Json = {"rope_type": "yarn", "factor": 4.0, **FROM_ORIGINAL}
LONG_ROPE: Json = {"rope_type": "longrope", **FACTORS}
SIX_PAIRS: Json = {key: factors[:6] for key, factors in FACTORS.items()}
SLIDING, FULL = "sliding_attention", "full_attention"
BY_LAYER_TYPE: Json = {
    FULL: {"rope_type": "linear", "factor": 4.0, "rope_theta": 2e5},
    SLIDING: {"rope_type": "default", "rope_theta": 300.0},
}

CONFIGS: dict[str, Json] = {
    "linear": of("llama", rope_scaling={"type": "linear", "factor": 3.0}),
    "dynamic": of("llama", rope_scaling={"type": "dynamic", "factor": 2.0}),
    "llama3": of("llama", rope_scaling={**LLAMA3, **FROM_ORIGINAL}),
    "yarn": of("llama", rope_scaling=YARN),
    "yarn-mscale": of("llama", rope_parameters={**YARN, "mscale": 1.5, "mscale_all_dim": 0.5}),
    "yarn-one-mscale": of("llama", rope_parameters={**YARN, "mscale": 1.5}),
    "yarn-no-original": of("llama", rope_scaling={"rope_type": "yarn", "factor": 4.0}),
    "yarn-original-beside": of("llama", rope_scaling=YARN, original_max_position_embeddings=100),
    "yarn-partial": of("glm", head_dim=16, rope_scaling=YARN),
    "empty-scaling": of("llama", rope_scaling={}, rope_parameters={**YARN, "rope_theta": 5e4}),
    "longrope": of("phi3", rope_scaling=LONG_ROPE, **FROM_ORIGINAL),
    "longrope-llama": of("llama", rope_parameters={**LONG_ROPE, **FROM_ORIGINAL, "attention_factor": 1.2}),
    "longrope-partial": of(
        "phi3", rope_scaling={"type": "longrope", **SIX_PAIRS}, partial_rotary_factor=0.75, **FROM_ORIGINAL
    ),
    "gemma2": of("gemma2", **{**GEMMA2, "sliding_window": ORIGINAL}, rope_scaling=YARN),
    "gemma3": of("gemma3_text", **{**GEMMA3, "sliding_window": ORIGINAL}),
    "gemma3-layer-types": of(
        "gemma3_text",
        **{**GEMMA3, "sliding_window": ORIGINAL, "rope_scaling": None},
        layer_types=[FULL, SLIDING, SLIDING, FULL],
        rope_parameters=BY_LAYER_TYPE,
    ),
    "qwen2-window-off": of("qwen2", sliding_window=ORIGINAL, use_sliding_window=False, max_window_layers=0),
    "qwen2-no-window-layer": of(
        "qwen2", sliding_window=ORIGINAL, use_sliding_window=True, max_window_layers=2
    ),
    "gpt2": {**GPT2, "n_positions": POSITIONS},
    "bloom": {"model_type": "bloom", "vocab_size": 544, "hidden_size": 96, "n_layer": 2, "n_head": 6},
}


def reply(model: Any, length: int) -> Json:
    """Greedy, with a pass over the whole text for each token, so that no key has stale factors."""
    prompt = [(41 * index + 7) % 300 for index in range(length)]
    ids, logprobs = list(prompt), []
    for _ in range(REPLY_TOKENS):
        with torch.no_grad():
            best = model(input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(-1)[:TOKENIZER_SIZE].max(-1)
        ids.append(int(best.indices))
        logprobs.append(float(best.values))
    return {"prompt": prompt, "logprobs": logprobs}


def make(root: Path) -> None:
    for name, config in CONFIGS.items():
        folder = root / name / "model"
        model = create(folder, config | {"max_position_embeddings": POSITIONS})
        # Within the original length, across it, and past it.
        lengths = [100, ORIGINAL - REPLY_TOKENS // 2, 700] if "longrope" in name else []
        replies = [reply(model, length) for length in lengths]
        spec = {"target": {"sequence_length": POSITIONS}}
        finish(root / name, model, words.gpt2(folder), TOKENS, spec, replies=replies)
