//! The families that vLLM runs, by the names under which it and `transformers` know their language models.

use enginery_model::Description;
use serde_json::{Map, Value};

pub struct ModelClass {
    /// The export's `model_type`.
    pub model_type: &'static str,
    /// The entry of `architectures`, by which vLLM finds its code for the model.
    pub name: &'static str,
    /// The other types whose language model is of this class, such as those of multimodal checkpoints.
    other_types: &'static [&'static str],
}

const fn class(
    model_type: &'static str,
    name: &'static str,
    other_types: &'static [&'static str],
) -> ModelClass {
    ModelClass { model_type, name, other_types }
}

/// `transformers` 4 has these too, so their configs are written in a form that every version reads.
const PORTABLE_CLASSES: [ModelClass; 13] = [
    class("llama", "LlamaForCausalLM", &[]),
    class("mistral", "MistralForCausalLM", &["mistral3"]),
    class("mixtral", "MixtralForCausalLM", &[]),
    class("qwen2", "Qwen2ForCausalLM", &[]),
    class("qwen3", "Qwen3ForCausalLM", &[]),
    class("qwen3_moe", "Qwen3MoeForCausalLM", &[]),
    class("granite", "GraniteForCausalLM", &[]),
    class("granitemoe", "GraniteMoeForCausalLM", &[]),
    class("phi3", "Phi3ForCausalLM", &[]),
    class("glm", "GlmForCausalLM", &[]),
    class("glm4", "Glm4ForCausalLM", &[]),
    class("gemma2", "Gemma2ForCausalLM", &[]),
    class("gemma3_text", "Gemma3ForCausalLM", &["gemma3"]),
];

const NEWER_CLASSES: &[ModelClass] = &[
    class("smollm3", "SmolLM3ForCausalLM", &[]),
    class("ministral3", "Ministral3ForCausalLM", &[]),
    class("lfm2", "Lfm2ForCausalLM", &["lfm2_vl"]),
    class("lfm2_moe", "Lfm2MoeForCausalLM", &[]),
    class("qwen3_next", "Qwen3NextForCausalLM", &[]),
    class("qwen3_5_text", "Qwen3_5ForCausalLM", &["qwen3_5"]),
    class("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", &["qwen3_5_moe"]),
    class("gemma4_text", "Gemma4ForCausalLM", &["gemma4"]),
    class("gemma4_unified_text", "Gemma4ForCausalLM", &["gemma4_unified"]),
    class("gpt_oss", "GptOssForCausalLM", &[]),
    class("glm4_moe", "Glm4MoeForCausalLM", &["glm4v_moe"]),
    class("glm4_moe_lite", "Glm4MoeLiteForCausalLM", &[]),
    class("deepseek_v3", "DeepseekV3ForCausalLM", &["kimi_k2", "kimi_k25"]),
    class("granitemoehybrid", "GraniteMoeHybridForCausalLM", &[]),
    class("nemotron_h", "NemotronHForCausalLM", &[]),
];

impl ModelClass {
    fn all() -> impl Iterator<Item = &'static Self> {
        PORTABLE_CLASSES.iter().chain(NEWER_CLASSES)
    }

    pub fn find(model_type: &str) -> Option<&'static Self> {
        Self::all().find(|class| class.model_type == model_type || class.other_types.contains(&model_type))
    }

    /// The class of the model's language model. One multimodal type may hold several, so its config has the first say.
    pub fn of(model: &Description, config: &Map<String, Value>) -> &'static Self {
        let text_type = config.get("text_config").and_then(|text_config| text_config["model_type"].as_str());
        let named = text_type.and_then(Self::find);
        named.or(Self::find(model.family)).expect("the plan has refused any other family")
    }

    pub fn model_types() -> Vec<&'static str> {
        Self::all().map(|class| class.model_type).collect()
    }

    pub fn is_portable(&self) -> bool {
        PORTABLE_CLASSES.iter().any(|class| class.model_type == self.model_type)
    }
}
