//! The check `settings`: what llama.cpp takes from the GGUF's keys, against the model's config.
//!
//! Keys and defaults are stated here a second time, on purpose. If they were taken from the compiler, a mistake there
//! would cancel itself out.

use std::collections::HashSet;
use std::fmt::Display;

use enginery_model::{Description, Embedding, Norm, Result, Rope, RopeScaling, Summary};
use enginery_reference::rope_frequency;
use serde_json::Value;

use crate::check::{Check, CheckName};
use crate::engine_file::EngineFile;

/// The relative difference that is allowed. Converters compute some values in float32, and store others rounded.
const TOLERANCE: f64 = 1e-4;
/// llama.cpp takes this rotary base if the GGUF names none.
const DEFAULT_ROPE_BASE: f64 = 10_000.0;

/// A pair whose frequency is divided by this or more stands still at every position.
const STILL_PAIR_DIVISOR: f64 = 1e15;

const PREDICTION_LAYERS_KEY: &str = "nextn_predict_layers";
const WINDOW_SIZE_KEY: &str = "attention.sliding_window";
const WINDOW_PATTERN_KEY: &str = "attention.sliding_window_pattern";

/// `served_length` is the length of the longest text that the engine will be given. `compare_own_keys`
/// compares the keys that are peculiar to the architecture.
pub fn check(
    file: &EngineFile,
    model: &Description,
    served_length: usize,
    is_compiled: bool,
    compare_own_keys: impl FnOnce(&mut SettingsComparison) -> Result<()>,
) -> Result<Check> {
    let mut comparison =
        SettingsComparison { file, model, differences: Vec::new(), settled_keys: HashSet::new() };
    compare_own_keys(&mut comparison)?;
    comparison.compare_sizes();
    comparison.compare_scales();
    comparison.compare_reranker();
    comparison.compare_window(served_length + model.soft_prompt);
    if let Some(rope) = &model.rope {
        comparison.compare_rope_keys(rope);
        comparison.compare_rope_tensors(rope)?;
    }
    if comparison.differences.is_empty() {
        let detail = "the GGUF's sizes, scales, window and rotary settings are the model's";
        return Ok(Check::passed(CheckName::Settings, detail));
    }
    let hint = if is_compiled {
        "the engine's file was written wrongly; report this"
    } else {
        "choose a GGUF that was converted rightly, or name the model that this one was made from"
    };
    Ok(Check::failed(CheckName::Settings, comparison.differences.join(", and "), hint))
}

fn is_close(a: f64, b: f64) -> bool {
    (a - b).abs() <= TOLERANCE * a.abs().max(b.abs())
}

/// Collects the differences between a GGUF and a model. Keys are named without their architecture's prefix.
pub struct SettingsComparison<'a> {
    file: &'a EngineFile,
    model: &'a Description,
    differences: Vec<String>,
    /// The first comparison of a key is the one that counts.
    settled_keys: HashSet<String>,
}

impl<'a> SettingsComparison<'a> {
    fn architecture(&self) -> &'a str {
        &self.file.summary.family
    }

    /// Returns the key's value, which is null if the GGUF lacks it.
    pub fn value(&self, key: &str) -> &'a Value {
        self.file.header.get(&format!("{}.{key}", self.architecture()))
    }

    /// `actual` continues a sentence whose subject is the key, as in "is 4096".
    pub fn add_difference(&mut self, key: &str, actual: String, expected: impl Display) {
        let full_key = format!("{}.{key}", self.architecture());
        self.differences.push(format!("`{full_key}` {actual}, but the model's config gives {expected}"));
    }

    /// Keeps later comparisons from looking at the key. Returns false if an earlier one has done so.
    pub fn settle(&mut self, key: &str) -> bool {
        self.settled_keys.insert(key.into())
    }

    /// Compares a number, or each of a list with one for each layer. llama.cpp takes `default` for a missing key.
    pub fn expect_number(&mut self, key: &str, default: f64, expected: f64) {
        if !self.settle(key) {
            return;
        }
        let value = self.value(key);
        let values = match value {
            Value::Array(per_layer) => per_layer.as_slice(),
            single => std::slice::from_ref(single),
        };
        let mut numbers = values.iter().map(|value| value.as_f64().unwrap_or(default));
        if let Some(actual) = numbers.find(|&actual| !is_close(actual, expected)) {
            let verb = if value.is_null() { "is missing, which means" } else { "is" };
            self.add_difference(key, format!("{verb} {}", actual as f32), expected as f32);
        }
    }

    /// Compares a factor for which llama.cpp reads zero like a missing key, that is as `default`.
    pub fn expect_factor(&mut self, key: &str, default: f64, expected: Option<f64>) {
        let expected = expected.unwrap_or(default);
        let is_zero = self.value(key).as_f64() == Some(0.0);
        if is_zero && is_close(expected, default) {
            self.settle(key);
            return;
        }
        self.expect_number(key, default, expected);
    }

    pub fn expect_size(&mut self, key: &str, default: usize, expected: usize) {
        self.expect_number(key, default as f64, expected as f64);
    }

    /// Compares a size that differs from layer to layer. The GGUF has a list, or one size for all layers.
    pub fn expect_sizes_by_layer(&mut self, key: &str, expected: &[usize]) {
        if !self.settle(key) {
            return;
        }
        let value = self.value(key);
        for (layer, &expected) in expected.iter().enumerate() {
            let actual = if value.is_array() { &value[layer] } else { value };
            if *actual != expected {
                return self.add_difference(key, format!("is {actual} for layer {layer}"), expected);
            }
        }
    }

    pub fn expect_flag(&mut self, key: &str, default: bool, expected: bool) {
        let actual = self.value(key).as_bool().unwrap_or(default);
        if actual != expected {
            self.add_difference(key, format!("means {actual}"), expected);
        }
    }

    /// Compares a key that only our runtime reads. It has no architecture's prefix, and is false if it is missing.
    pub fn expect_own_flag(&mut self, key: &str, expected: bool) {
        let actual = *self.file.header.get(key) == true;
        if actual != expected {
            self.differences.push(format!("`{key}` means {actual}, but the model's config gives {expected}"));
        }
    }

    fn compare_sizes(&mut self) {
        let model = self.model;
        let attention = model.attention();
        let default_head_size = model.hidden / attention.heads.max(1);
        if model.prediction_layer.is_some() {
            self.expect_size(PREDICTION_LAYERS_KEY, 0, 1);
        }
        // The blocks include the prediction layers, which a ready GGUF has whether or not they are used.
        let prediction_layers = self.value(PREDICTION_LAYERS_KEY).as_u64().unwrap_or(0) as usize;
        self.expect_size("block_count", 0, model.layers.len().saturating_add(prediction_layers));
        self.expect_size("embedding_length", 0, model.hidden);
        self.expect_size("attention.head_count", 0, attention.heads);
        self.expect_size("attention.head_count_kv", attention.heads, attention.kv_heads);
        self.expect_size("attention.key_length", default_head_size, attention.head_size);
        self.expect_size("attention.value_length", default_head_size, attention.head_size);
        self.expect_size("expert_count", 0, model.experts().map_or(0, |experts| experts.count));
        self.expect_size("expert_used_count", 0, model.experts().map_or(0, |experts| experts.used));
    }

    fn compare_scales(&mut self) {
        let Description { scales, logit_cap, norm, norm_epsilon, .. } = *self.model;
        let attention = self.model.attention();
        let epsilon_key = match norm {
            Norm::Rms => "attention.layer_norm_rms_epsilon",
            Norm::Layer => "attention.layer_norm_epsilon",
        };
        self.expect_number(epsilon_key, 0.0, norm_epsilon);
        self.expect_factor("embedding_scale", 1.0, scales.embedding);
        self.expect_factor("residual_scale", 1.0, scales.residual);
        self.expect_factor("logit_scale", 1.0, scales.logits);
        self.expect_factor("expert_weights_scale", 1.0, self.model.experts().map(|moe| moe.routing.scale));
        // For Gemma, llama.cpp works out the attention scale by itself.
        if !self.architecture().starts_with("gemma") {
            self.expect_factor("attention.scale", (attention.head_size as f64).powf(-0.5), attention.scale);
        }

        let is_gemma2 = self.architecture() == "gemma2";
        let default_attention_cap = if is_gemma2 { 50.0 } else { 0.0 };
        let default_logits_cap = if is_gemma2 { 30.0 } else { 0.0 };
        self.expect_number(
            "attn_logit_softcapping",
            default_attention_cap,
            attention.score_cap.unwrap_or(0.0),
        );
        self.expect_number("final_logit_softcapping", default_logits_cap, logit_cap.unwrap_or(0.0));
    }

    /// The engine and the reference are given the same ids, so no other check would see a pair that is joined wrongly.
    /// None sees the sigmoid either.
    fn compare_reranker(&mut self) {
        let Some(expected) = self.model.embedding.as_ref().filter(|model| model.reranker.is_some()) else {
            return;
        };
        let is_same = self.file.summary.embedding.as_ref().is_some_and(|actual| {
            actual.reranker == expected.reranker
                && actual.prompt == expected.prompt
                && actual.lower_case == expected.lower_case
        });
        if !is_same {
            let key = Embedding::KEY;
            self.differences
                .push(format!("`{key}` joins a pair or reports its score otherwise than the model"));
        }
    }

    fn compare_window(&mut self, served_positions: usize) {
        let runtime_applies_window = Summary::applies_window(self.architecture());
        let Some(window) = &self.model.window else {
            let size = self.value(WINDOW_SIZE_KEY).as_u64().unwrap_or(0);
            if size > 0 && runtime_applies_window {
                self.add_difference(WINDOW_SIZE_KEY, format!("is {size}"), "no window");
            }
            return;
        };
        if !runtime_applies_window {
            if window.size < served_positions {
                let actual =
                    format!("is not applied by the runtime, which would serve {served_positions} positions");
                self.add_difference(WINDOW_SIZE_KEY, actual, format!("a window of {}", window.size));
            }
            return;
        }

        let default_size = if self.architecture() == "gemma2" { 4096 } else { 0 };
        self.expect_size(WINDOW_SIZE_KEY, default_size, window.size);
        if let Some(rope) = &window.rope {
            self.expect_number("rope.freq_base_swa", DEFAULT_ROPE_BASE, rope.base);
        }
        // If no layer uses the window, it spans all of the model's positions. It then hides nothing, so it does not
        // matter to which layers the GGUF applies it.
        let windowed_layers = self.model.windowed_layers();
        if windowed_layers.contains(&true) && self.settle(WINDOW_PATTERN_KEY) {
            self.compare_window_pattern(&windowed_layers);
        }
    }

    /// Reports the first layer that has a window in the GGUF but not in the model's config, or the reverse.
    fn compare_window_pattern(&mut self, expected_layers: &[bool]) {
        let describe = |has_window: bool| if has_window { "a window" } else { "no window" };
        for (layer, &expected) in expected_layers.iter().enumerate() {
            let actual = self.layer_has_window(layer);
            if actual != expected {
                let difference = format!("gives layer {layer} {}", describe(actual));
                self.add_difference(WINDOW_PATTERN_KEY, difference, describe(expected));
                return;
            }
        }
    }

    /// The GGUF gives a flag for each layer, or a period whose last layer has no window. In ModernBERT, it is the
    /// period's first layer.
    fn layer_has_window(&self, layer: usize) -> bool {
        let pattern = self.value(WINDOW_PATTERN_KEY);
        if let Value::Array(flags) = pattern {
            return flags.get(layer).is_some_and(|flag| *flag == true || *flag == 1);
        }
        if self.architecture() == "modern-bert" {
            let period = pattern.as_u64().unwrap_or(3) as usize;
            return period == 0 || !layer.is_multiple_of(period);
        }
        let default_period = if matches!(self.architecture(), "gemma2" | "gpt-oss") { 2 } else { 6 };
        let period = pattern.as_u64().unwrap_or(default_period) as usize;
        period == 0 || !(layer + 1).is_multiple_of(period)
    }

    fn compare_rope_keys(&mut self, rope: &Rope) {
        self.expect_number("rope.freq_base", DEFAULT_ROPE_BASE, rope.base);
        self.expect_size("rope.dimension_count", self.model.attention().head_size, rope.features);

        let attention_factor = match rope.scaling {
            // llama.cpp applies YaRN's standard factor by itself, so the key holds only what is left.
            RopeScaling::Yarn { factor, attention_factor, .. } => {
                attention_factor / (1.0 + 0.1 * factor.max(1.0).ln())
            }
            RopeScaling::LongRope { attention_factor, .. } => attention_factor,
            RopeScaling::None | RopeScaling::Linear { .. } => 1.0,
            RopeScaling::Llama3 { .. } | RopeScaling::Proportional { .. } => 1.0,
        };
        self.expect_number("rope.scaling.attn_factor", 1.0, attention_factor);
        self.compare_rope_scaling_factor(&rope.scaling);
        if let RopeScaling::Yarn { ramp, .. } = rope.scaling {
            self.expect_number("rope.scaling.yarn_beta_fast", 32.0, ramp.beta_fast);
            self.expect_number("rope.scaling.yarn_beta_slow", 1.0, ramp.beta_slow);
        }

        let summary = &self.file.summary;
        let original_positions = match &rope.scaling {
            RopeScaling::Yarn { original_positions, .. } => original_positions,
            // LongRoPE's original length matters only if one side switches to other factors there.
            RopeScaling::LongRope { long_factors, original_positions, .. }
                if long_factors.is_some() || summary.short_rope_positions.is_some() =>
            {
                original_positions
            }
            _ => return,
        };
        let key = "rope.scaling.original_context_length";
        self.expect_number(key, summary.positions as f64, original_positions.floor());
    }

    fn compare_rope_scaling_factor(&mut self, scaling: &RopeScaling) {
        const TYPE_KEY: &str = "rope.scaling.type";
        const FACTOR_KEY: &str = "rope.scaling.factor";
        const OLD_FACTOR_KEY: &str = "rope.scale_linear";

        let factor = match *scaling {
            RopeScaling::Linear { factor } | RopeScaling::Yarn { factor, .. } => factor,
            RopeScaling::None | RopeScaling::LongRope { .. } => 1.0,
            RopeScaling::Llama3 { .. } | RopeScaling::Proportional { .. } => 1.0,
        };
        let actual_type = self.value(TYPE_KEY).as_str().unwrap_or("linear");
        let expected_type = if matches!(scaling, RopeScaling::Yarn { .. }) { "yarn" } else { "linear" };
        if factor != 1.0 && actual_type != expected_type {
            self.add_difference(TYPE_KEY, format!("means {actual_type}"), expected_type);
        }
        if actual_type != "none" {
            let has_only_old_key = self.value(FACTOR_KEY).is_null() && !self.value(OLD_FACTOR_KEY).is_null();
            let key = if has_only_old_key { OLD_FACTOR_KEY } else { FACTOR_KEY };
            self.expect_factor(key, 1.0, Some(factor));
        }
    }

    /// Llama 3's scaling, LongRoPE and proportional RoPE are stored as tensors, by which llama.cpp divides each frequency.
    fn compare_rope_tensors(&mut self, rope: &Rope) -> Result<()> {
        self.compare_rope_divisors(rope, "rope_factors_short.weight", 0)?;

        let model_has_long_factors = self.model.short_rope_positions().is_some();
        let only_gguf_has_factors = self.file.summary.short_rope_positions.is_some() && !has_divisors(rope);
        if model_has_long_factors || only_gguf_has_factors {
            self.compare_rope_divisors(rope, "rope_factors_long.weight", usize::MAX)?;
        }
        Ok(())
    }

    /// Compares the divisors for a text of `text_length` tokens. llama.cpp reads them from `rope_freqs.weight`, or
    /// else from `factors_tensor`.
    fn compare_rope_divisors(&mut self, rope: &Rope, factors_tensor: &str, text_length: usize) -> Result<()> {
        let pairs = rope.features / 2;
        let tensor =
            ["rope_freqs.weight", factors_tensor].into_iter().find(|name| self.file.has_tensor(name));
        let mut divisors = vec![1.0; pairs];
        if let Some(name) = tensor {
            divisors.resize(self.file.data.tensor(name)?.weights, 1.0);
            self.file.data.read(name, 0, &mut divisors)?;
        }

        let unscaled = Rope { scaling: RopeScaling::None, ..rope.clone() };
        for (pair, &actual) in divisors.iter().enumerate().take(pairs) {
            let expected = if has_divisors(rope) {
                rope_frequency(&unscaled, pair, 0) / rope_frequency(rope, pair, text_length)
            } else {
                1.0
            };
            let limited = |divisor: f64| divisor.clamp(0.0, STILL_PAIR_DIVISOR);
            if !is_close(limited(actual.into()), limited(expected)) {
                let source = match tensor {
                    Some(name) => format!("`{name}`"),
                    None => "no `rope_freqs.weight` or `rope_factors_*.weight`".into(),
                };
                self.differences.push(format!(
                    "with {source}, the rotary frequency {pair} is divided by {actual}, but the model's config gives {}",
                    expected as f32
                ));
                break;
            }
        }
        Ok(())
    }
}

fn has_divisors(rope: &Rope) -> bool {
    matches!(
        rope.scaling,
        RopeScaling::Llama3 { .. } | RopeScaling::LongRope { .. } | RopeScaling::Proportional { .. }
    )
}
