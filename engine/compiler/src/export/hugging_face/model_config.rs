//! The `config.json` of a Hugging Face folder: that of the language model alone, in the words of both `transformers`
//! and vLLM.

use enginery_model::{Description, Rope, RopeScaling, text_model_config};
use serde_json::{Map, Value, json};

use super::classes::ModelClass;
use crate::export::artifact::ExportLayout;
use crate::export::config;

/// `original` is the checkpoint's config, with its overrides.
pub fn model_config(
    original: &Map<String, Value>,
    model: &Description,
    artifact: &ExportLayout,
) -> Map<String, Value> {
    let class = ModelClass::of(model, original);
    let changes_type = class.model_type != model.family || original.contains_key("text_config");
    let mut config =
        if changes_type { text_model_config(original, class.model_type) } else { original.clone() };
    if changes_type || !class.is_portable() {
        config.insert("architectures".into(), json!([class.name]));
    }
    if class.is_portable() {
        return config::portable(&config, model, artifact);
    }
    config::describe_artifact(&mut config, model, artifact);
    // In LFM2 this key would win over `tie_word_embeddings`.
    config.shift_remove("tie_embedding");
    // Mamba's steps are unlimited by default, and plain JSON cannot say so.
    config.retain(|key, _| key != "time_step_limit" && key != "mamba_dt_limit");
    // A model with two kinds of rotary positions has them under `rope_parameters` already.
    let has_window_rope = model.window.as_ref().is_some_and(|window| window.rope.is_some());
    if let Some(rope) = &model.rope
        && !has_window_rope
    {
        gather_rope_parameters(&mut config, model, rope);
    }
    add_vllm_keys(&mut config, model);
    config
}

/// Puts the rotary settings that are in effect under `rope_parameters`. An override may have set one elsewhere.
fn gather_rope_parameters(config: &mut Map<String, Value>, model: &Description, rope: &Rope) {
    let mut take = |key: &str| match config.shift_remove(key) {
        Some(Value::Object(settings)) if !settings.is_empty() => Some(settings),
        _ => None,
    };
    let old_settings = take("rope_scaling");
    let new_settings = take("rope_parameters");
    // Without either, the family's defaults and the keys at the top level hold.
    let Some(mut settings) = old_settings.or(new_settings) else { return };

    config.shift_remove("rope_theta");
    settings.insert("rope_theta".into(), rope.base.into());
    let head_size = model.attention().head_size;
    if model.latent_attention().is_none() && rope.features < head_size {
        settings.insert("partial_rotary_factor".into(), (rope.features as f64 / head_size as f64).into());
    }
    if let RopeScaling::Yarn { .. } = rope.scaling {
        // vLLM's gpt-oss has no defaults for these two.
        settings.entry("beta_fast").or_insert(json!(32.0));
        settings.entry("beta_slow").or_insert(json!(1.0));
    }
    // The axes of positions differ only in images, and vLLM would ask the model for their positions.
    settings.retain(|key, _| !key.starts_with("mrope_"));
    config.insert("rope_parameters".into(), settings.into());
}

/// Adds the keys from which vLLM takes what `transformers` has built in, or reads under other names.
fn add_vllm_keys(config: &mut Map<String, Value>, model: &Description) {
    let mut set = |key: &str, value: Value| config.insert(key.into(), value);
    if let Some(temperature) = model.attention().temperature {
        let scaling =
            json!({ "beta": temperature.strength, "original_max_position_embeddings": temperature.period });
        set("llama_4_scaling", scaling);
    }
    if model.latent_attention().is_some() {
        set("scoring_func", "sigmoid".into());
        set("topk_method", "noaux_tc".into());
        set("first_k_dense_replace", model.leading_dense_layers().into());
    }
    if model.short_conv().is_some() {
        set("block_dim", model.hidden.into());
        set("conv_dim", model.hidden.into());
    }
}
