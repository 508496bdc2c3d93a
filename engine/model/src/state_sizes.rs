//! What a runtime keeps of each sequence, summed over a model's layers. A description's ops state it themselves. For a
//! ready GGUF, this derives the same from the header, by the rules of llama.cpp's loaders.

use serde::{Deserialize, Serialize};

use crate::config::MAX_WIDTH;
use crate::header::gguf::GgufTensorInfo;
use crate::summary::{GgufKeys, MAX_SMALL_SIZE};
use crate::{Description, SequenceState, Summary, TensorKind};

/// Unless a file has a pattern of its own, one in this many layers has no sliding window.
const WINDOW_PERIODS: [(&str, usize); 16] = [
    ("afmoe", 4),
    ("cohere2", 4),
    ("cohere2moe", 4),
    ("exaone-moe", 4),
    ("exaone4", 4),
    ("gemma2", 2),
    ("gemma3", 6),
    ("gemma3n", 5),
    ("gpt-oss", 2),
    ("laguna", 4),
    ("llama4", 4),
    ("mellum", 4),
    ("muse-glimmer", 4),
    ("olmo2", 4),
    ("plamo3", 8),
    ("smallthinker", 4),
];
/// In these architectures that layer is the first of its period, and in the others the last.
const FULL_ATTENTION_FIRST: [&str; 3] = ["cohere2moe", "laguna", "smallthinker"];
/// These architectures have this window whatever the file says, unless it says 0.
const FIXED_WINDOWS: [(&str, usize); 2] = [("llama4", 8192), ("smallthinker", 4096)];
/// Unless a file says otherwise, the last of this many layers has attention, and the others are recurrent.
const ATTENTION_INTERVALS: [(&str, usize); 5] =
    [("minimax-01", 8), ("qwen35", 4), ("qwen35moe", 4), ("qwen3next", 4), ("qwen4exp", 4)];
const KERNEL_NAMES: [&str; 2] = [".ssm_conv1d.weight", ".shortconv.conv.weight"];
/// The runtime drafts with the prediction layer of these architectures.
const PREDICTING_ARCHITECTURES: [&str; 5] = ["deepseek2", "glm4moe", "qwen35", "qwen35moe", "qwen3next"];

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateSizes {
    /// The keys and values of one token, in the layers that attend to the whole text.
    pub full_values: u64,
    /// The keys and values of one token, in the layers with the sliding window.
    pub windowed_values: u64,
    /// The size of the sliding window, if the runtime applies one.
    pub window: Option<usize>,
    /// The float32 values of all recurrent layers.
    pub recurrent_values: u64,
    /// The channels of the widest recurrent layer's convolution. A step's buffers grow with them.
    pub recurrent_channels: u64,
    /// The keys and values of one token in the prediction layer, or 0 if there is none that the runtime can run.
    pub prediction_values: u64,
}

impl StateSizes {
    pub fn is_recurrent(&self) -> bool {
        self.recurrent_values > 0
    }

    /// The keys and values of one token in all layers.
    pub fn values_per_token(&self) -> u64 {
        self.full_values + self.windowed_values
    }

    fn sum(states: impl Iterator<Item = SequenceState>, window: Option<usize>) -> Self {
        let mut sizes = Self { window, ..Self::default() };
        for state in states {
            match state {
                SequenceState::None => {}
                SequenceState::KvCache { values_per_token, is_windowed }
                    if is_windowed && window.is_some() =>
                {
                    sizes.windowed_values += values_per_token as u64;
                }
                SequenceState::KvCache { values_per_token, .. } => {
                    sizes.full_values += values_per_token as u64
                }
                SequenceState::Recurrent { values } => {
                    sizes.recurrent_values = sizes.recurrent_values.saturating_add(values as u64);
                }
            }
        }
        sizes
    }

    pub(crate) fn of_description(model: &Description) -> Self {
        let window = model.window.as_ref().map(|window| window.size);
        let states = model.blocks().map(|id| model.block(id).op.spec().state());
        let sizes = Self::sum(states, if model.gguf.applies_window { window } else { None });
        let prediction_blocks = model.prediction_layer.iter().flat_map(|layer| &layer.blocks);
        let prediction = Self::sum(prediction_blocks.map(|block| block.op.spec().state()), None);
        let tensors = model.blocks().flat_map(|id| model.block(id).tensors(model.hidden));
        let kernels = tensors.filter(|tensor| tensor.part.kind() == TensorKind::Kernel);
        let recurrent_channels = kernels.map(|kernel| kernel.rows as u64).max().unwrap_or(0);
        Self { prediction_values: prediction.full_values, recurrent_channels, ..sizes }
    }

    /// `model` has the sizes that were already read from these keys.
    pub(crate) fn of_gguf(keys: &GgufKeys, model: &Summary, tensors: &[&GgufTensorInfo]) -> Self {
        let layers = GgufLayers { keys, model };
        let states = (0..model.layers)
            .flat_map(|layer| [layers.attention_state(layer), layers.recurrent_state(layer)]);
        let mut sizes = Self::sum(states, layers.window());
        let kernels =
            tensors.iter().filter(|tensor| KERNEL_NAMES.iter().any(|name| tensor.name.ends_with(name)));
        let channels = kernels.filter_map(|kernel| kernel.dimensions.get(1)).max();
        sizes.recurrent_channels = channels.map_or(0, |channels| (*channels).min(MAX_WIDTH as u64));

        let has_prediction_tensors =
            tensors.iter().any(|tensor| tensor.name.ends_with(".nextn.eh_proj.weight"));
        // llama.cpp aborts on more than one prediction layer.
        let has_one_layer = has_prediction_tensors && keys.value("nextn_predict_layers") == 1;
        if has_one_layer && PREDICTING_ARCHITECTURES.contains(&&*model.family) {
            sizes.prediction_values = layers.values_per_token(model.layers, false) as u64;
        }
        sizes
    }
}

struct GgufLayers<'a> {
    keys: &'a GgufKeys<'a>,
    model: &'a Summary,
}

impl GgufLayers<'_> {
    /// The value that a table has for the architecture.
    fn listed(&self, table: &[(&str, usize)]) -> Option<usize> {
        table.iter().find(|(name, _)| *name == self.model.family).map(|(_, value)| *value)
    }

    fn small_size(&self, name: &str) -> Option<usize> {
        self.keys.size(name, MAX_SMALL_SIZE)
    }

    fn window(&self) -> Option<usize> {
        const KEY: &str = "attention.sliding_window";
        if !Summary::applies_window(&self.model.family) || self.keys.value(KEY) == 0 {
            return None;
        }
        self.listed(&FIXED_WINDOWS).or(self.keys.size(KEY, u32::MAX as usize))
    }

    fn is_windowed(&self, layer: usize) -> bool {
        const KEY: &str = "attention.sliding_window_pattern";
        if self.keys.value(KEY).is_array() {
            return self.keys.layer_size(KEY, layer).is_some_and(|flag| flag > 0);
        }
        let Some(period) = self.small_size(KEY).or(self.listed(&WINDOW_PERIODS)) else { return true };
        let full_layer = if FULL_ATTENTION_FIRST.contains(&&*self.model.family) { 0 } else { period - 1 };
        layer % period != full_layer
    }

    fn kv_heads(&self, layer: usize) -> usize {
        let kv_heads = self.keys.layer_size("attention.head_count_kv", layer);
        kv_heads.or(self.keys.layer_size("attention.head_count", layer)).unwrap_or(0).min(MAX_SMALL_SIZE)
    }

    fn is_recurrent(&self, layer: usize) -> bool {
        if let Some(interval) = self.listed(&ATTENTION_INTERVALS) {
            if let Some(flag) = self.keys.layer_size("attention.recurrent_layers", layer) {
                return flag > 0;
            }
            return !(layer + 1)
                .is_multiple_of(self.small_size("full_attention_interval").unwrap_or(interval));
        }
        match &*self.model.family {
            "falcon-h1" | "rwkv6qwen2" | "arwkv7" => true,
            // Here a layer without attention may also be a feed-forward block alone.
            "nemotron_h" | "nemotron_h_moe" => {
                self.kv_heads(layer) == 0 && self.keys.layer_size("feed_forward_length", layer) == Some(0)
            }
            _ => self.kv_heads(layer) == 0,
        }
    }

    fn attention_state(&self, layer: usize) -> SequenceState {
        let sharing_layers = self.small_size("attention.shared_kv_layers").unwrap_or(0);
        // Each layer of Falcon-H1 has both attention and a recurrent state.
        let has_attention = !self.is_recurrent(layer) || self.model.family == "falcon-h1";
        if !has_attention || layer + sharing_layers >= self.model.layers {
            return SequenceState::None;
        }
        let is_windowed = self.window().is_some() && self.is_windowed(layer);
        SequenceState::KvCache { values_per_token: self.values_per_token(layer, is_windowed), is_windowed }
    }

    fn values_per_token(&self, layer: usize, is_windowed: bool) -> usize {
        let length = |name: &str| {
            let windowed_length = if is_windowed { self.small_size(&format!("{name}_swa")) } else { None };
            windowed_length.or(self.small_size(name)).unwrap_or(self.model.head_size)
        };
        // Latent attention reads its values from its keys.
        let is_latent = self.small_size("attention.key_length_mla").is_some();
        let value_length = if is_latent { 0 } else { length("attention.value_length") };
        let index_length = self.small_size("attention.indexer.key_length").unwrap_or(0);
        self.kv_heads(layer) * (length("attention.key_length") + value_length) + index_length
    }

    fn recurrent_state(&self, layer: usize) -> SequenceState {
        if !self.is_recurrent(layer) {
            return SequenceState::None;
        }
        let Summary { hidden, heads, head_size, .. } = *self.model;
        let size = |name| self.small_size(name).unwrap_or(0);
        // A convolution keeps all of its inputs but the oldest.
        let kept_inputs = size("ssm.conv_kernel").saturating_sub(1);
        let values = if let Some(head_size) = self.small_size("wkv.head_size") {
            hidden * (head_size + self.small_size("token_shift_count").unwrap_or(2))
        } else if let Some(kernel) = self.small_size("shortconv.l_cache") {
            hidden * (kernel - 1)
        } else if let Some(head_size) = self.small_size("kda.head_dim") {
            heads * head_size * (head_size + 3 * kept_inputs)
        } else if self.model.family == "minimax-01" {
            heads * head_size * head_size
        } else {
            let width = self.keys.size("ssm.inner_size", MAX_WIDTH).unwrap_or(0);
            let state_size = size("ssm.state_size");
            width * state_size + kept_inputs * (width + 2 * size("ssm.group_count") * state_size)
        };
        SequenceState::Recurrent { values }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::header::gguf::{GgufMetadata, Key};

    fn sizes(architecture: &str, own_keys: Value) -> StateSizes {
        let key = |name: String, value: Value| Key { name, value, bytes: Vec::new() };
        let mut keys = vec![
            key("general.architecture".into(), architecture.into()),
            key("tokenizer.ggml.tokens".into(), json!({ "length": 1000 })),
            key(format!("{architecture}.context_length"), 131_072.into()),
        ];
        for (name, value) in own_keys.as_object().unwrap() {
            keys.push(key(format!("{architecture}.{name}"), value.clone()));
        }
        let header = GgufMetadata { keys, tensors: Vec::new(), alignment: 32, data: 0..0 };
        Summary::from_gguf("model.gguf", &[&header]).unwrap().state_sizes()
    }

    #[test]
    fn latent_attention_keeps_only_its_compressed_keys_and_a_prediction_layer_none() {
        let deepseek = json!({
            "block_count": 62, "nextn_predict_layers": 1, "embedding_length": 7168,
            "attention.head_count": 128, "attention.head_count_kv": 1,
            "attention.key_length": 576, "attention.value_length": 512, "attention.key_length_mla": 192,
        });
        assert_eq!(
            sizes("deepseek2", deepseek),
            StateSizes { full_values: 61 * 576, ..StateSizes::default() }
        );
    }

    #[test]
    fn a_hybrid_has_keys_in_one_layer_of_each_interval() {
        let qwen = json!({
            "block_count": 32, "embedding_length": 4096, "attention.head_count": 16, "attention.head_count_kv": 4,
            "attention.key_length": 256, "attention.value_length": 256,
            "ssm.conv_kernel": 4, "ssm.inner_size": 4096, "ssm.state_size": 128, "ssm.group_count": 16,
        });
        let recurrent_values = 24 * (32 * 128 * 128 + 3 * 8192);
        assert_eq!(
            sizes("qwen35", qwen),
            StateSizes { full_values: 8 * 2048, recurrent_values, ..StateSizes::default() }
        );
    }

    #[test]
    fn a_layer_without_heads_is_recurrent_unless_it_is_a_feed_forward_block() {
        let nemotron = json!({
            "block_count": 3, "embedding_length": 64, "attention.head_count": 4,
            "attention.head_count_kv": [0, 0, 2], "feed_forward_length": [0, 96, 0],
            "ssm.conv_kernel": 4, "ssm.inner_size": 128, "ssm.state_size": 8, "ssm.group_count": 1,
        });
        let expected =
            StateSizes { full_values: 64, recurrent_values: 1024 + 3 * 144, ..StateSizes::default() };
        assert_eq!(sizes("nemotron_h", nemotron), expected);
    }

    #[test]
    fn windowed_layers_have_their_own_sizes_and_sharing_layers_none() {
        let gemma = json!({
            "block_count": 6, "embedding_length": 64, "attention.head_count": 8, "attention.head_count_kv": 2,
            "attention.key_length": 512, "attention.value_length": 512,
            "attention.key_length_swa": 256, "attention.value_length_swa": 256,
            "attention.sliding_window": 512, "attention.shared_kv_layers": 2,
            "attention.sliding_window_pattern": [true, true, true, false, true, false],
        });
        let expected = StateSizes {
            full_values: 2048,
            windowed_values: 3 * 1024,
            window: Some(512),
            ..StateSizes::default()
        };
        assert_eq!(sizes("gemma4", gemma), expected);

        let without_pattern = json!({ "block_count": 26, "embedding_length": 64, "attention.head_count": 1, "attention.sliding_window": 512 });
        assert_eq!(sizes("gemma3", without_pattern.clone()).full_values, 4 * 128);
        assert_eq!(sizes("llama", without_pattern).window, None);
    }
}
