//! Keys of `config.json` that `transformers` reads for every family.

use serde_json::{Value, json};

use crate::config::{Config, is_truthy};
use crate::{Description, ModelKind};

/// Keys that no engine can follow, with what each asks for.
const UNSUPPORTED: [(&str, &str); 5] = [
    ("per_layer_config", "layers with settings of their own"),
    ("attention_chunk_size", "attention in chunks"),
    ("num_kv_shared_layers", "layers that share keys and values"),
    ("kv_sharing_modes", "layers that share keys and values"),
    ("is_encoder_decoder", "an encoder with a decoder"),
];

/// The endings of classes whose output is a label or a score.
const TASK_HEADS: [&str; 4] = ["Classification", "QuestionAnswering", "MultipleChoice", "RewardModel"];

/// What follows the family's name in the classes that compute the same as the reference, our own forward pass.
const STANDARD_CLASSES: [&str; 5] =
    ["model", "forcausallm", "lmheadmodel", "forconditionalgeneration", "formaskedlm"];

/// Refuses the features and the classes that no family supports.
pub fn check(config: &mut Config, model: &Description) {
    config.require("is_causal", json!(!model.is_bidirectional()));
    for (key, feature) in UNSUPPORTED {
        if config.get(key).is_some_and(|value| is_truthy(&value)) {
            let hint = format!("if the model does not need that, set `model.overrides: {{{key}: null}}`");
            config.refuse(format!("`{key}` asks for {feature}, which is not supported"), hint);
        }
    }
    if ModelKind::of(model.embedding.as_ref()) != ModelKind::Reranker {
        refuse_task_head(config);
    }
    refuse_custom_code(config, model.family);
}

/// Refuses a checkpoint whose head gives a label or a score.
fn refuse_task_head(config: &mut Config) {
    let classes = config.get("architectures").unwrap_or_default();
    let Some(class) = classes[0].as_str() else { return };
    if TASK_HEADS.iter().any(|head| class.ends_with(head)) {
        config.refuse(
            format!("`architectures` names `{class:.100}`, which gives neither text nor embeddings"),
            "classifiers and reward models are not served, and rerankers only in the forms that docs/models.md \
             lists. If the name is wrong, correct it in `model.overrides`",
        );
    }
}

/// Many checkpoints, such as Phi-3's, carry a copy of the standard code under its standard name. A class of another
/// name is another model, whose code is never run.
fn refuse_custom_code(config: &mut Config, family: &str) {
    let classes = config.get("auto_map").unwrap_or_default();
    for loader in ["AutoModelForCausalLM", "AutoModel"] {
        if let Value::String(path) = &classes[loader]
            && !is_standard_class(path, family)
        {
            config.refuse(
                format!("`auto_map` names the checkpoint's own code `{path:.200}`, which is not run"),
                format!(
                    "if it computes what a {family} model does, set `model.overrides: {{auto_map: null}}`"
                ),
            );
            return;
        }
    }
}

/// Whether a class has the name that `transformers` gives it. `path` is a module and a class, as in
/// `modeling_phi3.Phi3ForCausalLM`.
fn is_standard_class(path: &str, family: &str) -> bool {
    let class = path.rsplit('.').next().unwrap_or(path).to_lowercase().replace("text", "");
    // Kimi K2 comes with DeepSeek V3's code.
    let family = if family == "kimi_k2" { "deepseek_v3" } else { family };
    let prefix = family.replace("_text", "").replace(['_', '-'], "");
    class.strip_prefix(&prefix).is_some_and(|rest| STANDARD_CLASSES.contains(&rest))
}
