//! Gemma 2 and 3: norms around each block, GELU, and a sliding window in most layers.

use serde_json::json;

use super::{Family, Place, common, llama};
use crate::config::{Config, MAX_COUNT};
use crate::{Architecture, Caps, Description, NormPlace, Pairs, Part, Role, RopeScaling, Scales, Window};

pub const FAMILIES: &[Family] = &[
    Family::new("gemma2", gemma2, &[locate]),
    Family::new("gemma3_text", gemma3, &[locate]),
    Family { usual_name: language_model, ..Family::new("gemma3", gemma3_with_vision, &[locate]) },
];

/// Every `period`th layer has no window. llama.cpp knows the largest model by its number of layers.
fn describe(config: &mut Config, gguf: Architecture, period: usize, largest: usize) -> Description {
    config.defaults(json!({
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": true,
        "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "sliding_window": 4096,
    }));
    config.aliases(&[("hidden_act", "hidden_activation")]);
    config.require("attention_bias", json!(false));
    config.require("use_bidirectional_attention", json!(false));
    let model = common::sizes(config, Architecture { applies_window: true, ..gguf }).with_rope(
        config,
        None,
        Pairs::Halves,
    );
    let divisor = if model.layers == largest { model.hidden / model.heads } else { model.head_size };
    config.require("query_pre_attn_scalar", json!(divisor));
    let layers = common::windowed_layers(config, model.layers, |layer| !(layer + 1).is_multiple_of(period));
    let (lookup, attention) = (Some((model.hidden as f64).sqrt()), Some((divisor as f64).powf(-0.5)));
    Description {
        norm_place: NormPlace::Around,
        activation: common::gelu(config),
        window: common::window(config, layers),
        scales: Scales { lookup, attention, ..Scales::default() },
        caps: Caps { attention: None, logits: config.optional("final_logit_softcapping") },
        ..model
    }
}

fn gemma2(config: &mut Config) -> Description {
    config.defaults(json!({ "max_position_embeddings": 8192, "attn_logit_softcapping": 50, "final_logit_softcapping": 30 }));
    for key in ["attn_logit_softcapping", "final_logit_softcapping"] {
        if config.peek(key).is_none() {
            config.ignored(key, &json!(null), &json!("its default"));
        }
    }
    let gguf = Architecture { ties_head: true, scales_vectors: true, ..Architecture::named("gemma2") };
    let mut model = describe(config, gguf, 2, 46);
    model.caps.attention = config.optional("attn_logit_softcapping");
    // llama.cpp always has a window here, so the file must give it one that hides nothing.
    model.window.get_or_insert(Window {
        size: model.positions,
        layers: vec![false; model.layers],
        rope_base: None,
    });
    model
}

fn gemma3(config: &mut Config) -> Description {
    config.defaults(json!({ "vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1e6 }));
    config.require("attn_logit_softcapping", json!(null));
    let period = config.size("sliding_window_pattern", Some(6), MAX_COUNT);
    let mut model = describe(config, Architecture::named("gemma3"), period, 62);
    let local = config.peek("rope_parameters").map_or(json!(null), |all| all["sliding_attention"].clone());
    let nested = local.get("rope_theta").filter(|_| !config.is_overridden("rope_local_base_freq")).cloned();
    let base = nested.or(config.get("rope_local_base_freq")).or(Some(10_000.into()));
    let base = config.positive("rope_local_base_freq", base);
    let is_yarn = model.rope.as_ref().is_some_and(|rope| matches!(rope.scaling, RopeScaling::Yarn { .. }));
    if is_yarn || local.get("rope_type").is_some_and(|kind| kind != "default") {
        config
            .refuse("the runtime scales only the layers without a window, and only linearly", "use `linear`");
    }
    model.window.iter_mut().for_each(|window| window.rope_base = Some(base));
    Description { head_norms: true, ..model }
}

fn gemma3_with_vision(config: &mut Config) -> Description {
    // Only the class for text alone caps its logits.
    config.discard(&["final_logit_softcapping"]);
    gemma3(config)
}

fn locate(model: &Description, role: Role) -> Place {
    let named = |layer, module| Place::whole(model, role, format!("model.layers.{layer}.{module}"));
    let place = match role {
        Role::Weight { layer, part: Part::PostAttentionNorm } => named(layer, "post_attention_layernorm"),
        Role::Weight { layer, part: Part::FeedForwardNorm } => named(layer, "pre_feedforward_layernorm"),
        Role::Weight { layer, part: Part::PostFeedForwardNorm } => named(layer, "post_feedforward_layernorm"),
        _ => llama::locate(model, role),
    };
    // A norm is stored as its distance from one.
    Place { offset: if role.is_norm() { 1.0 } else { 0.0 }, ..place }
}

fn language_model(name: &str) -> Option<String> {
    let sees = name.contains("vision_tower.") || name.contains("multi_modal_projector.");
    (!sees).then(|| name.replace("language_model.", ""))
}
