//! Megatron's launch command, which holds the settings of the model. Flags are named without their `--`.

use safetensors::Dtype;
use serde_json::{Value, json};

/// A larger size is ignored, so that a damaged command cannot ask for any amount of memory.
const MAX_SIZE: usize = 1 << 22;

pub struct MegatronArguments<'a>(pub &'a [String]);

impl MegatronArguments<'_> {
    pub fn has(&self, flag: &str) -> bool {
        self.0.iter().any(|word| word.strip_prefix("--") == Some(flag))
    }

    /// Returns the word after the flag.
    pub fn text(&self, flag: &str) -> Option<&str> {
        let pair = self.0.windows(2).find(|pair| pair[0].strip_prefix("--") == Some(flag))?;
        Some(&pair[1])
    }

    /// Returns the flag's value as JSON, which is null if it is missing.
    fn number(&self, flag: &str) -> Value {
        self.text(flag).and_then(|text| text.parse().ok()).unwrap_or_default()
    }

    /// Returns the numbers of a comma-separated list.
    pub fn sizes(&self, flag: &str) -> Vec<usize> {
        let Some(list) = self.text(flag) else { return Vec::new() };
        list.split(',').filter_map(|size| size.parse().ok()).filter(|&size| size <= MAX_SIZE).collect()
    }

    /// Returns the flag's value if that is a positive size.
    pub fn size(&self, flag: &str) -> Option<usize> {
        self.sizes(flag).pop().filter(|&size| size > 0)
    }

    pub fn float_type(&self) -> Dtype {
        if self.has("fp16") {
            Dtype::F16
        } else if self.has("bf16") {
            Dtype::BF16
        } else {
            Dtype::F32
        }
    }

    /// Whether the command asks for the kind of layer that every exported model has.
    pub fn has_supported_layers(&self) -> bool {
        self.has("swiglu")
            && self.has("disable-bias-linear")
            && self.text("normalization") == Some("RMSNorm")
            && self.text("position-embedding-type") == Some("rope")
    }

    fn model_type(&self) -> &'static str {
        if self.has("use-glm-rope") {
            "glm"
        } else if self.has("num-experts") {
            "mixtral"
        } else if self.has("qk-layernorm") {
            "qwen3"
        } else if self.has("add-qkv-bias") {
            "qwen2"
        } else {
            "llama"
        }
    }

    /// Translates the arguments into the config of `transformers` that describes the same model.
    pub fn to_transformers_config(&self) -> Value {
        let kv_heads_flag =
            if self.has("group-query-attention") { "num-query-groups" } else { "num-attention-heads" };
        let layers =
            self.size("num-layers").map(|slots| slots.saturating_sub(self.sizes("noop-layers").len()));
        let rope_scaling = self.text("rope-scaling-type").map(|rope_type| {
            json!({
                "rope_type": rope_type,
                "factor": self.number("rope-scaling-factor"),
                "low_freq_factor": self.number("low-freq-factor"),
                "high_freq_factor": self.number("high-freq-factor"),
                "original_max_position_embeddings": self.number("original-max-position-embeddings"),
            })
        });
        json!({
            "model_type": self.model_type(),
            "vocab_size": self.number("vocab-size"),
            "hidden_size": self.number("hidden-size"),
            "intermediate_size": self.number("ffn-hidden-size"),
            "num_hidden_layers": layers,
            "num_attention_heads": self.number("num-attention-heads"),
            "num_key_value_heads": self.number(kv_heads_flag),
            "head_dim": self.number("kv-channels"),
            "max_position_embeddings": self.number("max-position-embeddings"),
            "rms_norm_eps": self.number("norm-epsilon"),
            "rope_theta": self.number("rotary-base"),
            "rope_scaling": rope_scaling,
            "partial_rotary_factor": self.number("rotary-percent").as_f64().unwrap_or(1.0),
            "attention_bias": self.has("add-qkv-bias"),
            "tie_word_embeddings": !self.has("untie-embeddings-and-output-weights"),
            "num_local_experts": self.number("num-experts"),
            "num_experts_per_tok": self.number("moe-router-topk"),
        })
    }
}
