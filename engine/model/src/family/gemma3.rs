//! Gemma 3, and EmbeddingGemma, which is Gemma 3 with attention in both directions.

use serde_json::json;

use super::{Family, TensorLocation, gemma};
use crate::config::{Config, MAX_COUNT};
use crate::files::DENSE_FOLDERS;
use crate::{Description, Embedding, GgufArchitecture, PooledPart, Role, Rope, RopeScaling};

pub const FAMILIES: &[Family] = &[
    Family::new("gemma3_text", describe_text_model, &[locate]),
    Family::new("gemma3_text", describe_with_vision, &[locate]).multimodal("gemma3"),
];

/// The 27B model scales its attention differently, and llama.cpp recognizes it by its number of layers.
const LAYERS_OF_27B: usize = 62;

fn describe(config: &mut Config) -> Description {
    config.set_defaults(
        json!({ "vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1e6 }),
    );
    config.require("attn_logit_softcapping", json!(null));
    let window_period = config.size("sliding_window_pattern", Some(6), MAX_COUNT);
    let mut transformer =
        gemma::describe(config, GgufArchitecture::named("gemma3"), window_period, LAYERS_OF_27B);
    transformer.attention.head_norms = true;
    let mut model = transformer.finish();
    read_window_rope(config, &mut model);
    model
}

/// Gives the layers with a window their own rotary positions.
pub fn read_window_rope(config: &mut Config, model: &mut Description) {
    let base = read_window_rope_base(config, model);
    if let Some(window) = &mut model.window {
        window.rope = model.rope.clone().map(|rope| Rope { base, scaling: RopeScaling::None, ..rope });
    }
}

/// Reads the rotary base of the layers with a window, and refuses scaling that llama.cpp does not apply to Gemma 3.
fn read_window_rope_base(config: &mut Config, model: &Description) -> f64 {
    const KEY: &str = "rope_local_base_freq";
    let settings =
        config.peek("rope_parameters").map_or(json!(null), |by_type| by_type["sliding_attention"].clone());
    let top_level = config.get(KEY);
    let configured =
        if config.is_overridden(KEY) { top_level } else { settings.get("rope_theta").cloned().or(top_level) };
    let base = config.require_positive(KEY, Some(configured.unwrap_or(10_000.into())));

    let is_yarn = model.rope.as_ref().is_some_and(|rope| matches!(rope.scaling, RopeScaling::Yarn { .. }));
    if is_yarn || settings.get("rope_type").is_some_and(|name| name != "default") {
        config
            .refuse("the runtime scales only the layers without a window, and only linearly", "use `linear`");
    }
    base
}

fn describe_with_vision(config: &mut Config) -> Description {
    config.require("use_bidirectional_attention", json!(false));
    // In transformers, only the class for text alone caps its logits.
    config.discard(&["final_logit_softcapping"]);
    describe(config)
}

fn describe_text_model(config: &mut Config) -> Description {
    let model = describe(config);
    if !config.flag("use_bidirectional_attention") {
        return model;
    }
    if model.window.is_none() {
        let hint = "the runtime needs one in this architecture";
        config.refuse("`use_bidirectional_attention` is set, but no layer has a sliding window", hint);
    }
    let gguf = GgufArchitecture { name: "gemma-embedding", ..model.gguf };
    Description { gguf, embedding: Some(Embedding::default()), ..model }
}

/// Also finds the two Dense modules of `sentence-transformers`, whose tensors are named after their folders.
fn locate(model: &Description, role: Role) -> TensorLocation {
    let folder = match role {
        Role::Pooled(PooledPart::Dense) => DENSE_FOLDERS[0],
        Role::Pooled(_) => DENSE_FOLDERS[1],
        _ => return gemma::locate(model, role),
    };
    TensorLocation::whole(model, role, format!("{folder}.linear"))
}
