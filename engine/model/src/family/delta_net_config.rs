//! Reads the sizes of a gated DeltaNet from a config, and which layers have one.

use serde_json::json;

use super::common::{self, MAX_HEAD_SIZE};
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
    let known_types = ["linear_attention", "full_attention", "mamba", "attention"];
    let (key, layers): (&str, Vec<bool>) = match common::layer_types(config, layer_count, &known_types) {
        Some(types) => {
            let is_linear = |name| matches!(name, "linear_attention" | "mamba");
            ("layer_types", types.into_iter().map(is_linear).collect())
        }
        None => {
            let interval = config.size("full_attention_interval", Some(4), MAX_COUNT);
            let is_linear = |number: usize| !number.is_multiple_of(interval);
            ("full_attention_interval", (1..=layer_count).map(is_linear).collect())
        }
    };
    // After another problem, the layers may be a stand-in.
    let has_both_kinds = layers.contains(&true) && layers.contains(&false);
    if !has_both_kinds && config.problems.is_empty() {
        let cause = format!("`{key}` gives all layers one kind of attention, but the runtime needs both");
        config.refuse(cause, UNSERVABLE_HINT);
    }
    layers
}
