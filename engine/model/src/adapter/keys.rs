//! Which keys of `adapter_config.json` an adapter may set. `peft` gains variants with every release, so a key that is
//! not listed here is refused: its tensors may look like plain LoRA and mean something else.

use serde_json::{Map, Value};

use crate::Problem;
use crate::config::is_truthy;
use crate::files::ADAPTER_CONFIG;

/// Keys that say where an adapter comes from.
const PROVENANCE_KEYS: &[&str] = &[
    "auto_mapping",
    "base_model_name_or_path",
    "inference_mode",
    "peft_type",
    "peft_version",
    "revision",
    "task_type",
    "unsloth_training_method",
];

/// The keys that a LoRA may set.
pub const LORA: &[&str] = &[
    // These take effect.
    "alpha_pattern",
    "ensure_weight_tying",
    "exclude_modules",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "modules_to_save",
    "r",
    "rank_pattern",
    "target_modules",
    "target_parameters",
    "trainable_token_indices",
    "use_dora",
    "use_rslora",
    // The tensors themselves show what these keys say.
    "bias",
    "fan_in_fan_out",
    // These matter only in training, or only together with a key that is checked.
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_dropout",
    "lora_dtype",
    "lora_ga_config",
    "lorap_emb_lr",
    "lorap_lr_ratio",
    "megatron_config",
    "megatron_core",
    "merge_weights",
    "qalora_group_size",
    "runtime_config",
    "velora_config",
];

/// The keys that a soft prompt may set.
pub const PROMPT_TUNING: &[&str] = &[
    // This must agree with the tensor.
    "num_virtual_tokens",
    // These describe the model, or how training began.
    "num_attention_heads",
    "num_layers",
    "num_transformer_submodules",
    "prompt_tuning_init",
    "prompt_tuning_init_text",
    "token_dim",
    "tokenizer_kwargs",
    "tokenizer_name_or_path",
];

/// The first key that is set, and is neither among the `known` nor a note on the adapter's origin.
pub fn first_unknown<'a>(values: &'a Map<String, Value>, known: &[&str]) -> Option<&'a str> {
    let is_known = |key: &str| known.contains(&key) || PROVENANCE_KEYS.contains(&key);
    values.iter().find(|(key, value)| is_truthy(value) && !is_known(key)).map(|(key, _)| key.as_str())
}

/// The error for a LoRA that sets a key to a value which cannot be followed.
pub fn unmergeable(key: &str, value: &Value) -> Problem {
    Problem::new(
        format!("{ADAPTER_CONFIG}: an adapter with `{key:.100}` {:.100} cannot be merged", value.to_string()),
        "merge it with `merge_and_unload` of peft, and name the result as the model. If the key is only a note, \
         remove it from a local copy of the adapter",
    )
}
