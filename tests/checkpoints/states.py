"""Models with a state: a hybrid and a recurrent one as ready GGUFs, and one with a sliding window."""

import json
from pathlib import Path
from typing import Any

import gguf
import torch
import vocabularies as words
from tiny import SIZES, Json, create, write
from transformers import AutoTokenizer

# With a reply of 40 tokens, of which the last is not fed back, the text ends at a block of the prefix cache.
PROMPT = [(37 * index * index + 11 * index) % 293 + 3 for index in range(601)]
COMMON: Json = {**SIZES, "vocab_size": 501, "max_position_embeddings": 2048}
LFM2: Json = {
    **COMMON,
    "model_type": "lfm2",
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "block_auto_adjust_ff_dim": False,
    "rope_theta": 10000.0,
}
MAMBA: Json = {
    **COMMON,
    "model_type": "mamba",
    "intermediate_size": 128,
    "state_size": 16,
    "time_step_rank": 4,
}
GEMMA: Json = {
    **COMMON,
    "model_type": "gemma3_text",
    "vocab_size": 544,
    "num_hidden_layers": 3,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 150,
    "sliding_window_pattern": 3,
}


def add_sizes(writer: gguf.GGUFWriter, config: Json) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_layer_norm_rms_eps(1e-5)
    if config["model_type"] == "lfm2":
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        kv_heads = config["num_key_value_heads"]
        writer.add_head_count_kv([0 if kind == "conv" else kv_heads for kind in config["layer_types"]])
        writer.add_shortconv_l_cache(3)
    else:
        writer.add_feed_forward_length(0)
        writer.add_head_count(0)
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(config["intermediate_size"])
        writer.add_ssm_state_size(config["state_size"])
        writer.add_ssm_time_step_rank(config["time_step_rank"])


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any) -> None:
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([1] * (len(tokens) - 1) + [3])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.eos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(words.TEMPLATE)


def convert(model: Any, config: Json, tokenizer: Any, path: Path) -> None:
    writer = gguf.GGUFWriter(path, config["model_type"])
    add_sizes(writer, config)
    add_tokenizer(writer, tokenizer)
    architecture = gguf.MODEL_ARCH[config["model_type"].upper()]
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for module, parameter in model.named_parameters():
        weight = parameter.detach().squeeze()
        if module.endswith("A_log"):
            weight = -weight.exp()
        writer.add_tensor(names.get_name(module, try_suffixes=[".weight", ".bias"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def continuation(model: Any, tokens: int, prompt: list[int], length: int, beams: int = 1) -> Json:
    """The best reply, which is computed without any cache, and its log-probabilities."""
    text = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        max_new_tokens=length,
        num_beams=beams,
        do_sample=False,
        use_cache=False,
        eos_token_id=None,
        pad_token_id=0,
        suppress_tokens=list(range(tokens, model.config.vocab_size)) or None,
    )
    reply = text[0, len(prompt) :].tolist()
    with torch.no_grad():
        rows = model(input_ids=text, use_cache=False).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    logprobs = [float(row[token]) for row, token in zip(rows, reply, strict=True)]
    fields = {"prompt": prompt, "max_tokens": length, "num_beams": beams}
    return {"fields": fields, "reply": reply, "logprobs": logprobs}


def write_expected(case: Path, model: Any, tokens: int) -> None:
    first = continuation(model, tokens, PROMPT, 40)
    expected = {
        "first": first,
        "longer": continuation(model, tokens, [*PROMPT, *first["reply"], 5, 6, 7], 6),
        "branch": continuation(model, tokens, [*PROMPT[:300], 5, 6, 7], 6),
        "beams": continuation(model, tokens, PROMPT[100:300], 8, beams=3),
    }
    write(case / "expected.json", expected)


def make(root: Path) -> None:
    spec: Json = {"target": {"sequence_length": 1024}}
    for config in [LFM2, MAMBA]:
        case = root / config["model_type"]
        model = create(case / "original", config)
        words.gpt2(case / "original")
        tokenizer = AutoTokenizer.from_pretrained(case / "original")
        (case / "model").mkdir()
        convert(model, config, tokenizer, case / "model/model.gguf")
        ready = {"model": {"path": "./model/model.gguf"}, "quantization": {"kv_cache": "float32"}}
        write(case / "_spec.yaml", {**spec, **ready})
        write_expected(case, model, len(tokenizer))

    case = root / "gemma3"
    model = create(case / "model", GEMMA)
    words.gemma(case / "model")
    write(case / "_spec.yaml", {**spec, "model": {"path": "./model"}, "quantization": "float32"})
    write_expected(case, model, len(AutoTokenizer.from_pretrained(case / "model")))
