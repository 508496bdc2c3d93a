//! Reads the attention of each layer of Gemma 4.

use serde_json::{Value, json};

use crate::Attention;
use crate::config::{Config, MAX_COUNT};
use crate::family::common::{self, MAX_HEAD_SIZE};

const PER_LAYER_KEY: &str = "per_layer_config";
const SHARED_LAYERS_KEY: &str = "num_kv_shared_layers";
/// Unless the config lists them, every sixth layer has no window.
const WINDOW_PERIOD: usize = 6;
const NOT_SERVABLE: &str = "this variant of the architecture cannot be served faithfully";

/// `sizes` has the numbers and the size of the heads that the config gives for all layers.
pub fn read_layers(config: &mut Config, sizes: Attention, layer_count: usize) -> Vec<Attention> {
    config.require("attention_bias", json!(false));
    // With "vision", only the tokens of an image see those that follow them.
    config.require("use_bidirectional_attention", json!([null, "vision"]));
    let has_window = |layer: usize| !(layer + 1).is_multiple_of(WINDOW_PERIOD);
    let mut windowed_layers = common::windowed_layers(config, layer_count, has_window);
    // `transformers` takes the window off the last layer, whatever the config says.
    windowed_layers[layer_count - 1] = false;
    if !windowed_layers.contains(&true) {
        config.refuse("no layer has the sliding window, but the runtime needs one that does", NOT_SERVABLE);
    }

    let keys_are_values = config.flag("attention_k_eq_v");
    let common = Attention { head_norms: true, normalizes_values: true, scale: Some(1.0), ..sizes };
    let attention = |is_windowed: bool| Attention {
        is_windowed,
        keys_are_values: keys_are_values && !is_windowed,
        ..common
    };
    let mut layers: Vec<Attention> = windowed_layers.into_iter().map(attention).collect();
    match config.take(PER_LAYER_KEY) {
        Some(settings) => read_sizes_by_layer(config, &settings, &mut layers),
        None => read_global_sizes(config, &mut layers),
    }
    share_keys_and_values(config, &mut layers);
    layers
}

/// The published configs give the sizes of all layers without a window under two keys.
fn read_global_sizes(config: &mut Config, layers: &mut [Attention]) {
    let head_size = config.size("global_head_dim", Some(512), MAX_HEAD_SIZE);
    let last = layers[layers.len() - 1];
    let mut kv_heads = last.kv_heads;
    if last.keys_are_values {
        kv_heads = config.size("num_global_key_value_heads", Some(kv_heads), MAX_COUNT);
    }
    for layer in layers.iter_mut().filter(|layer| !layer.is_windowed) {
        layer.head_size = head_size;
        layer.kv_heads = kv_heads;
    }
}

/// `transformers` saves the sizes in an object, under the number of each layer that differs from the rest.
fn read_sizes_by_layer(config: &mut Config, settings: &Value, layers: &mut [Attention]) {
    if apply_sizes(settings, layers).is_none() {
        let expected = "an object that gives layers their `head_dim` and `num_key_value_heads`, and no more";
        return config.refuse_malformed(PER_LAYER_KEY, expected, Some(settings.clone()));
    }
    let differs_from_its_type = |layer: &Attention| {
        layers.iter().any(|other| other.is_windowed == layer.is_windowed && other != layer)
    };
    if layers.iter().any(differs_from_its_type) {
        config.refuse(format!("`{PER_LAYER_KEY}` gives layers of one type different sizes"), "correct it");
    }
}

/// Gives `None` if the settings hold anything but valid sizes of existing layers.
fn apply_sizes(settings: &Value, layers: &mut [Attention]) -> Option<()> {
    if settings.is_null() {
        return Some(());
    }
    for (number, sizes) in settings.as_object()? {
        let layer = layers.get_mut(number.parse::<usize>().ok()?)?;
        for (key, value) in sizes.as_object()? {
            let size = usize::try_from(value.as_u64()?).ok()?;
            match key.as_str() {
                "head_dim" if (1..=MAX_HEAD_SIZE).contains(&size) => layer.head_size = size,
                "num_key_value_heads" if (1..=MAX_COUNT).contains(&size) => layer.kv_heads = size,
                _ => return None,
            }
        }
    }
    Some(())
}

/// Each of the last layers may read the keys and values of the last layer of its type that has its own.
fn share_keys_and_values(config: &mut Config, layers: &mut [Attention]) {
    let value = config.take(SHARED_LAYERS_KEY).filter(|value| !value.is_null()).unwrap_or(0.into());
    let own_count = match value.as_u64() {
        Some(0) => return,
        Some(count) if count < layers.len() as u64 => layers.len() - count as usize,
        _ => {
            let expected = format!("a whole number from 0 to {}", layers.len() - 1);
            return config.refuse_malformed(SHARED_LAYERS_KEY, &expected, Some(value));
        }
    };
    let (own, sharing) = layers.split_at_mut(own_count);
    // llama.cpp does not look for those two layers, but takes the last two.
    if !matches!(own, [.., windowed, global] if windowed.is_windowed && !global.is_windowed) {
        let cause = format!(
            "`{SHARED_LAYERS_KEY}` is {value}, but the runtime shares keys and values only from a layer with the \
             sliding window and a layer without it, which come in that order right before the sharing layers"
        );
        return config.refuse(cause, NOT_SERVABLE);
    }
    for layer in sharing {
        layer.kv_source = Some(if layer.is_windowed { own_count - 2 } else { own_count - 1 });
    }
}
