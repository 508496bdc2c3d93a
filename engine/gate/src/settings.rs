//! The check `settings`: what llama.cpp takes from the GGUF's keys, against the model's config.
//!
//! Keys and defaults are stated here a second time, on purpose: taken from the compiler, a mistake there would cancel
//! itself out.

use enginery_model::{Description, Norm, Result, Rope, RopeScaling, Summary};
use enginery_reference::frequency;
use serde_json::Value;

use crate::engine_file::EngineFile;
use crate::{Check, Name};

/// Converters compute some values in float32, and others store them rounded.
const TOLERANCE: f64 = 1e-4;

/// `served` is the length of the longest text.
pub fn check(file: &EngineFile, model: &Description, served: usize, is_compiled: bool) -> Result<Check> {
    let mut comparison = Comparison { file, model, differences: Vec::new() };
    comparison.sizes();
    comparison.scales();
    comparison.window(served + model.soft_prompt);
    if let Some(rope) = &model.rope {
        comparison.rope(rope);
        comparison.rope_divisors(rope)?;
    }
    if comparison.differences.is_empty() {
        let detail = "the GGUF's sizes, scales, window and rotary settings are the model's";
        return Ok(Check::new(Name::Settings, true, detail, ""));
    }
    let hint = match is_compiled {
        true => "the engine's file was written wrongly; report this",
        false => "choose a GGUF that was converted rightly, or name the model that this one was made from",
    };
    Ok(Check::new(Name::Settings, false, comparison.differences.join(", and "), hint))
}

struct Comparison<'a> {
    file: &'a EngineFile,
    model: &'a Description,
    differences: Vec<String>,
}

fn is_close(a: f64, b: f64) -> bool {
    (a - b).abs() <= TOLERANCE * a.abs().max(b.abs())
}

impl<'a> Comparison<'a> {
    fn architecture(&self) -> &'a str {
        &self.file.summary.family
    }

    fn value(&self, name: &str) -> &'a Value {
        self.file.header.get(&format!("{}.{name}", self.architecture()))
    }

    fn differ(&mut self, name: &str, found: String, wanted: impl std::fmt::Display) {
        let key = format!("{}.{name}", self.architecture());
        self.differences.push(format!("`{key}` {found}, but the model's config gives {wanted}"));
    }

    /// `default` is what llama.cpp takes for a key that is missing. A key may have a value for each layer.
    fn expect(&mut self, name: &str, default: f64, wanted: f64) {
        let value = self.value(name);
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let mut numbers = values.iter().map(|value| value.as_f64().unwrap_or(default));
        if let Some(found) = numbers.find(|found| !is_close(*found, wanted)) {
            let verb = if value.is_null() { "is missing, which means" } else { "is" };
            self.differ(name, format!("{verb} {}", found as f32), wanted as f32);
        }
    }

    /// For a factor of which zero means the same as a missing key.
    fn expect_factor(&mut self, name: &str, neutral: f64, wanted: Option<f64>) {
        let wanted = wanted.unwrap_or(neutral);
        if self.value(name).as_f64() != Some(0.0) || !is_close(wanted, neutral) {
            self.expect(name, neutral, wanted);
        }
    }

    fn sizes(&mut self) {
        let model = self.model;
        let (experts, used) = model.experts.map_or((0, 0), |experts| (experts.count, experts.used));
        let sizes = [
            ("block_count", 0, model.layers),
            ("embedding_length", 0, model.hidden),
            ("attention.head_count", 0, model.heads),
            ("attention.head_count_kv", model.heads, model.kv_heads),
            ("attention.key_length", model.hidden / model.heads, model.head_size),
            ("attention.value_length", model.hidden / model.heads, model.head_size),
            ("expert_count", 0, experts),
            ("expert_used_count", 0, used),
        ];
        for (name, default, wanted) in sizes {
            self.expect(name, default as f64, wanted as f64);
        }
    }

    fn scales(&mut self) {
        let Description { scales, caps, head_size, norm, norm_epsilon, .. } = *self.model;
        match norm {
            Norm::Rms => self.expect("attention.layer_norm_rms_epsilon", 0.0, norm_epsilon),
            Norm::Layer => self.expect("attention.layer_norm_epsilon", 0.0, norm_epsilon),
        }
        self.expect_factor("embedding_scale", 1.0, scales.embedding);
        self.expect_factor("residual_scale", 1.0, scales.residual);
        self.expect_factor("logit_scale", 1.0, scales.logits);
        self.expect_factor("expert_weights_scale", 1.0, None);
        // For Gemma, llama.cpp works this one out by itself.
        if !self.architecture().starts_with("gemma") {
            self.expect_factor("attention.scale", (head_size as f64).powf(-0.5), scales.attention);
        }
        let (attention_cap, logits_cap) =
            if self.architecture() == "gemma2" { (50.0, 30.0) } else { (0.0, 0.0) };
        self.expect("attn_logit_softcapping", attention_cap, caps.attention.unwrap_or(0.0));
        self.expect("final_logit_softcapping", logits_cap, caps.logits.unwrap_or(0.0));
    }

    fn window(&mut self, served: usize) {
        const SIZE: &str = "attention.sliding_window";
        const PATTERN: &str = "attention.sliding_window_pattern";
        let Some(window) = &self.model.window else {
            let named = self.value(SIZE).as_u64().filter(|size| *size > 0);
            if let Some(size) = named
                && Summary::applies_window(self.architecture())
            {
                self.differ(SIZE, format!("is {size}"), "no window");
            }
            return;
        };
        if !Summary::applies_window(self.architecture()) {
            if window.size < served {
                let found = format!("is not applied by the runtime, which would serve {served} positions");
                self.differ(SIZE, found, format!("a window of {}", window.size));
            }
            return;
        }
        let (usual_size, usual_period) = if self.architecture() == "gemma2" { (4096.0, 2) } else { (0.0, 6) };
        self.expect(SIZE, usual_size, window.size as f64);
        if let Some(base) = window.rope_base {
            self.expect("rope.freq_base_swa", 10_000.0, base);
        }
        // A window that no layer has is as wide as the model, and so hides nothing wherever it is applied.
        if !window.layers.contains(&true) {
            return;
        }
        let pattern = self.value(PATTERN);
        let period = pattern.as_u64().unwrap_or(usual_period) as usize;
        let slides = |layer: usize| match pattern {
            Value::Array(listed) => listed.get(layer).is_some_and(|own| *own == true || *own == 1),
            _ => period == 0 || !(layer + 1).is_multiple_of(period),
        };
        if let Some(layer) = (0..window.layers.len()).find(|layer| slides(*layer) != window.layers[*layer]) {
            let kind = |slides: bool| if slides { "a window" } else { "no window" };
            self.differ(
                PATTERN,
                format!("gives layer {layer} {}", kind(slides(layer))),
                kind(!slides(layer)),
            );
        }
    }

    fn rope(&mut self, rope: &Rope) {
        const KIND: &str = "rope.scaling.type";
        const ORIGINAL: &str = "rope.scaling.original_context_length";
        self.expect("rope.freq_base", 10_000.0, rope.base);
        self.expect("rope.dimension_count", self.model.head_size as f64, rope.features as f64);

        let (factor, attention_factor) = match rope.scaling {
            RopeScaling::Linear { factor } => (factor, 1.0),
            // llama.cpp applies YaRN's usual factor by itself.
            RopeScaling::Yarn { factor, attention_factor, .. } => {
                (factor, attention_factor / (1.0 + 0.1 * factor.max(1.0).ln()))
            }
            RopeScaling::LongRope { attention_factor, .. } => (1.0, attention_factor),
            RopeScaling::None | RopeScaling::Llama3 { .. } => (1.0, 1.0),
        };
        self.expect("rope.scaling.attn_factor", 1.0, attention_factor);
        let kind = self.value(KIND).as_str().unwrap_or("linear");
        let wanted_kind = if matches!(rope.scaling, RopeScaling::Yarn { .. }) { "yarn" } else { "linear" };
        if factor != 1.0 && kind != wanted_kind {
            self.differ(KIND, format!("means {kind}"), wanted_kind);
        }
        if kind != "none" {
            let has_old_key =
                self.value("rope.scaling.factor").is_null() && !self.value("rope.scale_linear").is_null();
            self.expect_factor(
                if has_old_key { "rope.scale_linear" } else { "rope.scaling.factor" },
                1.0,
                Some(factor),
            );
        }

        let positions = self.file.summary.positions as f64;
        match &rope.scaling {
            RopeScaling::Yarn { original_positions, .. } => {
                self.expect(ORIGINAL, positions, original_positions.floor())
            }
            RopeScaling::LongRope { long_factors, original_positions, .. }
                if long_factors.is_some() || self.file.summary.short_rope_positions.is_some() =>
            {
                self.expect(ORIGINAL, positions, original_positions.floor())
            }
            _ => {}
        }
    }

    /// Llama 3's scaling and LongRoPE's travel as tensors, by which llama.cpp divides each frequency.
    fn rope_divisors(&mut self, rope: &Rope) -> Result<()> {
        let plain = Rope { scaling: RopeScaling::None, ..rope.clone() };
        let is_divided = matches!(rope.scaling, RopeScaling::Llama3 { .. } | RopeScaling::LongRope { .. });
        let mut sets = vec![("rope_factors_short.weight", 0)];
        if self.model.short_rope_positions().is_some()
            || self.file.summary.short_rope_positions.is_some() && !is_divided
        {
            sets.push(("rope_factors_long.weight", usize::MAX));
        }
        for (own, text_length) in sets {
            let data = &self.file.data;
            let name = ["rope_freqs.weight", own].into_iter().find(|name| data.tensor(name).is_ok());
            let mut found = vec![1.0; rope.features / 2];
            if let Some(name) = name {
                found.resize(data.tensor(name)?.weights, 1.0);
                data.read(name, 0, &mut found)?;
            }
            let wanted = |pair| match is_divided {
                true => frequency(&plain, pair, 0) / frequency(rope, pair, text_length),
                false => 1.0,
            };
            let mut pairs = found.iter().zip(0..rope.features / 2);
            if let Some((found, pair)) =
                pairs.find(|(found, pair)| !is_close(f64::from(**found), wanted(*pair)))
            {
                let source = name
                    .map_or("no `rope_freqs.weight` or `rope_factors_*.weight`".into(), |name| {
                        format!("`{name}`")
                    });
                self.differences.push(format!(
                    "with {source}, the rotary frequency {pair} is divided by {found}, but the model's config gives {}",
                    wanted(pair) as f32
                ));
            }
        }
        Ok(())
    }
}
