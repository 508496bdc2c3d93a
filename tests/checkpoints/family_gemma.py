"""Gemma 4 in its published shapes, with the makers' config keys, tensor names and tokenizer pipeline."""

from pathlib import Path
from typing import Any

import peft
import sentencepiece
import torch
import vocabularies as words
from adapters import one, trained
from safetensors.torch import load_file, save_file
from tiny import SIZES, Json, create, edit, finish, randomize, write
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GemmaTokenizer
from transformers.tokenization_utils_base import generate_merges

SLIDING, FULL = "sliding_attention", "full_attention"
PROPORTIONAL: Json = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
TEXT: Json = {
    **SIZES,
    "model_type": "gemma4_text",
    "attention_bias": False,
    "attention_k_eq_v": False,
    "enable_moe_block": False,
    "expert_intermediate_size": None,
    "final_logit_softcapping": 3.0,
    "global_head_dim": 64,
    "head_dim": 32,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 0,
    "layer_types": [SLIDING, FULL],
    "num_experts": None,
    "num_global_key_value_heads": None,
    "num_kv_shared_layers": 0,
    "pad_token_id": 0,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {FULL: PROPORTIONAL, SLIDING: {"rope_type": "default", "rope_theta": 500.0}},
    "sliding_window": 40,
    "tie_word_embeddings": True,
    "top_k_experts": None,
    "use_bidirectional_attention": None,
    "use_double_wide_mlp": False,
    "vocab_size_per_layer_input": SIZES["vocab_size"],
}
# As in E2B: per-layer embeddings, and last layers that read the keys and values of earlier ones.
ON_DEVICE: Json = {
    "hidden_size_per_layer_input": 32,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "num_hidden_layers": 5,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
# As in 12B and larger: the layers without a window have fewer KV heads, whose keys serve as values.
LARGE: Json = {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
EXPERTS: Json = {"enable_moe_block": True, "moe_intermediate_size": 32, "num_experts": 6, "top_k_experts": 2}
# No published model has all of this together, but `transformers` computes it.
EVERYTHING: Json = {
    **TEXT,
    **ON_DEVICE,
    **LARGE,
    **EXPERTS,
    "rope_parameters": {
        **TEXT["rope_parameters"],
        FULL: {**PROPORTIONAL, "partial_rotary_factor": 0.4, "rope_theta": 3e3, "factor": 2.0},
    },
    "final_logit_softcapping": None,
    "tie_word_embeddings": False,
}

TOWER: Json = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION: Json = {
    **TOWER,
    "intermediate_size": 16,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "patch_size": 2,
    "position_embedding_size": 4,
}
AUDIO: Json = {**TOWER, "output_proj_dims": 16, "subsampling_conv_channels": [4, 4]}
UNIFIED_VISION: Json = {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16}

MARKERS = {
    "sot_token": "<|turn>",
    "eot_token": "<turn|>",
    "soc_token": "<|channel>",
    "eoc_token": "<channel|>",
}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|turn>{{ 'model' if message.role == 'assistant' else message.role }}\n"
    "{{ message.content | trim }}<turn|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn>model\n<|channel>thought\n<channel|>{% endif %}"
)


def tokenizer(folder: Path, adds_bos: bool) -> words.Encode:
    """The base models start a text with `<bos>`. The tuned ones leave that to their template."""
    runs = [letter * length for letter in "\n▁" for length in range(2, 7)]
    proto = words.trained(
        model_type="bpe",
        byte_fallback=True,
        split_digits=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        pad_id=0,
        eos_id=1,
        bos_id=2,
        unk_id=3,
        eos_piece="<eos>",
        bos_piece="<bos>",
        control_symbols="<mask>,<|turn>,<turn|>,<|channel>,<channel|>",
        user_defined_symbols=",".join(["\n", *runs]),
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=proto)
    vocabulary = {pieces.id_to_piece(id): id for id in range(len(pieces))}
    scores = {piece: pieces.get_score(id) for piece, id in vocabulary.items()}
    made = GemmaTokenizer(
        vocab=vocabulary,
        merges=generate_merges(vocabulary, scores),
        add_bos_token=adds_bos,
        extra_special_tokens=MARKERS,
    )
    write(folder / "generation_config.json", {"eos_token_id": [1, vocabulary["<turn|>"]]})
    return words.saved(folder, made, TEMPLATE)


def create_gemma(folder: Path, config: Json, kind: Any = AutoModelForCausalLM) -> Any:
    model = create(folder, config, kind)
    with torch.no_grad():
        for index, layer in enumerate(model.get_decoder().layers):
            # This is a buffer, which `create` leaves at one.
            layer.layer_scalar.fill_(0.7 + 0.15 * index)
            # Attention has no scale of its own, so a norm must keep its scores small.
            layer.self_attn.q_norm.weight *= layer.self_attn.head_dim**-0.5
            if hasattr(layer, "experts"):
                # As in a trained model, no single expert decides a token.
                layer.post_feedforward_layernorm_2.weight *= 0.2
                layer.router.scale *= 8.0
    model.save_pretrained(folder)
    return model


def create_multimodal(folder: Path, model_type: str, text: Json, **towers: Json) -> Any:
    text_config = {**TEXT, **text, "model_type": f"{model_type}_text"}
    config = {"model_type": model_type, "text_config": text_config, "tie_word_embeddings": True, **towers}
    model = create_gemma(folder, config, AutoModelForImageTextToText)
    write(folder / "config.json", config)
    edit(folder / "config.json", architectures=[type(model).__name__])
    return model


def create_on_device(folder: Path, text: Json = ON_DEVICE) -> Any:
    """The published files also have key and value weights for the layers that never use them."""
    model = create_multimodal(folder, "gemma4", text, vision_config=VISION, audio_config=AUDIO)
    tensors = load_file(folder / "model.safetensors")
    for source, layer in [(1, 3), (2, 4)]:
        for module in ["k_proj", "v_proj", "k_norm"]:
            name = "model.language_model.layers.{}.self_attn." + module + ".weight"
            tensors[name.format(layer)] = -tensors[name.format(source)]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return model


def enlarge_gates(folder: Path, model: Any) -> None:
    """ggml looks GELU up in a table of float16 only between -10 and 10. This moves inputs out of there.

    A norm follows each gated product, so that the rest of the model sees values of the usual size.
    """
    with torch.no_grad():
        for layer in model.get_decoder().layers:
            layer.mlp.gate_proj.weight *= 4096
            layer.per_layer_input_gate.weight *= 4096
            layer.experts.gate_up_proj[:, : layer.experts.intermediate_dim] *= 4096
    model.save_pretrained(folder)


def make_shapes(root: Path) -> None:
    case = root / "31b"
    model = create_multimodal(case / "model", "gemma4", LARGE, vision_config=VISION)
    finish(case, model, tokenizer(case / "model", adds_bos=True))

    case = root / "12b"
    towers = {"vision_config": UNIFIED_VISION, "audio_config": {"audio_embed_dim": 16}}
    model = create_multimodal(case / "model", "gemma4_unified", LARGE, **towers)
    finish(case, model, tokenizer(case / "model", adds_bos=False))

    case = root / "e2b"
    finish(case, create_on_device(case / "model"), tokenizer(case / "model", adds_bos=False))

    case = root / "26b-a4b"
    model = create_multimodal(case / "model", "gemma4", LARGE | EXPERTS, vision_config=VISION)
    finish(case, model, tokenizer(case / "model", adds_bos=True))

    # These configs are spelt as `transformers` saves them, with `per_layer_config`.
    case = root / "everything"
    finish(case, create_gemma(case / "model", EVERYTHING), tokenizer(case / "model", adds_bos=True))

    case = root / "beyond-gelu-table"
    model = create_gemma(case / "model", EVERYTHING)
    enlarge_gates(case / "model", model)
    finish(case, model, tokenizer(case / "model", adds_bos=True))


def make_adapters(root: Path) -> None:
    case = root / "lora"
    targets = (
        r"model\.language_model\..*(self_attn\.._proj|mlp\.\w+_proj|router\.proj|_projection|_input_gate)"
    )
    model = create_on_device(case / "model", ON_DEVICE | EXPERTS)
    model = trained(model, target_modules=targets, r=4, lora_alpha=2)
    model.save_pretrained(case / "adapter")
    finish(case, model, tokenizer(case / "model", adds_bos=False), spec=one("./adapter"))

    case = root / "soft-prompt"
    default_rope = {**TEXT["rope_parameters"], FULL: {"rope_type": "default", "rope_theta": 3e3}}
    model = create_gemma(case / "model", {**TEXT, "rope_parameters": default_rope})
    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=12)
    model = randomize(peft.get_peft_model(model, settings), only="prompt_encoder")
    model.save_pretrained(case / "adapter")
    spec = {"model": {"prompt_tuning": {"path": "./adapter"}}}
    finish(case, model, tokenizer(case / "model", adds_bos=True), spec=spec)


def make(root: Path) -> None:
    make_shapes(root)
    make_adapters(root)
