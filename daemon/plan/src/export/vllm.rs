//! What vLLM refuses to load, although the files' format can hold it. The rules are those of vLLM 0.36.

use enginery_compiler::export::{FloatType, Packing, Scheme, Writer};
use enginery_compiler::quantize::{Granularity, PlainQuant};
use enginery_model::{Description, Problem};
use enginery_reference::NumberType;
use enginery_spec::{Hardware, Job};

/// The activations of these families overflow float16.
const FAMILIES_WITHOUT_FLOAT16: [&str; 3] = ["gemma2", "gemma3_text", "glm4"];

pub fn takes_float16(model: &Description) -> bool {
    !FAMILIES_WITHOUT_FLOAT16.contains(&model.family)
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
        if self.scheme.dtype == FloatType::Float16 && !takes_float16(self.model) {
            let key = if self.job.spec.target.dtype.is_some() { "target.dtype" } else { "quantization" };
            let form = format!("float16 for {}", self.model.family);
            problems.push(self.refusal(key, &form, "use bfloat16, on a device that has it, or float32"));
        }
        if let Some(weights) = self.scheme.weights {
            problems.extend(match self.scheme.activations {
                None => self.weight_only_problem(weights),
                Some(activations) => self.experts_problem(weights, activations.per_token),
            });
        }
        problems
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
