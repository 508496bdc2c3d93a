"""Weights in other files than safetensors, and tokenizers in other files than tokenizer.json."""

from pathlib import Path
from typing import Any

import torch
import vocabularies as words
from families import LLAMA3, base, of
from tiny import Json, create, finish, write

# The module's name at Meta, and the axis along which ranks share it.
META = {
    "self_attn.q_proj": ("attention.wq", 0),
    "self_attn.k_proj": ("attention.wk", 0),
    "self_attn.v_proj": ("attention.wv", 0),
    "self_attn.o_proj": ("attention.wo", 1),
    "mlp.gate_proj": ("feed_forward.w1", 0),
    "mlp.down_proj": ("feed_forward.w2", 1),
    "mlp.up_proj": ("feed_forward.w3", 0),
    "input_layernorm": ("attention_norm", None),
    "post_attention_layernorm": ("ffn_norm", None),
}


def rounded(model: Any, dtype: Any) -> Json:
    """The weights in a narrow type, which the model takes on too."""
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(weight.to(dtype))
    return {name: weight.to(dtype) for name, weight in model.state_dict().items()}


def pytorch(case: Path, family: str, shards: int = 1, **options: Any) -> None:
    model, encode = base(case, family)
    (case / "model/model.safetensors").unlink()
    weights = model.state_dict() if shards == 1 else rounded(model, torch.bfloat16)
    if family == "gpt2":
        # As in files that came from TensorFlow: some tensors lie column by column.
        weights.update(
            {name: weight.T.contiguous().T for name, weight in weights.items() if "c_fc.weight" in name}
        )
        weights["transformer.h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool)
    if shards == 1:
        torch.save(weights, case / "model/pytorch_model.bin", **options)
    else:
        files = {
            name: f"pytorch_model-{index % shards + 1:05}-of-{shards:05}.bin"
            for index, name in enumerate(weights)
        }
        for file in set(files.values()):
            torch.save(
                {name: weights[name] for name in weights if files[name] == file},
                case / "model" / file,
                **options,
            )
        write(case / "model/pytorch_model.bin.index.json", {"weight_map": files})
    finish(case, model, encode)


def meta(case: Path, ranks: int, is_third: bool) -> None:
    scaling = {**LLAMA3, "original_max_position_embeddings": 8192}
    third = {
        "vocab_size": 128256,
        "rope_theta": 5e5,
        "rope_scaling": scaling,
        "max_position_embeddings": 131072,
    }
    model = create(
        case / "model", of("llama", rms_norm_eps=1e-5, **(third if is_third else {"num_key_value_heads": 4}))
    )
    for file in (case / "model").iterdir():
        file.unlink()
    weights = rounded(model, torch.bfloat16)
    whole = {
        "tok_embeddings": (weights["model.embed_tokens.weight"], 0 if is_third else 1),
        "norm": (weights["model.norm.weight"], None),
        "output": (weights["lm_head.weight"], 0),
    }
    for layer in range(2):
        for module, (name, axis) in META.items():
            weight = weights[f"model.layers.{layer}.{module}.weight"]
            if name in ("attention.wq", "attention.wk"):
                weight = weight.view(-1, 2, 8, 64).transpose(1, 2).reshape(weight.shape)
            whole[f"layers.{layer}.{name}"] = (weight, axis)
    for rank in range(ranks):
        shard = {
            f"{name}.weight": weight if axis is None else weight.chunk(ranks, axis)[rank].clone()
            for name, (weight, axis) in whole.items()
        }
        torch.save({**shard, "rope.freqs": torch.ones(8)}, case / f"model/consolidated.{rank:02}.pth")
    params = {"dim": 64, "n_layers": 2, "n_heads": 4, "multiple_of": 32, "norm_eps": 1e-5, "vocab_size": -1}
    third = {"n_kv_heads": 2, "rope_theta": 5e5, "use_scaled_rope": True, "vocab_size": 128256}
    write(case / "model/params.json", {**params, **(third if is_third else {})})
    finish(case, model, (words.real_llama3 if is_third else words.sentence_piece)(case / "model"))


def make(root: Path) -> None:
    pytorch(root / "bin-tied", "gemma2")
    pytorch(root / "bin-shards", "qwen2", shards=3, pickle_protocol=4)
    pytorch(root / "bin-legacy", "gpt2", _use_new_zipfile_serialization=False)
    meta(root / "meta-llama2-1", 1, is_third=False)
    meta(root / "meta-llama2-4", 4, is_third=False)
    meta(root / "meta-llama3.1-2", 2, is_third=True)

    case = root / "stacked-experts"
    model, encode = base(case, "mixtral")
    model.save_pretrained(case / "model", save_original_format=False)
    finish(case, model, encode)

    case = root / "sentencepiece"
    model, encode = base(case, "llama2")
    (case / "model/tokenizer.json").unlink()
    finish(case, model, encode)
