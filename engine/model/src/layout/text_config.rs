//! Takes the config of a language model out of that of a multimodal checkpoint.

use serde_json::{Map, Value};

use super::describe::describe;
use crate::config::{Config, TEXT_MODEL_TYPE};

/// Returns a config of this `model_type` that describes the same language model as `original` does.
pub fn text_model_config(original: &Map<String, Value>, model_type: &str) -> Map<String, Value> {
    let mut flattened = Config::new(original.clone(), &Map::new(), false);
    flattened.enter_text_config();
    let mut config = flattened.into_values();
    config.insert("model_type".into(), model_type.into());

    // The two types may differ in their defaults, and in the keys that they ignore.
    let wanted = values_in_effect(original);
    let actual = values_in_effect(&config);
    for key in wanted.keys().chain(actual.keys()) {
        if key == "model_type" || wanted.get(key) == actual.get(key) {
            continue;
        }
        match wanted.get(key) {
            Some(value) => config.insert(key.clone(), value.clone()),
            None => config.shift_remove(key),
        };
    }
    config.shift_remove(TEXT_MODEL_TYPE);
    config
}

/// The keys that the config's family computes with.
fn values_in_effect(values: &Map<String, Value>) -> Map<String, Value> {
    let mut config = Config::new(values.clone(), &Map::new(), false);
    // The config of a family that is not known stays as it is.
    let _ = describe(&mut config);
    config.into_values()
}
