"""GLM-4.5 to 4.7, DeepSeek V3 and Kimi K2, with the keys, tensor names and tokenizers of their makers."""

import base64
from pathlib import Path
from typing import Any

import peft
import tiktoken
import tokenizers
import torch
import transformers
import vocabularies as words
from family_qwen import predictions, with_separate_experts
from safetensors.torch import load_file, save_file
from tiny import SIZES, Json, create, edit, finish, randomize, write
from tokenizers import Regex, normalizers, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.modeling_layers import MtpLayer

EXPERTS: Json = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
}
# No two of these sizes are equal, so that none can be mistaken for another.
LATENT: Json = {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "attention_bias": False,
    "topk_method": "noaux_tc",
}
GLM: Json = {
    **SIZES,
    **EXPERTS,
    "model_type": "glm4_moe",
    "architectures": ["Glm4MoeForCausalLM"],
    "attention_bias": True,
    "head_dim": 32,
    "partial_rotary_factor": 0.5,
    "use_qk_norm": True,
    "routed_scaling_factor": 2.5,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000000,
    "rope_scaling": None,
    "num_nextn_predict_layers": 1,
}
GLM_FLASH: Json = {
    **SIZES,
    **EXPERTS,
    **LATENT,
    "model_type": "glm4_moe_lite",
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "partial_rotary_factor": 1.0,
    "routed_scaling_factor": 1.8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000000,
    "rope_scaling": None,
    "num_nextn_predict_layers": 1,
}
YARN: Json = {
    "type": "yarn",
    "factor": 4,
    "original_max_position_embeddings": 128,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
DEEPSEEK: Json = {
    **SIZES,
    **EXPERTS,
    **LATENT,
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "ep_size": 1,
    "moe_layer_freq": 1,
    "scoring_func": "sigmoid",
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "rope_scaling": YARN,
    "num_nextn_predict_layers": 1,
}
KIMI: Json = {
    **DEEPSEEK,
    **EXPERTS,
    "vocab_size": 768,
    "routed_scaling_factor": 2.827,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50000.0,
    "rope_scaling": {**YARN, "beta_fast": 1.0},
    "num_nextn_predict_layers": 0,
}
# All that the published configs leave at one value.
UNUSUAL: Json = {
    **DEEPSEEK,
    "q_lora_rank": None,
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 0,
    "n_shared_experts": 2,
    "norm_topk_prob": False,
    "routed_scaling_factor": 0.7,
    "tie_word_embeddings": True,
    "rope_scaling": {**YARN, "beta_fast": 8, "beta_slow": 2, "mscale": 1.5, "mscale_all_dim": 0.707},
}
CUSTOM_CODE: Json = {
    "AutoConfig": "configuration_deepseek.DeepseekV3Config",
    "AutoModel": "modeling_deepseek.DeepseekV3Model",
    "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
}

DEEPSEEK_SPLITS = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_SPLIT = (
    r"[\p{Han}]+"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+{CONTRACTION}"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*{CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FP8_MAX = 448.0


def glm_tokenizer(folder: Path) -> words.Encode:
    tokenizer = tokenizers.Tokenizer.from_str(words.byte_level().to_str())
    tokenizer.model.ignore_merges = True
    special = ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>"]
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|endoftext|>", additional_special_tokens=special
    )
    template = (
        "[gMASK]<sop>{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    encode = words.saved(folder, fast, template)
    ends = fast.convert_tokens_to_ids(["<|endoftext|>", "<|user|>"])
    write(folder / "generation_config.json", {"eos_token_id": ends})
    return encode


def deepseek_tokenizer(folder: Path) -> words.Encode:
    """Its config names Llama's class, although the tokenizer is a byte-level one."""
    tokenizer = tokenizers.Tokenizer.from_str(words.byte_level("|".join(DEEPSEEK_SPLITS)).to_str())
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in DEEPSEEK_SPLITS]
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.normalizer = normalizers.Sequence([])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, bytes_only])
    # The names of its tokens have full-width bars.
    start, end, user, assistant = (
        f"<\uff5c{name}\uff5c>" for name in ["begin▁of▁sentence", "end▁of▁sentence", "User", "Assistant"]
    )
    tokenizer.add_special_tokens([start, end])
    tokenizer.add_tokens([user, assistant])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}ASSISTANT{{ m.content }}"
        "{{ eos_token }}{% else %}USER{{ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}ASSISTANT{% endif %}"
    )
    config = {
        "tokenizer_class": "LlamaTokenizerFast",
        "add_bos_token": True,
        "add_eos_token": False,
        "legacy": True,
        "bos_token": {"__type": "AddedToken", "content": start, "normalized": True},
        "eos_token": {"__type": "AddedToken", "content": end, "normalized": True},
        "unk_token": None,
        "chat_template": template.replace("USER", user).replace("ASSISTANT", assistant),
    }
    write(folder / "tokenizer_config.json", config)
    return lambda text: [tokenizer.token_to_id(start), *tokenizer.encode(text).ids]


def kimi_tokenizer(folder: Path) -> words.Encode:
    """The makers' code is tiktoken with this pattern. Their config leaves gaps between the added tokens."""
    letters = {letter: byte for byte, letter in bytes_to_unicode().items()}
    vocabulary = words.byte_level(KIMI_SPLIT).get_vocab()
    ranks = {bytes(letters[letter] for letter in token): rank for token, rank in vocabulary.items()}
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_text("".join(sorted(lines)))
    special = {
        500: "[BOS]",
        501: "[EOS]",
        502: "<|im_end|>",
        503: "<|im_user|>",
        504: "<|im_assistant|>",
        510: "<|im_system|>",
        517: "<|im_middle|>",
        754: "[UNK]",
        755: "[PAD]",
    }
    added = {id: {"content": name, "special": True, "normalized": False} for id, name in special.items()}
    added[513] = {"content": "<|tool_call_begin|>", "special": False, "normalized": False}
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": added,
        **{f"{name}_token": f"[{name.upper()}]" for name in ["bos", "eos", "unk", "pad"]},
    }
    write(folder / "tokenizer_config.json", config)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_{{ m.role }}|>{{ m.role }}<|im_middle|>{{ m.content }}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"
    )
    write(folder / "generation_config.json", {"eos_token_id": 502})
    encoding = tiktoken.Encoding("", pat_str=KIMI_SPLIT, mergeable_ranks=ranks, special_tokens={})
    return lambda text: list(encoding.encode(text))


def make_each_part_matter(model: Any) -> None:
    noise = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("e_score_correction_bias"):
                tensor.copy_(0.1 * torch.randn(tensor.shape, generator=noise))
            # The latents are so small that the epsilon of their norms matters.
            if name.endswith(("q_a_proj.weight", "kv_a_proj_with_mqa.weight")):
                tensor[: LATENT["kv_lora_rank"]] *= 0.005
            # As in a trained model, no single expert decides a token.
            if name.endswith(".experts.down_proj"):
                tensor /= 2.5


def create_model(folder: Path, config: Json, kind: Any = AutoModelForCausalLM) -> Any:
    model = create(folder, config, kind)
    make_each_part_matter(model)
    model.save_pretrained(folder)
    write(folder / "config.json", config)
    return model


def add_prediction_layer(folder: Path, model: Any) -> Any:
    """The makers store it as one more layer, with copies of the embedding and the head."""
    decoder, count = model.get_decoder(), model.config.num_hidden_layers
    layer = MtpLayer(model.config, type(decoder.layers[-1]), type(decoder.norm), count - 1)
    make_each_part_matter(randomize(layer))
    own = {
        name.removeprefix("mtp_block.").replace("post_norm.", "shared_head.norm."): tensor
        for name, tensor in with_separate_experts(layer.state_dict()).items()
    }
    tensors = load_file(folder / "model.safetensors")
    own["embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    own["shared_head.head.weight"] = tensors["lm_head.weight"]
    tensors |= {f"model.layers.{count}.{name}": tensor.clone() for name, tensor in own.items()}
    save_file(tensors, folder / "model.safetensors")
    return layer


def to_fp8(folder: Path, block: int, exponents: bool = False) -> Any:
    """As in DeepSeek V3, a matrix may end in a partial block. Returns the model with rounded weights."""
    rounded, packed = load_file(folder / "model.safetensors"), {}
    for name, weight in rounded.items():
        if "_proj" not in name or "eh_proj" in name or weight.dim() == 1:
            packed[name] = weight
            continue
        rows, columns = weight.shape[-2:]
        scales = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / FP8_MAX
        if exponents:
            scales = scales.log2().ceil().exp2().to(torch.float8_e8m0fnu)
        spread = scales.float().repeat_interleave(block, -2).repeat_interleave(block, -1)
        packed[name] = (weight / spread[..., :rows, :columns]).to(torch.float8_e4m3fn)
        packed[f"{name}_scale_inv"] = scales
        rounded[name] = packed[name].float() * spread[..., :rows, :columns]
    save_file(rounded, folder / "model.safetensors")
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    save_file(packed, folder / "model.safetensors")
    settings = {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [block, block]}
    if exponents:
        settings["scale_fmt"] = "ue8m0"
    edit(folder / "config.json", quantization_config={"quant_method": "fp8", **settings})
    return model


def make_multimodal(root: Path) -> None:
    case = root / "glm4.5v"
    sections = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    text = {**GLM, "model_type": "glm4v_moe_text", "use_qk_norm": False, "rope_scaling": sections}
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "out_hidden_size": 64}
    config: Json = {"model_type": "glm4v_moe", "text_config": text, "vision_config": vision}
    model = create_model(case / "model", config, AutoModelForImageTextToText)
    finish(case, model, glm_tokenizer(case / "model"))

    case = root / "kimi-k2.5"
    text = {**KIMI, "model_type": "kimi_k2", "rope_scaling": YARN}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"pos_emb_height": 2, "pos_emb_width": 2}
    config = {"model_type": "kimi_k25", "text_config": text, "vision_config": vision}
    config |= {"tie_word_embeddings": False, "projection_hidden_size": 16}
    model = create_model(case / "model", config, AutoModelForImageTextToText)
    # `transformers` saves the layers as `blocks`, where the makers have `layers`.
    file = case / "model/model.safetensors"
    tensors = load_file(file)
    save_file({name.replace("model.blocks.", "model.layers."): tensors[name] for name in tensors}, file)
    code = "modeling_kimi_k25.KimiK25ForConditionalGeneration"
    edit(case / "model/config.json", auto_map={"AutoModel": code, "AutoModelForCausalLM": code})
    finish(case, model, kimi_tokenizer(case / "model"))


def make_lora(case: Path) -> None:
    model = create_model(case / "model", GLM_FLASH)
    encode = glm_tokenizer(case / "model")
    targets = r".*\.(q_a_proj|q_b_proj|kv_a_proj_with_mqa|kv_b_proj|o_proj)"
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, r=4, lora_alpha=2))
    randomize(model, only="lora_").save_pretrained(case / "adapter")
    finish(case, model, encode, spec={"model": {"lora": [{"path": "./adapter"}]}})


def make(root: Path) -> None:
    for name, config in {"glm4.5": GLM, "glm4.7-flash": GLM_FLASH}.items():
        folder = root / name / "model"
        model = create_model(folder, config)
        prediction = predictions(model, add_prediction_layer(folder, model))
        finish(root / name, model, glm_tokenizer(folder), prediction=prediction)

    folder = root / "deepseek-v3/model"
    add_prediction_layer(folder, create_model(folder, DEEPSEEK))
    model = to_fp8(folder, 64)
    edit(folder / "config.json", auto_map=CUSTOM_CODE)
    finish(folder.parent, model, deepseek_tokenizer(folder))

    # `transformers` 5 holds all of a layer's experts in two tensors.
    folder = root / "glm4.5-stacked-fp8/model"
    save_file(create_model(folder, GLM).state_dict(), folder / "model.safetensors")
    finish(folder.parent, to_fp8(folder, 24, exponents=True), glm_tokenizer(folder))

    folder = root / "deepseek-unusual/model"
    finish(folder.parent, create_model(folder, UNUSUAL), deepseek_tokenizer(folder))

    # `transformers` knows Kimi K2 only under DeepSeek's name.
    folder = root / "kimi-k2/model"
    model = create_model(folder, KIMI)
    edit(folder / "config.json", model_type="kimi_k2", auto_map=CUSTOM_CODE)
    finish(folder.parent, model, kimi_tokenizer(folder))

    make_multimodal(root)
    make_lora(root / "glm4.7-flash-lora")
