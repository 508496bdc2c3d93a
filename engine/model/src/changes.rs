//! The changes that a spec makes to a checkpoint: overrides of its config, and adapters.

use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value};

/// What a spec changes in a checkpoint. `T` stands for an adapter: its source, its files or its metadata.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ModelChanges<T> {
    /// Values that replace those of `config.json`.
    pub overrides: Map<String, Value>,
    /// These are in the order of merging.
    pub lora: Vec<ScaledLora<T>>,
    pub prompt_tuning: Option<T>,
    /// Whether texts may be longer than LongRoPE's original length, so that its long factors are needed too, or longer
    /// than the positions of a config with YaRN.
    pub long_context: bool,
    /// Whether the engine holds the checkpoint's prediction layer, to draft tokens with it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub prediction_layer: bool,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct ScaledLora<T> {
    pub adapter: T,
    /// This multiplies the adapter's low-rank change.
    pub scale: f64,
}

/// Engine ids depend on this form, a list of two. The derived `Deserialize` reads it by the order of the fields.
impl<T: Serialize> Serialize for ScaledLora<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.adapter, self.scale).serialize(serializer)
    }
}

impl<T> Default for ModelChanges<T> {
    fn default() -> Self {
        Self {
            overrides: Map::new(),
            lora: Vec::new(),
            prompt_tuning: None,
            long_context: false,
            prediction_layer: false,
        }
    }
}

impl<T> ModelChanges<T> {
    pub fn is_empty(&self) -> bool {
        self.overrides.is_empty()
            && self.adapters().next().is_none()
            && !self.long_context
            && !self.prediction_layer
    }

    /// The changes for a model that the engine is only compared with, which needs no prediction layer.
    pub fn for_reference(&self) -> Self
    where
        T: Clone,
    {
        Self { prediction_layer: false, ..self.clone() }
    }

    /// The LoRAs in order, and then the soft prompt.
    pub fn adapters(&self) -> impl Iterator<Item = &T> {
        self.lora.iter().map(|lora| &lora.adapter).chain(&self.prompt_tuning)
    }

    pub fn adapters_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.lora.iter_mut().map(|lora| &mut lora.adapter).chain(&mut self.prompt_tuning)
    }

    /// The same changes with other values in place of [`Self::adapters`], given in the same order.
    pub fn with_adapters<U>(&self, adapters: impl IntoIterator<Item = U>) -> ModelChanges<U> {
        let mut adapters = adapters.into_iter();
        let pairs = self.lora.iter().zip(adapters.by_ref());
        let lora = pairs.map(|(lora, adapter)| ScaledLora { adapter, scale: lora.scale }).collect();
        ModelChanges {
            overrides: self.overrides.clone(),
            lora,
            prompt_tuning: adapters.next(),
            long_context: self.long_context,
            prediction_layer: self.prediction_layer,
        }
    }
}

#[test]
fn a_lora_is_stored_as_a_list_of_its_adapter_and_its_scale() {
    let lora = ScaledLora { adapter: "sql".to_owned(), scale: 0.5 };
    let stored = r#"["sql",0.5]"#;
    assert_eq!(serde_json::to_string(&lora).unwrap(), stored);
    assert_eq!(serde_json::from_str::<ScaledLora<String>>(stored).unwrap(), lora);
}
