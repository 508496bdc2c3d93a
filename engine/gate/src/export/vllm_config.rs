//! Reads an export's config as vLLM 0.36 does, where that differs from `transformers`. The description comes from the
//! keys of `transformers`, so a config that lacks vLLM's own would pass every other check, and be served wrongly.

use enginery_model::{
    Checkpoint, Description, LatentAttention, Problem, Role, RopeScaling, TensorKind, Weights,
};
use serde_json::{Value, json};

use super::rank_file::damaged;

pub fn require_same_model(model: &Description, config: &Value) -> Result<(), Problem> {
    if let Some(temperature) = model.attention().temperature {
        require(config, "/llama_4_scaling/beta", json!(temperature.strength))?;
        require(config, "/llama_4_scaling/original_max_position_embeddings", json!(temperature.period))?;
    }
    if let Some(attention) = model.latent_attention() {
        require(config, "/scoring_func", json!("sigmoid"))?;
        require(config, "/topk_method", json!("noaux_tc"))?;
        require(config, "/first_k_dense_replace", json!(model.leading_dense_layers()))?;
        require_same_yarn(model, &attention, &config["rope_parameters"])?;
    }
    Ok(())
}

fn require(config: &Value, pointer: &str, expected: Value) -> Result<(), Problem> {
    let actual = config.pointer(pointer).unwrap_or(&Value::Null);
    if *actual == expected {
        return Ok(());
    }
    let key = pointer[1..].replace('/', ".");
    Err(damaged(format!("vLLM reads `{key}`, which is {actual} and must be {expected}")))
}

/// With latent attention, vLLM takes any scaling for YaRN, and has its own rule for YaRN's two factors.
fn require_same_yarn(
    model: &Description,
    attention: &LatentAttention,
    settings: &Value,
) -> Result<(), Problem> {
    let is_same = match model.rope.as_ref().map(|rope| &rope.scaling) {
        None | Some(RopeScaling::None) => true,
        Some(RopeScaling::Yarn { factor, attention_factor, .. }) => {
            let magnitude = |key: &str, default: f64| {
                1.0 + 0.1 * settings[key].as_f64().unwrap_or(default) * factor.max(1.0).ln()
            };
            let all_features = magnitude("mscale_all_dim", 0.0);
            let rotary_factor = magnitude("mscale", 1.0) / all_features;
            let score_factor = if settings["attention_factor"] == 1.0 { 1.0 } else { all_features.powi(2) };
            (rotary_factor - attention_factor).abs() < 1e-6
                && (score_factor - attention.score_factor).abs() < 1e-6
        }
        Some(_) => false,
    };
    if is_same {
        return Ok(());
    }
    Err(damaged("vLLM would scale the rotary positions otherwise than `transformers` does"))
}

/// vLLM takes every linear module for quantized that compressed-tensors' `ignore` does not list.
pub fn require_float_modules(checkpoint: &Checkpoint, config: &Value) -> Result<(), Problem> {
    let quantization = &config["quantization_config"];
    if !quantization["config_groups"]["group_0"].is_object() {
        return Ok(());
    }
    let ignored = quantization["ignore"].as_array().map(Vec::as_slice).unwrap_or_default();
    for role in checkpoint.description().roles() {
        let is_matrix = matches!(role.kind(), TensorKind::Matrix | TensorKind::FloatMatrix);
        if is_matrix
            && (role.layer().is_some() || role == Role::Head)
            && !checkpoint.storage(role).is_quantized()
            && let Some(module) = checkpoint.name(role).strip_suffix(".weight")
            && !ignored.iter().any(|name| name == module)
        {
            return Err(damaged(format!(
                "`{module}` is not quantized, but `quantization_config.ignore` lacks it"
            )));
        }
    }
    Ok(())
}
