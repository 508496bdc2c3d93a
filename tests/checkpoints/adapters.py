"""Adapters that `peft` saves. The right answers are those of the base with the adapters unmerged."""

from pathlib import Path
from typing import Any

import peft
import torch
from families import base
from safetensors.torch import load_file, save_file
from tiny import Json, finish, randomize
from transformers import AutoTokenizer

ALL: Json = {"target_modules": "all-linear", "r": 4, "lora_alpha": 2}
SOME: Json = {"target_modules": ["q_proj", "v_proj"], "r": 4, "lora_alpha": 4}
LORA: dict[str, tuple[str, Json]] = {
    "lora": ("llama3", ALL),
    "lora-rslora": ("llama3", {**SOME, "r": 16, "lora_alpha": 16, "use_rslora": True}),
    "lora-dora": ("qwen2", {**ALL, "use_dora": True}),
    "lora-patterns": (
        "llama3",
        {
            **SOME,
            "r": 8,
            "lora_alpha": 16,
            "rank_pattern": {"q_proj": 4},
            "alpha_pattern": {"layers.0.self_attn.q_proj": 32},
        },
    ),
    "lora-saved-head": ("llama3", {**SOME, "modules_to_save": ["lm_head", "input_layernorm"]}),
    "lora-saved-head-of-tied": ("llama3.2", {**SOME, "modules_to_save": ["lm_head"]}),
    "lora-saved-embedding-of-tied": ("llama3.2", {**SOME, "modules_to_save": ["embed_tokens"]}),
    "lora-kept-tied": (
        "llama3.2",
        {**SOME, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "lora-embedding": ("llama3.2", {**SOME, "target_modules": ["embed_tokens", "o_proj"]}),
    "lora-embedding-kept-tied": (
        "gemma2",
        {**SOME, "target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "lora-single-tokens": ("llama3.2", {**SOME, "trainable_token_indices": [11, 48, 7]}),
    "lora-biases": ("qwen2", {**SOME, "bias": "all"}),
    "lora-fused": ("phi3", ALL),
    "lora-gpt2": ("gpt2", {**ALL, "use_dora": True, "fan_in_fan_out": True}),
    "lora-bloom": ("bloom", ALL),
}


def trained(model: Any, **settings: Any) -> Any:
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            randomize(model, only=name)
    return model.eval()


def one(*paths: str) -> Json:
    return {"model": {"lora": [{"path": path} for path in paths]}}


def resized(case: Path, family: str, rows: int) -> None:
    """The adapter brings a new token, and an embedding of another size."""
    model, _ = base(case, family)
    tokenizer = AutoTokenizer.from_pretrained(case / "model")
    tokenizer.add_tokens(["12345"])
    model.resize_token_embeddings(rows, mean_resizing=False)
    model = trained(randomize(model, only="embed_tokens"), **SOME)
    model.save_pretrained(case / "adapter", save_embedding_layers=True)
    tokenizer.save_pretrained(case / "adapter")
    finish(case, model, tokenizer.encode, spec=one("./adapter"), last=[rows - 1])


def make(root: Path) -> None:
    for name, (family, settings) in LORA.items():
        model, encode = base(root / name, family)
        model = trained(model, **settings)
        model.save_pretrained(root / name / "adapter", safe_serialization=name != "lora-fused")
        finish(root / name, model, encode, spec=one("./adapter"))
    resized(root / "lora-more-tokens", "llama3", 546)
    resized(root / "lora-fewer-tokens", "llama3.2", 510)

    case = root / "lora-bfloat16"
    model, encode = base(case, "llama3")
    trained(base(case, "llama3")[0], **ALL).save_pretrained(case / "adapter")
    file = case / "adapter/adapter_model.safetensors"
    save_file({name: weight.to(torch.bfloat16) for name, weight in load_file(file).items()}, file)
    finish(case, peft.PeftModel.from_pretrained(model, case / "adapter"), encode, spec=one("./adapter"))

    case = root / "lora-several"
    model, encode = base(case, "llama3")
    model = trained(model, **ALL)
    model.add_adapter("second", peft.LoraConfig(**{**SOME, "r": 2}))
    randomize(model, only="second").save_pretrained(case / "adapter")
    model.base_model.set_adapter(["default", "second"])
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.set_scale("second", 0.5)
    both = [{"path": "./adapter"}, {"path": "./adapter/second", "scale": 0.5}]
    finish(case, model, encode, spec={"model": {"lora": both}})

    for family in ["llama3", "granite", "gemma2", "gemma3", "gpt2", "bloom"]:
        case = root / f"prompt-{family}"
        model, encode = base(case, family)
        settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=12)
        model = randomize(peft.get_peft_model(model, settings), only="prompt_encoder")
        model.save_pretrained(case / "adapter")
        prompt = torch.tensor([encode("The town")])
        tokenizer = AutoTokenizer.from_pretrained(case / "model")
        # Rows that only pad the embedding are never said.
        greedy = {
            "max_new_tokens": 12,
            "do_sample": False,
            "suppress_tokens": list(range(len(tokenizer), 544)),
        }
        made = model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), **greedy)
        reply = tokenizer.decode(made[0, prompt.shape[1] :])
        finish(case, model, encode, spec={"model": {"prompt_tuning": {"path": "./adapter"}}}, reply=reply)
