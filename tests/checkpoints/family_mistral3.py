"""Ministral 3 and Mistral Small 3.1, in folders as Mistral publishes them: with vision, in two formats."""

import base64
import json
from pathlib import Path
from typing import Any

import torch
import vocabularies as words
from adapters import SOME, one, trained
from chat_tokenizer import chat_tokenizer
from families import YARN, of
from safetensors.torch import load_file, save_file
from tiny import Json, create, edit, finish, write
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

TEKKEN_SPLIT = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{% if message.role == 'assistant' %}"
    "{{ message.content }}{{ eos_token }}{% else %}[INST]{{ message.content }}[/INST]{% endif %}{% endfor %}"
)
# The queries' temperature steps up every 128 positions, so twice within the tested text.
ROPE: Json = {
    **YARN,
    "type": "yarn",
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.5,
}
MINISTRAL: Json = of(
    "ministral3", head_dim=32, rope_parameters=ROPE, sliding_window=None, tie_word_embeddings=True
)
SMALL: Json = of("mistral", head_dim=32, rope_theta=1e9, rms_norm_eps=1e-5, sliding_window=None)
PIXTRAL: Json = {
    "model_type": "pixtral",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "head_dim": 8,
    "image_size": 28,
    "patch_size": 14,
}
FP8: Json = {
    "quant_method": "fp8",
    "activation_scheme": "static",
    "dequantize": False,
    "weight_block_size": None,
    "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
}
FP8_MAX = 448.0


def tokenizer(case: Path) -> words.Encode:
    markers = ["[INST]", "[/INST]"]
    return chat_tokenizer(case / "model", TEKKEN_SPLIT, TEMPLATE, markers, eos="</s>", bos="<s>")


def tekken_file(case: Path) -> words.Encode:
    """Mistral Small 3.2 has only this file, which lists more tokens than the model has."""
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    ids = words.byte_level(TEKKEN_SPLIT).get_vocab()
    tokens = [bytes(byte_of[character] for character in token) for token in sorted(ids, key=ids.get)]
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
    definition = {
        "config": {
            "pattern": TEKKEN_SPLIT,
            "default_vocab_size": 480,
            "default_num_special_tokens": 10,
            "version": "v11",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
            for rank, token in enumerate(tokens)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": token, "is_control": True} for rank, token in enumerate(special)
        ],
    }
    write(case / "model/tekken.json", definition)
    converted = convert_tekken_tokenizer(str(case / "model/tekken.json"))
    # Mistral's own library starts a text with this token, and the conversion leaves that to the template.
    return lambda text: [converted.bos_token_id, *converted.encode(text)]


def with_vision(folder: Path, text_config: Json, **keys: Any) -> Any:
    config = {
        "model_type": "mistral3",
        "architectures": ["Mistral3ForConditionalGeneration"],
        "text_config": text_config,
        "vision_config": PIXTRAL,
        "image_token_index": 10,
        "spatial_merge_size": 2,
        **keys,
    }
    return create(folder, config, AutoModelForImageTextToText)


def add_mistral_format(folder: Path) -> None:
    """Stands in for the second copy, in Mistral's own format. It fits no model, so it must stay unread."""
    save_file({"tok_embeddings.weight": torch.zeros(2, 2)}, folder / "consolidated.safetensors")
    write(folder / "params.json", {"dim": 2, "n_layers": 1})
    write(folder / "tekken.json", {"config": {"version": "v13"}, "vocab": []})


def to_fp8(folder: Path) -> Any:
    """Gives each matrix of the text model one scale for its weights, and one for its inputs."""
    tensors = load_file(folder / "model.safetensors")
    for name, weight in list(tensors.items()):
        if name.startswith("language_model.model.layers.") and weight.dim() == 2:
            module = name.removesuffix(".weight")
            scale = (weight.abs().max() / FP8_MAX).to(torch.bfloat16)
            tensors[name] = (weight / scale).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
            tensors[f"{module}.weight_scale_inv"] = scale
            tensors[f"{module}.activation_scale"] = torch.tensor(32 / FP8_MAX, dtype=torch.bfloat16)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    edit(folder / "config.json", quantization_config=FP8)
    return AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def wrong_pattern(case: Path) -> None:
    """Mistral Small 3.1's tokenizer.json has Llama 3's pattern by mistake. Only a large one is corrected."""
    folder = case / "model"
    words.plain(folder)
    definition = json.loads((folder / "tokenizer.json").read_text())
    fillers = {f"filler{id}": id for id in range(502, 100_100)}
    # Tekken's pattern keeps digits apart, so only the wrong one lets this merge happen.
    definition["model"]["vocab"] |= {"</s>": 500, "25": 501} | fillers
    definition["model"]["merges"].append(["2", "5"])
    write(folder / "tokenizer.json", definition)
    write(folder / "config.json", {"model_type": "mistral3", "transformers_version": "4.50.0.dev0"})
    text = "page 25"
    ids = {
        name: AutoTokenizer.from_pretrained(folder, fix_mistral_regex=is_fixed).encode(text)
        for name, is_fixed in [("corrected", True), ("as_stored", False)]
    }
    write(case / "expected.json", {"text": text, **ids})


def make(root: Path) -> None:
    wrong_pattern(root / "wrong-pattern")

    case = root / "ministral3-fp8"
    with_vision(case / "model", MINISTRAL)
    finish(case, to_fp8(case / "model"), tokenizer(case))
    add_mistral_format(case / "model")

    case = root / "ministral3-text"
    finish(case, create(case / "model", MINISTRAL), tokenizer(case))

    # The adapter also changes the vision tower's projections, which have the same names.
    case = root / "ministral3-lora"
    model = trained(with_vision(case / "model", MINISTRAL), **SOME)
    model.save_pretrained(case / "adapter")
    finish(case, model, tokenizer(case), spec=one("./adapter"))

    # The published config leaves `tie_word_embeddings` out, which means true, although a head is stored.
    case = root / "mistral-small3"
    with_vision(case / "model", SMALL, tie_word_embeddings=False)
    config = json.loads((case / "model/config.json").read_text())
    del config["tie_word_embeddings"]
    write(case / "model/config.json", config)
    model = AutoModelForImageTextToText.from_pretrained(case / "model", attn_implementation="eager")
    finish(case, model, tokenizer(case))
    add_mistral_format(case / "model")

    case = root / "mistral-small3.2"
    finish(case, with_vision(case / "model", SMALL), tekken_file(case))
