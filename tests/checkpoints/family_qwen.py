"""Qwen3.5 and Qwen3-Next, with the keys and the tensor names of the published checkpoints."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
import vocabularies as words
from adapters import one, trained
from quantized import Packer, block_fp8, gptq
from safetensors.torch import save_file
from tiny import SIZES, Json, create, edit, finish, randomize, write
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.modeling_layers import MtpLayer
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

LINEAR, FULL = "linear_attention", "full_attention"
# This is more than a step of the runtime takes, so the state must outlast a step.
TOKENS = 600
SHARED: Json = {
    **SIZES,
    "num_hidden_layers": 4,
    "max_position_embeddings": 1024,
    "head_dim": 32,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "full_attention_interval": 4,
    "mlp_only_layers": [],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    # A key head serves another number of value heads than there are key heads, so their order shows.
    # The value heads together fill one block of a K-quant.
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
}
ROPE: Json = {
    "rope_type": "default",
    "rope_theta": 10000000,
    "partial_rotary_factor": 0.25,
    "mrope_interleaved": True,
    "mrope_section": [2, 1, 1],
}
QWEN3_5: Json = {
    **SHARED,
    "attention_bias": False,
    "attn_output_gate": True,
    "mamba_ssm_dtype": "float32",
    "layer_types": [LINEAR, LINEAR, LINEAR, FULL],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "rope_parameters": ROPE,
}
EXPERTS: Json = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
}
TWO_LAYERS: Json = {"num_hidden_layers": 2, "full_attention_interval": 2}
VISION: Json = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}


def with_vision(model_type: str, tied: bool, **text: Any) -> Json:
    text = {**QWEN3_5, "model_type": f"{model_type}_text", "tie_word_embeddings": tied, **text}
    vision = {**VISION, "model_type": model_type, "out_hidden_size": 64, "num_position_embeddings": 4}
    return {
        "model_type": model_type,
        "tie_word_embeddings": tied,
        "text_config": text,
        "vision_config": vision,
    }


CONFIGS: dict[str, Json] = {
    "dense": with_vision("qwen3_5", True, output_gate_type="swish"),
    "moe": with_vision("qwen3_5_moe", False, **EXPERTS, **TWO_LAYERS, layer_types=[LINEAR, FULL]),
    "next": {
        **SHARED,
        **EXPERTS,
        **TWO_LAYERS,
        "model_type": "qwen3_next",
        "decoder_sparse_step": 1,
        "norm_topk_prob": True,
        "partial_rotary_factor": 0.25,
        "rope_scaling": None,
        "rope_theta": 10000000,
        "use_sliding_window": False,
    },
    # A fine-tune of the text model alone, with the scaling that the makers advise for long texts.
    "text": {
        **QWEN3_5,
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 3,
        "layer_types": [FULL, LINEAR, LINEAR],
        "linear_num_value_heads": 2,
        "rope_parameters": {
            **ROPE,
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 256,
        },
    },
}
LORA_TARGETS = {
    "dense": ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "q_proj"],
    "next": ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj", "shared_expert_gate"],
}
# What the makers call the modules of the prediction layer that `transformers` has.
PREDICTION_MODULES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{% if enable_thinking is false %}\n</think>\n\n{% endif %}{% endif %}"
)
# Qwen3.5 keeps combining marks in their words, which Qwen3-Next does not.
TEXT_WITH_MARKS = "हिन्दी में, and a q\u0307 too"


def vocabulary(folder: Path, kind: Any) -> words.Encode:
    model = json.loads(words.byte_level(PRETOKENIZE_REGEX).to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    tokenizer = kind(vocab=model["vocab"], merges=merges, eos_token="<|im_end|>", unk_token=None)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>"]})
    tokenizer.add_tokens(["<think>", "</think>"])
    return words.saved(folder, tokenizer, TEMPLATE)


def make_each_part_matter(model: Any) -> None:
    """Attention is sharp, some linear heads forget at once, and others keep hundreds of tokens."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.copy_(torch.linspace(-6.0, 0.0, len(weight)))
            elif name.endswith("conv1d.weight"):
                weight *= 4.0
            elif name.endswith("linear_attn.out_proj.weight"):
                weight *= 0.5
            elif name.endswith("q_norm.weight"):
                weight += 1.5


def with_separate_experts(tensors: dict[str, Any]) -> dict[str, Any]:
    separate = {}
    for name, weight in tensors.items():
        module, _, field = name.rpartition(".")
        if not module.endswith("experts"):
            separate[name] = weight
            continue
        projections = ["gate_proj", "up_proj"] if field == "gate_up_proj" else [field]
        for expert, matrix in enumerate(weight):
            for projection, rows in zip(projections, matrix.chunk(len(projections)), strict=True):
                separate[f"{module}.{expert}.{projection}.weight"] = rows
    return separate


def prediction_layer(decoder: Any) -> Any:
    index = decoder.config.layer_types.index(FULL)
    layer = randomize(MtpLayer(decoder.config, type(decoder.layers[index]), type(decoder.norm), index))
    make_each_part_matter(layer)
    return layer


def prediction_tensors(layer: Any) -> dict[str, Any]:
    tensors = {}
    for name, weight in layer.state_dict().items():
        module, _, rest = name.partition(".")
        tensors[f"mtp.{PREDICTION_MODULES[module]}.{rest}"] = weight
    return with_separate_experts(tensors)


def causal_mask(count: int) -> Any:
    return torch.full((1, 1, count, count), -torch.inf).triu(1)


def predictions(model: Any, layer: Any) -> Json:
    """The prediction layer's logits for a short text."""
    ids = torch.tensor([[(37 * index + 11) % 300 for index in range(40)]])
    decoder, count = model.get_decoder(), ids.shape[1] - 1
    places = torch.arange(1, count + 1)[None]
    with torch.no_grad():
        states = decoder(input_ids=ids).last_hidden_state[:, :-1]
        rotations = decoder.rotary_emb(states, places)
        embedded = decoder.embed_tokens(ids[:, 1:])
        logits = model.lm_head(layer(embedded, states, rotations, causal_mask(count), places, None))[0]
    positions, step = [0, 9, count - 1], 7
    sample = logits[positions, ::step].tolist()
    return {"ids": ids[0].tolist(), "positions": positions, "step": step, "logits": sample}


def gradients(model: Any) -> Json:
    """The embeddings go through each layer's first block, and are also the gradient of its output."""
    ids = torch.arange(5, 25)[None]
    decoder, count = model.get_decoder(), ids.shape[1]
    x = decoder.embed_tokens(ids).detach().requires_grad_()
    rotations = decoder.rotary_emb(x, torch.arange(count)[None])
    by_layer = []
    for layer in decoder.layers:
        normalized = layer.input_layernorm(x)
        if layer.block_type == LINEAR:
            update = layer.linear_attn(normalized)
        else:
            update, _ = layer.self_attn(normalized, rotations, causal_mask(count))
        [gradient] = torch.autograd.grad(x + update, x, x.detach())
        by_layer.append(gradient.flatten().tolist())
    return {"ids": ids[0].tolist(), "by_layer": by_layer}


def packed(tensors: dict[str, Any], packer: Packer) -> dict[str, Any]:
    """Packs the matrices that the makers quantize. The model that owns `tensors` gets the rounded weights."""
    result: dict[str, Any] = {}
    for name, weight in with_separate_experts(tensors).items():
        module, _, last = name.rpartition(".")
        fields = {last: weight}
        if ".layers." in name and module.endswith(("_proj", "in_proj_qkv", "in_proj_z")):
            rounded, fields = packer(weight.clone())
            weight.copy_(rounded)
        result |= {f"{module}.{field}": tensor.contiguous() for field, tensor in fields.items()}
    return result


def base(case: Path, name: str, packing: tuple[Packer, Json] | None = None) -> tuple[Any, words.Encode, Json]:
    """Writes the checkpoint. Returns its model and its encoder, and what its prediction layer must give."""
    config, folder = CONFIGS[name], case / "model"
    kind = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    model = create(folder, config, kind)
    make_each_part_matter(model)

    tensors = dict(model.state_dict())
    if config.get("tie_word_embeddings"):
        del tensors["lm_head.weight"]
    if name == "next":
        tensors = with_separate_experts(tensors)
    # A fine-tune that `transformers` saves has lost its prediction layer.
    layer = None if name == "text" else prediction_layer(model.get_decoder())
    if layer is not None:
        tensors |= prediction_tensors(layer)
    if packing is not None:
        tensors = packed(tensors, packing[0])
        edit(folder / "config.json", quantization_config=packing[1])
    save_file({key: weight.clone() for key, weight in tensors.items()}, folder / "model.safetensors")

    tokenizer = transformers.Qwen2Tokenizer if name == "next" else transformers.Qwen3_5Tokenizer
    return model, vocabulary(folder, tokenizer), {} if layer is None else predictions(model, layer)


def make(root: Path) -> None:
    for name in CONFIGS:
        model, encode, prediction = base(root / name, name)
        finish(root / name, model, encode, TOKENS, prediction=prediction)
        expected = json.loads((root / name / "expected.json").read_text())
        expected["texts"].append({"text": TEXT_WITH_MARKS, "ids": encode(TEXT_WITH_MARKS)})
        if name == "moe":
            expected["gradients"] = gradients(model)
        write(root / name / "expected.json", expected)

    for name, packing in {"moe-fp8": block_fp8(), "moe-gptq": gptq(4, 32, sym=True)}.items():
        model, encode, prediction = base(root / name, "moe", packing)
        finish(root / name, model, encode, prediction=prediction)

    for name, targets in LORA_TARGETS.items():
        case = root / f"{name}-lora"
        model, encode, _ = base(case, name)
        model = trained(model, target_modules=targets, r=4, lora_alpha=2)
        model.save_pretrained(case / "adapter")
        finish(case, model, encode, spec=one("./adapter"))
