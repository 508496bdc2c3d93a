//! Reads the sizes of a gated DeltaNet from a config, and which layers have one.

use serde_json::{Value, json};

use super::common::MAX_HEAD_SIZE;
use crate::config::{Config, MAX_COUNT};
use crate::{DeltaNet, ValueHeadOrder};

const MAX_KERNEL_SIZE: usize = 32;
const UNSERVABLE_HINT: &str = "this variant of the architecture cannot be served faithfully";

pub fn read(config: &mut Config, norm_epsilon: f64) -> DeltaNet {
    // `transformers` ignores this key, but the makers' runtimes apply it.
    config.require("output_gate_type", json!(["silu", "swish"]));
    let op = DeltaNet {
        key_heads: config.size("linear_num_key_heads", Some(16), MAX_COUNT),
        value_heads: config.size("linear_num_value_heads", Some(32), MAX_COUNT),
        head_size: config.size("linear_key_head_dim", Some(128), MAX_HEAD_SIZE),
        kernel_size: config.size("linear_conv_kernel_dim", Some(4), MAX_KERNEL_SIZE),
        head_order: ValueHeadOrder::Grouped,
    };
    let value_head_size = config.size("linear_value_head_dim", Some(128), MAX_HEAD_SIZE);
    if value_head_size != op.head_size {
        config.refuse_ignored("linear_value_head_dim", &value_head_size.into(), &op.head_size.into());
    }
    if op.kernel_size == 1 {
        config.refuse("`linear_conv_kernel_dim` is 1, but the runtime needs at least 2", UNSERVABLE_HINT);
    }
    if norm_epsilon as f32 != DeltaNet::LENGTH_EPSILON as f32 {
        let cause = format!(
            "`rms_norm_eps` is {norm_epsilon}, and the runtime would also normalize the queries and keys of \
             the linear attention with it, where the model has {}",
            DeltaNet::LENGTH_EPSILON
        );
        config.refuse(cause, UNSERVABLE_HINT);
    }
    op
}

/// For each layer, whether it has linear attention.
pub fn linear_layers(config: &mut Config, layer_count: usize) -> Vec<bool> {
    let Some(layer_types) = config.get("layer_types") else {
        let interval = config.size("full_attention_interval", Some(4), MAX_COUNT);
        let layers: Vec<bool> = (1..=layer_count).map(|number| !number.is_multiple_of(interval)).collect();
        require_both_kinds(config, "full_attention_interval", &layers);
        return layers;
    };
    let Some(layers) = parse_layer_types(&layer_types).filter(|layers| layers.len() == layer_count) else {
        let expected = format!("{layer_count} of linear_attention or full_attention");
        config.refuse_malformed("layer_types", &expected, Some(layer_types));
        return vec![false; layer_count];
    };
    require_both_kinds(config, "layer_types", &layers);
    layers
}

fn parse_layer_types(layer_types: &Value) -> Option<Vec<bool>> {
    let is_linear = |name: &Value| match name.as_str()? {
        "linear_attention" | "mamba" => Some(true),
        "full_attention" | "attention" => Some(false),
        _ => None,
    };
    layer_types.as_array()?.iter().map(is_linear).collect()
}

fn require_both_kinds(config: &mut Config, key: &str, linear_layers: &[bool]) {
    if !linear_layers.contains(&true) || !linear_layers.contains(&false) {
        let cause = format!("`{key}` gives all layers one kind of attention, but the runtime needs both");
        config.refuse(cause, UNSERVABLE_HINT);
    }
}
