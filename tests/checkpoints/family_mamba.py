"""The hybrids of Mamba2 and attention: Granite 4 and Nemotron-H."""

import math
from pathlib import Path
from typing import Any

import torch
import vocabularies as words
from adapters import ALL, one, trained
from tiny import SIZES, Json, create, finish, write

GRANITE: Json = {
    **SIZES,
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "model_type": "granitemoehybrid",
    "attention_bias": False,
    "attention_multiplier": 0.125,
    "embedding_multiplier": 4,
    "hidden_act": "silu",
    "intermediate_size": 32,
    "layer_types": ["mamba", "attention", "mamba"],
    "logits_scaling": 1.5,
    "mamba_chunk_size": 64,
    "mamba_conv_bias": True,
    "mamba_d_conv": 4,
    "mamba_d_head": 16,
    "mamba_d_state": 32,
    "mamba_expand": 2,
    "mamba_n_groups": 1,
    "mamba_n_heads": 8,
    "mamba_proj_bias": False,
    "normalization_function": "rmsnorm",
    "num_experts_per_tok": 3,
    "num_hidden_layers": 3,
    "num_local_experts": 6,
    "position_embedding_type": "nope",
    "residual_multiplier": 0.4,
    "rms_norm_eps": 1e-5,
    "rope_scaling": None,
    "rope_theta": 10000,
    "shared_intermediate_size": 96,
    "tie_word_embeddings": True,
}
DENSE: Json = {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"}
NEMOTRON: Json = {
    **SIZES,
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "auto_map": {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"},
    "attention_bias": False,
    "chunk_size": 64,
    "conv_kernel": 4,
    "expand": 2,
    "head_dim": 32,
    "hybrid_override_pattern": "M-M*-",
    "layer_norm_epsilon": 1e-5,
    "mamba_head_dim": 12,
    "mamba_hidden_act": "silu",
    "mamba_num_heads": 8,
    "mamba_proj_bias": False,
    "mlp_bias": False,
    "mlp_hidden_act": "relu2",
    "n_groups": 2,
    "num_hidden_layers": 5,
    # transformers does not read this key in this family.
    "rms_norm_eps": 0.1,
    "sliding_window": None,
    "ssm_state_size": 16,
    "tie_word_embeddings": False,
    "time_step_limit": [0.0, math.inf],
    "time_step_min": 0.001,
    "use_bias": False,
    "use_conv_bias": True,
}
EXPERTS: Json = {
    "hybrid_override_pattern": "MEM*E",
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "n_group": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 2.5,
    "topk_group": 1,
}
LATENT: Json = {"moe_latent_size": 32, "n_group": 4, "topk_group": 2, "norm_topk_prob": False}


def hybrid(case: Path, config: Json, as_saved: bool = False) -> Any:
    """Some heads forget within a few tokens, and others remember hundreds."""
    model = create(case / "model", config)
    with torch.no_grad():
        for name, weight in model.state_dict().items():
            if name.endswith("dt_bias"):
                weight.copy_(torch.linspace(-3.0, 0.5, len(weight)))
            elif name.endswith("A_log"):
                weight -= 2.5
            elif name.endswith("conv1d.weight"):
                weight *= 4
            elif name.endswith("e_score_correction_bias"):
                weight.copy_(0.1 * torch.randn(len(weight)))
            elif name.endswith("embeddings.weight"):
                weight *= 4
            elif ".mixer." in name and ("down_proj" in name or "o_proj" in name or "out_proj" in name):
                weight *= 0.3
    model.save_pretrained(case / "model")
    if not as_saved:
        write(case / "model/config.json", config)
    return model


def with_lora(case: Path, model: Any, encode: words.Encode, modules: list[str]) -> None:
    model = trained(model, **{**ALL, "target_modules": modules})
    model.save_pretrained(case / "adapter")
    finish(case, model, encode, spec=one("./adapter"))


def make(root: Path) -> None:
    for name, config, tokenizer in [
        ("granite-moe", GRANITE, words.phi4),
        ("granite-without-mamba", {**GRANITE, **DENSE, "layer_types": ["attention"] * 3}, words.phi4),
        ("nemotron", NEMOTRON, words.tekken),
        ("nemotron-moe", {**NEMOTRON, **EXPERTS}, words.tekken),
    ]:
        finish(root / name, hybrid(root / name, config), tokenizer(root / name / "model"))

    case = root / "granite-as-saved-with-lora"
    model = hybrid(case, {**GRANITE, **DENSE, "mamba_n_groups": 2, "attention_bias": True}, as_saved=True)
    modules = ["in_proj", "out_proj", "q_proj", "k_proj"]
    with_lora(case, model, words.phi4(case / "model"), modules)

    case = root / "nemotron-latent-as-saved-with-lora"
    model = hybrid(case, {**NEMOTRON, **EXPERTS, **LATENT}, as_saved=True)
    with_lora(case, model, words.tekken(case / "model"), ["in_proj", "v_proj", "fc1_latent_proj"])
