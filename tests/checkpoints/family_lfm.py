"""LFM2: dense, as a mixture of experts and with vision, under the keys that Liquid AI publishes."""

from pathlib import Path
from typing import Any

import llama_models.llama3.tokenizer as llama3
import torch
import vocabularies as words
from adapters import ALL, one, trained
from chat_tokenizer import CHAT_ML, chat_tokenizer
from families import of
from safetensors.torch import load_file, save_file
from tiny import Json, create, finish
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

CONV, FULL = "conv", "full_attention"
# LFM2.5's larger vocabulary has Llama 3's rules for splitting, in the spelling of OpenAI's cl100k.
CL100K_SPLIT = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s"
)
COMMON: Json = {
    "num_hidden_layers": 3,
    "max_position_embeddings": 2048,
    "conv_L_cache": 3,
    "conv_bias": False,
    "norm_eps": 1e-5,
}
# The first models have no `layer_types`, and their feed-forward width is worked out: here 2/3 of 130, rounded
# up to 96.
DENSE: Json = of(
    "lfm2",
    **COMMON,
    architectures=["Lfm2ForCausalLM"],
    full_attn_idxs=[1],
    intermediate_size=32,
    block_ff_dim=130,
    block_auto_adjust_ff_dim=True,
    block_ffn_dim_multiplier=1.0,
    block_multiple_of=32,
    block_dim=64,
    block_norm_eps=1e-5,
    block_use_swiglu=True,
    conv_dim=64,
    conv_dim_out=64,
    num_heads=4,
    rope_theta=1e6,
    use_pos_enc=True,
)
LATER: Json = of(
    "lfm2",
    **{**COMMON, "conv_L_cache": 4},
    layer_types=[CONV, CONV, FULL],
    block_auto_adjust_ff_dim=False,
    rope_parameters={"rope_type": "default", "rope_theta": 5e4},
)
MOE: Json = of(
    "lfm2_moe",
    **COMMON,
    architectures=["Lfm2MoeForCausalLM"],
    layer_types=[CONV, FULL, CONV],
    num_dense_layers=1,
    num_experts=6,
    num_experts_per_tok=2,
    moe_intermediate_size=32,
    norm_topk_prob=True,
    routed_scaling_factor=1.0,
    use_expert_bias=True,
    tie_embedding=False,
)
VISION: Json = {
    "model_type": "lfm2_vl",
    "architectures": ["Lfm2VlForConditionalGeneration"],
    "text_config": LATER,
    "vision_config": {
        "model_type": "siglip2_vision_model",
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_patches": 4,
        "vision_use_head": False,
    },
    "projector_hidden_size": 16,
    "image_token_id": 543,
}


def tokenizer(case: Path, pattern: str = llama3.Tokenizer.pat_str) -> words.Encode:
    template = "{{ bos_token }}" + CHAT_ML
    return chat_tokenizer(
        case / "model", pattern, template, ["<|im_start|>"], eos="<|im_end|>", bos="<|startoftext|>"
    )


def mixture(folder: Path) -> Any:
    """The router's bias is a buffer, which `create` leaves at zero."""
    create(folder, MOE)
    tensors = load_file(folder / "model.safetensors")
    generator = torch.Generator().manual_seed(1)
    for name in sorted(tensors):
        if name.endswith("expert_bias"):
            tensors[name] = 0.2 * torch.randn(tensors[name].shape, generator=generator)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def make(root: Path) -> None:
    case = root / "lfm2"
    # This text takes the runtime more than one step.
    finish(case, create(case / "model", DENSE), tokenizer(case), tokens=700)

    case = root / "lfm2-moe"
    finish(case, mixture(case / "model"), tokenizer(case, CL100K_SPLIT))

    case = root / "lfm2-with-vision"
    finish(case, create(case / "model", VISION, AutoModelForImageTextToText), tokenizer(case))

    case = root / "lfm2-lora"
    model = trained(create(case / "model", DENSE), **ALL)
    model.save_pretrained(case / "adapter")
    finish(case, model, tokenizer(case), spec=one("./adapter"))
