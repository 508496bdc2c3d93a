"""LoRA on experts and routers, which `peft` trains through `target_parameters`."""

import json
from pathlib import Path
from typing import Any

import families
import family_deepseek
import family_gemma
import family_gpt_oss
import family_lfm
import family_mamba
import family_qwen
import vocabularies as words
from adapters import ALL, one, trained
from tiny import Json, finish, write

GATED = ["experts.gate_up_proj", "experts.down_proj"]


def parameters(names: list[str], **more: Any) -> Json:
    return {**ALL, "target_modules": ["o_proj"], "target_parameters": names, **more}


def adapt(case: Path, model: Any, encode: words.Encode, settings: Json) -> None:
    model = trained(model, **settings)
    model.save_pretrained(case / "adapter")
    finish(case, model, encode, spec=one("./adapter"))


def adapt_as_older_peft(case: Path) -> None:
    """Before 0.19.1, peft treated every stack as it now treats a transposed one."""
    model, encode = families.base(case, "qwen3-moe")
    stacks = [layer.mlp.experts for layer in model.model.layers]
    for stack in stacks:
        stack.is_transposed = True
    model = trained(model, **parameters(GATED))
    for stack in stacks:
        stack.is_transposed = False
    model.save_pretrained(case / "adapter")
    file = case / "adapter/adapter_config.json"
    write(file, {**json.loads(file.read_text()), "peft_version": "0.18.1"})
    finish(case, model, encode, spec=one("./adapter"))


def make(root: Path) -> None:
    for family, settings in {
        "mixtral": ALL,
        "qwen3-moe": parameters(["layers.1.mlp.experts.gate_up_proj", "layers.0.mlp.experts.down_proj"]),
        "granite-moe": parameters([*GATED, "router.weight"], rank_pattern={"down_proj": 2}),
    }.items():
        adapt(root / family, *families.base(root / family, family), settings)
    adapt_as_older_peft(root / "older-peft")

    case = root / "gpt-oss"
    model, encode = family_gpt_oss.floats(case, family_gpt_oss.PUBLISHED)
    family_gpt_oss.with_mxfp4(case, model)
    adapt(case, model, encode, parameters(GATED))

    case = root / "glm4.7-flash"
    model = family_deepseek.create_model(case / "model", family_deepseek.GLM_FLASH)
    adapt(case, model, family_deepseek.glm_tokenizer(case / "model"), ALL)

    case = root / "qwen3.5-moe"
    model, encode, _ = family_qwen.base(case, "moe")
    adapt(case, model, encode, parameters(GATED))

    case = root / "lfm2-moe"
    settings = parameters(GATED, target_modules=["q_proj"])
    adapt(case, family_lfm.mixture(case / "model"), family_lfm.tokenizer(case), settings)

    case = root / "gemma4"
    model = family_gemma.create_on_device(case / "model", family_gemma.ON_DEVICE | family_gemma.EXPERTS)
    encode = family_gemma.tokenizer(case / "model", adds_bos=False)
    adapt(case, model, encode, parameters(GATED, target_modules=[]))

    case = root / "nemotron-latent"
    config = {**family_mamba.NEMOTRON, **family_mamba.EXPERTS, **family_mamba.LATENT}
    settings = parameters(["experts.up_proj", "experts.down_proj"])
    adapt(case, family_mamba.hybrid(case, config), words.tekken(case / "model"), settings)
