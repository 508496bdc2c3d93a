"""gpt-oss: as floats, as OpenAI ships it with experts of MXFP4, and with an adapter."""

import json
from pathlib import Path
from typing import Any

import llama_models.llama4.tokenizer as llama4
import tokenizers
import torch
import transformers
import vocabularies as words
from adapters import ALL, one, trained
from safetensors.torch import load_file, save_file
from tiny import SIZES, Json, create, edit, finish, write
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

YARN: Json = {
    "rope_type": "yarn",
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}
PUBLISHED: Json = {
    **SIZES,
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "attention_bias": True,
    "head_dim": 64,
    "hidden_act": "silu",
    "initial_context_length": 4096,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_local_experts": 6,
    "experts_per_token": 4,
    "num_experts_per_tok": 4,
    "rms_norm_eps": 1e-5,
    "rope_scaling": YARN,
    "rope_theta": 150000,
    "sliding_window": 40,
    "swiglu_limit": 7.0,
    "tie_word_embeddings": False,
}
# With so few original positions, the ramp's ends matter even in a short text.
SHORT_YARN: Json = {**YARN, "factor": 8.0, "original_max_position_embeddings": 64}
MARKERS = ["<|startoftext|>", "<|endoftext|>", "<|return|>", "<|channel|>", "<|start|>", "<|end|>"]
MARKERS += ["<|message|>", "<|call|>"]


def harmony(folder: Path) -> words.Encode:
    tokenizer = tokenizers.Tokenizer.from_str(words.byte_level(llama4.Tokenizer.O200K_PATTERN).to_str())
    tokenizer.add_special_tokens(MARKERS)
    names = {"bos_token": "<|startoftext|>", "eos_token": "<|return|>", "pad_token": "<|endoftext|>"}
    ends = [tokenizer.token_to_id(token) for token in ["<|return|>", "<|endoftext|>", "<|call|>"]]
    write(folder / "generation_config.json", {"eos_token_id": ends})
    return words.saved(folder, transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names))


def floats(case: Path, config: Json) -> tuple[Any, words.Encode]:
    """Some outputs of the experts' first matrices lie beyond the clamps, and the sinks draw attention."""
    model = create(case / "model", config)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.mlp.experts.gate_up_proj *= 4
            layer.mlp.experts.gate_up_proj_bias *= 4
            layer.mlp.experts.down_proj *= 0.15
            layer.self_attn.o_proj.weight *= 0.5
            layer.self_attn.sinks.copy_(torch.tensor([4.0, 0.5, 2.0, 5.0]))
    model.save_pretrained(case / "model")
    write(case / "model/config.json", config)
    return model, harmony(case / "model")


def with_mxfp4(case: Path, model: Any) -> None:
    """Gives the experts random codes, and the model what `transformers` unpacks from them."""
    tensors = load_file(case / "model/model.safetensors")
    for name, weight in model.named_parameters():
        if not name.endswith("_proj"):
            continue
        experts, inputs, outputs = weight.shape
        lowest = 123 if name.endswith("gate_up_proj") else 117
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(lowest, lowest + 3, blocks.shape[:3], dtype=torch.uint8)
        weight.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        del tensors[name]
        tensors.update({f"{name}_blocks": blocks, f"{name}_scales": scales})
    save_file(tensors, case / "model/model.safetensors")
    unconverted = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": unconverted}
    edit(case / "model/config.json", quantization_config=settings)


def make(root: Path) -> None:
    case = root / "mxfp4"
    model, encode = floats(case, PUBLISHED)
    with_mxfp4(case, model)
    finish(case, model, encode)

    case = root / "floats"
    model, encode = floats(case, {**PUBLISHED, "rope_scaling": SHORT_YARN})
    write(case / "model/config.json", json.loads(model.config.to_json_string()))
    finish(case, model, encode)

    case = root / "truncated-with-lora"
    model, encode = floats(case, {**PUBLISHED, "rope_scaling": {**SHORT_YARN, "truncate": True}})
    model = trained(model, **{**ALL, "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]})
    model.save_pretrained(case / "adapter")
    finish(case, model, encode, spec=one("./adapter"))
