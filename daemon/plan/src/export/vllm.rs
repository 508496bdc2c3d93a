//! What vLLM refuses to load, although the files' format can hold it. The rules are those of vLLM 0.36.

use enginery_compiler::export::{FloatType, Packing, Scheme, Writer};
use enginery_compiler::quantize::{Granularity, PlainQuant};
use enginery_model::{Description, Op, Problem, RopeScaling};
use enginery_reference::NumberType;
use enginery_spec::{Hardware, Job};

/// The activations of these families overflow float16.
const FAMILIES_WITHOUT_FLOAT16: [&str; 4] = ["gemma2", "gemma3", "gemma3_text", "glm4"];

pub fn takes_float16(model: &Description) -> bool {
    !FAMILIES_WITHOUT_FLOAT16.contains(&model.family)
}

/// vLLM's kernels for linear attention take only 16-bit floats.
pub fn takes_float32(model: &Description) -> bool {
    !model.blocks().any(|id| matches!(model.block(id).op, Op::DeltaNet(_)))
}

/// Whether vLLM follows `tie_word_embeddings`. For these families it always wants the head as a tensor of its own.
pub fn can_tie_head(model: &Description) -> bool {
    let always_untied = ["qwen3_next", "glm4_moe", "glm4v_moe", "nemotron_h"];
    !always_untied.contains(&model.family) && model.latent_attention().is_none()
}

/// Says which setting of the model vLLM would replace with one that it has built in.
pub fn ignored_setting(model: &Description) -> Option<String> {
    if model.short_conv().is_some() && !model.tied_head {
        return Some("it uses the embedding as LFM2's head, but this model has a head of its own".into());
    }
    if model.family != "gpt_oss" {
        return None;
    }
    let mut layers = model.windowed_layers().into_iter().enumerate();
    if layers.any(|(layer, is_windowed)| is_windowed != layer.is_multiple_of(2)) {
        return Some("it gives the sliding window to every other layer, whatever `layer_types` says".into());
    }
    if !model.rope.as_ref().is_some_and(|rope| matches!(rope.scaling, RopeScaling::Yarn { .. })) {
        return Some("it runs gpt-oss only with YaRN".into());
    }
    None
}

/// The properties of an export that decide whether vLLM loads it.
pub struct VllmExport<'a> {
    pub job: &'a Job,
    pub model: &'a Description,
    /// It is `None` if neither the spec nor the host says where the export will run.
    pub hardware: Option<Hardware>,
    pub scheme: Scheme,
    pub writer: Writer,
}

impl VllmExport<'_> {
    pub fn problems(&self) -> Vec<Problem> {
        let mut problems = Vec::new();
        let dtype_key = if self.job.spec.target.dtype.is_some() { "target.dtype" } else { "quantization" };
        if self.scheme.dtype == FloatType::Float32 && !takes_float32(self.model) {
            problems.push(self.refusal(dtype_key, "float32 for linear attention", "use bfloat16"));
        }
        if self.scheme.dtype == FloatType::Float16 && !takes_float16(self.model) {
            let form = format!("float16 for {}", self.model.family);
            problems.push(self.refusal(
                dtype_key,
                &form,
                "use bfloat16, on a device that has it, or float32",
            ));
        }
        if let Some(weights) = self.scheme.weights {
            problems.extend(match self.scheme.activations {
                None => self.weight_only_problem(weights),
                Some(activations) => self.experts_problem(weights, activations.per_token),
            });
        }
        if self.scheme.keeps_mxfp4 && self.scheme.dtype != FloatType::Bfloat16 {
            let form = format!("{} beside MXFP4 experts", self.scheme.dtype);
            problems.push(self.refusal("target.dtype", &form, "use bfloat16"));
        }
        if !self.model.is_uniform() {
            problems.extend(self.uniform_only_problem());
        }
        problems
    }

    /// Each model in vLLM has its own code for the older packings and for scales of whole tensors. Those forms are
    /// written only for models of plain attention and feed-forward blocks, where that code is the same.
    fn uniform_only_problem(&self) -> Option<Problem> {
        let refuse = |key: &str, form: &str, hint: &str| {
            let cause = format!("calls for {form}, which is not exported for a {} model", self.model.family);
            Some(self.job.key_problem(key, &cause, hint))
        };
        let is_per_channel =
            self.scheme.weights.is_some_and(|weights| weights.granularity == Granularity::Channel);
        if self.scheme.kv_cache.is_some() {
            refuse("quantization.kv_cache", "a quantized KV cache", "remove it")
        } else if self.writer != Writer::HuggingFace(Packing::CompressedTensors) {
            let hint = "remove it: the default packing, compressed-tensors, holds the same integers";
            refuse("target.options.packing", "this packing", hint)
        } else if self
            .scheme
            .activations
            .is_some_and(|activations| !(activations.per_token && is_per_channel))
        {
            let hint = "remove `per_token` and `per_channel`: the nearest form has both";
            refuse("quantization.activations", "one scale for a whole tensor", hint)
        } else {
            None
        }
    }

    fn weight_only_problem(&self, weights: PlainQuant) -> Option<Problem> {
        let is_int8 = weights.numbers == NumberType::Int8;
        if self.writer == Writer::HuggingFace(Packing::Gptq) && !weights.symmetric {
            let hint = "remove it: the default packing, compressed-tensors, has zero points";
            return Some(self.refusal("target.options.packing", "GPTQ's packing with zero points", hint));
        }
        if is_int8 && self.hardware == Some(Hardware::Cpu) {
            let hint = "the nearest form is `method: smoothquant`, which rounds the activations too";
            return Some(self.refusal("quantization", "int8 weights with float activations on a CPU", hint));
        }
        if is_int8 && !weights.symmetric && self.hardware == Some(Hardware::Rocm) {
            let hint = "the nearest form is `{weights: int8, symmetric: true}`";
            return Some(self.refusal("quantization", "int8 with zero points on ROCm", hint));
        }
        // Only vLLM's CUDA kernel takes experts that have a scale for each channel instead of each group.
        if self.model.experts().is_some()
            && weights.granularity == Granularity::Channel
            && let Some(hardware @ (Hardware::Cpu | Hardware::Rocm)) = self.hardware
        {
            let form = format!("experts with a scale for each channel on {hardware}");
            return Some(self.refusal("quantization", &form, "set `weights`, with a `group_size` of 128"));
        }
        None
    }

    fn experts_problem(&self, weights: PlainQuant, per_token: bool) -> Option<Problem> {
        let per_channel = weights.granularity == Granularity::Channel;
        let is_loadable = match weights.numbers {
            NumberType::Fp8 => per_channel == per_token,
            _ => per_channel && per_token,
        };
        if is_loadable || self.model.experts().is_none() {
            return None;
        }
        let hint = "remove `per_token` and `per_channel`: the nearest form has both";
        Some(self.refusal("quantization.activations", "experts with these scales", hint))
    }

    fn refusal(&self, key: &str, form: &str, hint: &str) -> Problem {
        self.job.key_problem(key, &format!("calls for {form}, which vllm does not load"), hint)
    }
}
