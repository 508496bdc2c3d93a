"""Writes the right answers of the tests, as `transformers` gives them in float32.

pip install torch transformers sentence-transformers
python tests/expected/generate.py [NAME...]

A name is that of a file here, such as `smollm2`. Without any, all are written. `smollm3` needs 13 GB.
"""

import json
import math
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

Json = dict[str, Any]

SIZES: Json = {
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
}
LLAMA: Json = {"model_type": "llama", **SIZES}
TINY: dict[str, Json] = {
    "llama": LLAMA,
    "tied head": {**LLAMA, "tie_word_embeddings": True},
    "wide heads": {**LLAMA, "head_dim": 32},
    "biases": {**LLAMA, "attention_bias": True, "mlp_bias": True},
    "rotary base": {**LLAMA, "rope_theta": 1000000},
    "linear scaling": {**LLAMA, "rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3 scaling": {
        **LLAMA,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "granite": {
        "model_type": "granitemoe",
        **SIZES,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.125,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
    },
}
TEXTS = [
    "12345+678",
    "One line.\n\n\nAnd after blank ones,  another.\r\n",
    "Déjà vu: naïve façade, Größe, 日本語",
    "🙂👍🏽 ok",
    "def f(x):\n\treturn x ** 2  # it's fine",
    "<|im_start|>user\nHi<|im_end|>",
]
# Here `AutoTokenizer` 5 departs from SmolLM2's tokenizer.json, as it leaves out the split at digits.
SPACES_BEFORE_DIGITS = "a  1\n\n2.   3 x½"
CHATS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [{"role": "user", "content": "Write a Python function that adds 12345 and 678."}],
    [
        {"role": "system", "content": "Answer in one sentence."},
        {"role": "user", "content": "Name a colour."},
        {"role": "assistant", "content": "Blue is a colour."},
        {"role": "user", "content": "Why is the sky that colour?"},
    ],
]
# `/system_override` keeps today's date out of the prompt, and `/no_think` turns reasoning off.
SMOLLM3_SYSTEM = {"role": "system", "content": "Answer in one sentence. /no_think /system_override"}
SMOLLM3_CHATS = [[SMOLLM3_SYSTEM, *CHATS[0]], [SMOLLM3_SYSTEM, *CHATS[2][1:]]]
PROMPT = "The river runs past the mill, and in spring it"
NEW_TOKENS = 48


def seeded(name: str, shape: tuple[int, ...]) -> Any:
    """The same weights as `seeded` in tests/it/support/checkpoint.rs, so that none need be stored."""
    seed = 0
    for byte in name.encode():
        seed = (seed * 131 + byte) % 2**64
    z = (np.arange(math.prod(shape), dtype=np.uint64) + np.uint64(seed)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    unit = (z >> np.uint64(56)).astype(np.float32).reshape(shape) / 128 - 1
    return 1 + np.floor(unit * 16) / 64 if "norm" in name else unit / 8


def logits(model: Any, ids: list[int], positions: list[int], step: int) -> Json:
    with torch.no_grad():
        rows = model(torch.tensor([ids])).logits[0, positions, ::step].tolist()
    rounded = [[round(value, 5) for value in row] for row in rows]
    return {"ids": ids, "positions": positions, "step": step, "logits": rounded}


def load(source: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")


def tiny(config: Json) -> Json:
    with tempfile.TemporaryDirectory() as folder:
        written, weights = Path(folder, "config.json"), Path(folder, "model.safetensors")
        written.write_text(json.dumps(config))
        # It supplies the tensors' names and shapes.
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
        written.write_text(json.dumps(config))
        tensors = {name: seeded(name, tensor.shape) for name, tensor in load_file(weights).items()}
        save_file(tensors, weights, metadata={"format": "pt"})
        ids = [(37 * index + 11) % 256 for index in range(100)]
        return {"config": config, **logits(load(folder), ids, [0, 9, 99], 12)}


def real(repo: str, chats: list[Any], new_tokens: int = NEW_TOKENS) -> Json:
    model, tokenizer = load(repo), AutoTokenizer.from_pretrained(repo)

    def greedy(ids: list[int]) -> Json:
        made = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=new_tokens, use_cache=True)
        new = made[0, len(ids) :]
        return {"ids": ids, "reply": tokenizer.decode(new, skip_special_tokens=True), "tokens": len(new)}

    def chat_ids(messages: list[dict[str, str]]) -> list[int]:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return list(tokenizer.encode(text, add_special_tokens=False))

    texts = [{"text": text, "ids": tokenizer.encode(text)} for text in TEXTS]
    as_stored = PreTrainedTokenizerFast.from_pretrained(repo)
    texts.append({"text": SPACES_BEFORE_DIGITS, "ids": as_stored.encode(SPACES_BEFORE_DIGITS)})
    ids = tokenizer.encode(" ".join([PROMPT, *TEXTS]))
    return {
        "model": repo,
        "texts": texts,
        "max_tokens": new_tokens,
        "chats": [{"messages": chat, **greedy(chat_ids(chat))} for chat in chats],
        "completion": {"prompt": PROMPT, **greedy(tokenizer.encode(PROMPT))},
        "forward": logits(model, ids, [0, 10, len(ids) - 1], 1021),
    }


def embedded(repo: str) -> Json:
    texts = [PROMPT, TEXTS[2], TEXTS[4], PROMPT * 40]
    vectors = SentenceTransformer(repo, device="cpu").encode(texts).tolist()
    return {"model": repo, "texts": texts, "vectors": [[round(value, 6) for value in row] for row in vectors]}


def ranked(repo: str) -> Json:
    query = "How long does it take to boil an egg?"
    documents = [
        "Rivers carry sand down to the sea.",
        "An egg is soft after six minutes in boiling water, and hard after ten.",
        "Hens lay an egg on most days of the summer.",
        TEXTS[4],
        "Boil the egg for a few minutes. " + PROMPT * 80,
    ]
    scores = CrossEncoder(repo, device="cpu").predict([(query, document) for document in documents])
    return {"model": repo, "query": query, "documents": documents, "scores": scores.tolist()}


def write(name: str, values: Json) -> None:
    values = {"transformers": transformers.__version__, **values}
    lines = [f"{json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]
    Path(__file__).with_name(name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


FILES: dict[str, Callable[[], Json]] = {
    "tiny": lambda: {name: tiny(config) for name, config in TINY.items()},
    "smollm2": lambda: real("HuggingFaceTB/SmolLM2-135M-Instruct", CHATS),
    "smollm3": lambda: real("HuggingFaceTB/SmolLM3-3B", SMOLLM3_CHATS, new_tokens=16),
    # Without a system message, its template tells today's date.
    "granite": lambda: real("ibm-granite/granite-3.1-1b-a400m-instruct", CHATS[-1:]),
    "gpt2": lambda: real("openai-community/gpt2", []),
    "minilm": lambda: embedded("sentence-transformers/all-MiniLM-L6-v2"),
    "ms-marco": lambda: ranked("cross-encoder/ms-marco-MiniLM-L6-v2"),
}

if __name__ == "__main__":
    for file in sys.argv[1:] or FILES:
        write(f"{file}.json", FILES[file]())
