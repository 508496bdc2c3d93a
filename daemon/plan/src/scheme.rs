//! From a spec's `quantization` to a form that its runtime has. No other form is ever put in its place.

use std::collections::HashSet;

use enginery_compiler::export::{Activations, Float, Packing, Scheme, Writer};
use enginery_compiler::quantize::{Plain, Span};
use enginery_model::{Layout, Problem, Role, Storage};
use enginery_reference::Numbers;
use enginery_runtime::KvCache;
use enginery_spec::quantization::{ActivationType, Weights};
use enginery_spec::{Hardware, Job, Runtime};

use crate::aim::Aim;
use crate::vllm;

/// The first group size that a spec without one gets, of those that suit its split.
pub const GROUP_SIZES: [usize; 3] = [128, 64, 32];

pub struct Schemer<'a> {
    pub job: &'a Job,
    pub aim: &'a Aim<'a>,
    pub layout: &'a Layout,
}

impl Schemer<'_> {
    pub fn writer(&self) -> Writer {
        let options = &self.job.spec.target.options;
        let stored = match self
            .layout
            .config
            .get("quantization_config")
            .and_then(|all| all["quant_method"].as_str())
        {
            _ if self.job.spec.quantization.weights.is_some() => None,
            Some("awq") => Some(Packing::Awq),
            // vLLM takes GPTQ's packing only without zero points. The default packing holds the same integers.
            Some("gptq") if !self.has_zero_points() => Some(Packing::Gptq),
            _ => None,
        };
        match self.aim.runtime {
            Runtime::TensorrtLlm if self.aim.has_builder() != Some(false) => {
                Writer::TensorRt { weight_only_plugin: options.weight_only_plugin.unwrap_or(true) }
            }
            Runtime::Mindspeed => Writer::Megatron {
                grouped_gemm: options.grouped_gemm.unwrap_or(false),
                transformer_engine: options.transformer_engine.unwrap_or(false),
            },
            Runtime::Vllm => {
                Writer::HuggingFace(options.packing.or(stored).unwrap_or(Packing::CompressedTensors))
            }
            _ => Writer::HuggingFace(Packing::CompressedTensors),
        }
    }

    fn has_zero_points(&self) -> bool {
        let mut stored = self.layout.description.roles().map(|role| self.layout.storage(role));
        stored.any(|storage| matches!(storage, Storage::Integers { symmetric: false, .. }))
    }

    /// Whether the family has several matrices in one tensor, which can have only one scale.
    fn fuses_matrices(&self) -> bool {
        let (model, mut tensors) = (&self.layout.description, HashSet::new());
        !model.layer_weights(0).all(|role| tensors.insert(model.place(role).tensor))
    }

    /// Groups that the spec leaves open have the first of [`GROUP_SIZES`].
    pub fn scheme(&self, writer: Writer) -> Result<Scheme, Vec<Problem>> {
        let (asked, by_ranks) = (&self.job.spec.quantization, matches!(writer, Writer::TensorRt { .. }));
        let numbers = match asked.weights {
            Some(Weights::Fp8) => Some(Numbers::Fp8),
            Some(Weights::Int8) => Some(Numbers::Int8),
            Some(Weights::Int4) => Some(Numbers::Int4),
            None if asked.activations.is_some_and(|own| own.kind == Some(ActivationType::Fp8)) => {
                Some(Numbers::Fp8)
            }
            None if asked.rounds_activations() => Some(Numbers::Int8),
            None | Some(Weights::Float32 | Weights::Bfloat16 | Weights::Float16) => None,
            Some(_) => {
                let cause = format!("is a type that {} lacks", self.aim.runtime);
                let hint = "the nearest forms are `int4` and `int8`; only the embedded runtime has ggml's types and `auto`";
                return Err(vec![self.job.refusal("quantization.weights", &cause, hint)]);
            }
        };
        // TensorRT-LLM's FP8 has one scale for the weights, and one for the activations.
        let usual = !(by_ranks && numbers == Some(Numbers::Fp8));
        let [per_token, per_channel] = asked
            .activations
            .map_or([None; 2], |own| [own.per_token, own.per_channel])
            .map(|own| own.unwrap_or(usual));
        let activations = numbers.filter(|numbers| *numbers == Numbers::Fp8 || asked.rounds_activations());
        let weights = numbers.map(|numbers| Plain {
            numbers,
            span: match asked.group_size.map(usize::try_from) {
                Some(size) => size.map_or(Span::Channel, Span::Group),
                None if !per_channel && (numbers == Numbers::Fp8 || (!by_ranks && self.fuses_matrices())) => {
                    Span::Fused
                }
                None if !per_channel => Span::Tensor,
                None if activations.is_none() && (numbers == Numbers::Int4 || !by_ranks) => {
                    Span::Group(GROUP_SIZES[0])
                }
                None => Span::Channel,
            },
            symmetric: asked.symmetric.unwrap_or(writer != Writer::HuggingFace(Packing::Awq)),
        });
        let stored = if asked.weights.is_none() && weights.is_none() { self.stored()? } else { None };
        let scheme = Scheme {
            dtype: self.dtype(),
            weights: weights.or(stored),
            head: weights.is_some() && asked.lm_head.is_some_and(|own| own.float().is_none()),
            as_stored: stored.is_some(),
            activations: activations.map(|numbers| Activations { numbers, per_token }),
            kv_cache: match asked.kv_cache {
                Some(KvCache::Fp8) => Some(Numbers::Fp8),
                Some(KvCache::Int8) => Some(Numbers::Int8),
                Some(KvCache::Int4) => Some(Numbers::Int4),
                _ => None,
            },
        };
        let misfits = [
            self.idle_keys(scheme, writer),
            self.lacking_forms(scheme, writer),
            self.aim.device_misfits(scheme),
        ]
        .concat();
        let mut problems: Vec<_> =
            misfits.iter().map(|(key, cause, hint)| self.job.refusal(key, cause, hint)).collect();
        if problems.is_empty() && self.aim.runtime == Runtime::Vllm {
            let (job, model, hardware) = (self.job, &self.layout.description, self.known_hardware());
            problems = vllm::Candidate { job, model, hardware, scheme, writer }.problems();
        }
        if problems.is_empty() { Ok(scheme) } else { Err(problems) }
    }

    /// A host without the runtime's tool only exports, so its own hardware says nothing of the target.
    fn known_hardware(&self) -> Option<Hardware> {
        let is_named = self.job.spec.target.hardware.is_some_and(|hardware| hardware != Hardware::Auto);
        let is_known = is_named || self.aim.device.is_some() || self.aim.versions.is_some();
        is_known.then_some(self.aim.hardware)
    }

    fn dtype(&self) -> Float {
        let spec = &self.job.spec;
        let has_bfloat16 = self.aim.device.is_none_or(|(_, device)| device.bfloat16 != Some(false));
        let is_stored = self.layout.description.roles().any(|role| self.layout.storage(role).is_quantized());
        let is_rounded =
            is_stored || spec.quantization.weights.is_some() || spec.quantization.rounds_activations();
        let lacks_float16 =
            self.aim.runtime == Runtime::Vllm && !vllm::takes_float16(&self.layout.description);
        let own = match self.layout.storage(Role::Embedding) {
            Storage::Bfloat16 if has_bfloat16 => Float::Bfloat16,
            // The kernels for quantized weights take 16 bits.
            Storage::Float32 if !is_rounded => Float::Float32,
            _ if lacks_float16 && has_bfloat16 => Float::Bfloat16,
            _ if lacks_float16 && !is_rounded => Float::Float32,
            _ => Float::Float16,
        };
        spec.target.dtype.or(spec.quantization.weights.and_then(Weights::float)).unwrap_or(own)
    }

    /// The one form of a quantized checkpoint's matrices.
    fn stored(&self) -> Result<Option<Plain>, Vec<Problem>> {
        let (layout, model) = (self.layout, &self.layout.description);
        let all = Scheme {
            weights: Some(Plain { numbers: Numbers::Int8, span: Span::Channel, symmetric: true }),
            ..Scheme::floats(Float::Float16)
        };
        let form = |role| match (layout.storage(role), layout.group(role)) {
            (Storage::Integers { bits, symmetric }, Some(size)) => Some(Plain {
                numbers: if bits == 4 { Numbers::Int4 } else { Numbers::Int8 },
                span: if size >= model.shape(role).1 { Span::Channel } else { Span::Group(size) },
                symmetric,
            }),
            _ => None,
        };
        let matrices: Vec<Role> = model.roles().filter(|role| all.form(*role).is_some()).collect();
        if matrices.iter().all(|role| !layout.storage(*role).is_quantized()) {
            return Ok(None);
        }
        // A group as long as a narrow matrix's rows is still a group.
        let widest = matrices.iter().copied().max_by_key(|role| model.shape(*role).1).and_then(form);
        let is_alike = |role: &Role| {
            let (own, columns) = (form(*role), model.shape(*role).1);
            own.zip(widest).is_some_and(|(own, all)| {
                own.group(columns) == all.group(columns) && Plain { span: all.span, ..own } == all
            })
        };
        let groups =
            layout.config.get("quantization_config").and_then(|all| all["config_groups"].as_object());
        let rounds_inputs =
            groups.is_some_and(|all| all.values().any(|group| group["input_activations"].is_object()));
        if matrices.iter().all(is_alike) && !rounds_inputs {
            return Ok(widest);
        }
        let cause = match self.job.changes.lora.is_empty() {
            true => {
                "is not given, but the checkpoint cannot stay as stored: only 4 or 8 bits in plain groups of one size can"
            }
            false => "is not given, but with `model.lora` merged into them the weights cannot stay as stored",
        };
        let hint =
            "name its unquantized original; or give `quantization`, which rounds a second time, or `float16`";
        Err(vec![self.job.refusal("quantization", cause, hint)])
    }

    fn idle_keys(&self, scheme: Scheme, writer: Writer) -> Vec<(String, String, String)> {
        let (spec, model) = (&self.job.spec, &self.layout.description);
        let (asked, options) = (&spec.quantization, &spec.target.options);
        let (is_rounded, float) = (scheme.weights.is_some() && !scheme.as_stored, |own: Option<Weights>| {
            own.and_then(Weights::float)
        });
        let is_other = |own: Option<Float>| own.is_some_and(|own| own != scheme.dtype);
        let kind = asked
            .activations
            .and_then(|own| own.kind)
            .map(|kind| if kind == ActivationType::Fp8 { Numbers::Fp8 } else { Numbers::Int8 });
        let cache = asked
            .kv_cache
            .filter(|cache| !cache.is_quantized())
            .is_some_and(|cache| cache.to_string() != scheme.dtype.to_string());
        let is_grouped = scheme.weights.is_some_and(|plain| matches!(plain.span, Span::Group(_)));
        let (unrounded, remove) = (
            "has no effect on weights that are not rounded here",
            "remove it, or set `quantization.weights`",
        );
        let (one_type, by_dtype) = (
            "differs from `target.dtype`, and this runtime has one float type",
            "remove it, and set `target.dtype`",
        );
        let for_builder = "is for trtllm-build, which TensorRT-LLM has only up to 1.2";
        let builder_keys = [
            ("parallel_embedding", options.parallel_embedding.is_some()),
            ("fused_mlp", options.fused_mlp.is_some()),
            ("weight_only_plugin", options.weight_only_plugin.is_some()),
            ("max_input_length", options.max_input_length.is_some()),
            ("prompt_table_size", options.prompt_table_size.is_some()),
            ("streaming", options.streaming.is_some()),
        ];
        let builder_keys = builder_keys.map(|(key, is_set)| {
            (format!("target.options.{key}"), is_set && matches!(writer, Writer::HuggingFace(_)))
        });
        let all = [
            ("quantization.method", !is_rounded && asked.method.is_some(), unrounded, remove),
            ("quantization.group_size", !is_rounded && asked.group_size.is_some(), unrounded, remove),
            ("quantization.symmetric", !is_rounded && asked.symmetric.is_some(), unrounded, remove),
            ("quantization.correct_drift", !is_rounded && asked.correct_drift.is_some(), unrounded, remove),
            (
                "quantization.calibration",
                !is_rounded && !scheme.has_static_scales() && asked.calibration.is_some(),
                unrounded,
                remove,
            ),
            (
                "target.options.packing",
                scheme.weights.is_none() && options.packing.is_some(),
                unrounded,
                remove,
            ),
            ("quantization.weights", is_other(float(asked.weights)), one_type, "remove one of the two"),
            ("quantization.lm_head", is_other(float(asked.lm_head)), one_type, by_dtype),
            ("quantization.kv_cache", cache, one_type, by_dtype),
            (
                "quantization.lm_head",
                asked.lm_head.is_some_and(|own| {
                    own.float().is_none() && (Some(own) != asked.weights || !is_grouped || model.tied_head)
                }),
                "can only be a float, or be like weights in groups where the model has a head of its own",
                "remove it",
            ),
            (
                "quantization.activations.type",
                kind.is_some_and(|kind| scheme.weights.is_none_or(|plain| plain.numbers != kind)),
                "must be that of the weights",
                "remove it",
            ),
            (
                "quantization.group_size",
                scheme.activations.is_some() && is_grouped,
                "cannot go with rounded activations",
                "remove it",
            ),
            (
                "quantization.symmetric",
                scheme.activations.is_some() && asked.symmetric == Some(false),
                "cannot be false with rounded activations",
                "remove it",
            ),
            (
                "target.options.weight_only_plugin",
                options.weight_only_plugin.is_some_and(|on| {
                    scheme.activations.is_some()
                        || scheme.weights.is_none_or(|plain| !on && plain.numbers != Numbers::Int8)
                }),
                "is for weight-only quantization, and only int8 does without the plugin",
                "remove it",
            ),
            (
                "target.options.grouped_gemm",
                options.grouped_gemm.is_some() && model.experts.is_none(),
                "has no effect without experts",
                "remove it",
            ),
            (
                "target.options.streaming",
                options.streaming == Some(true) && model.experts.is_some(),
                "is for Llama's architecture only",
                "remove it",
            ),
        ];
        let builder_keys = builder_keys.into_iter().map(|(key, holds)| {
            (key, holds, for_builder, "remove it, or use 1.2 with `target.sdk: \"1.2\"`")
        });
        let all = all
            .into_iter()
            .map(|(key, holds, cause, hint)| (key.to_owned(), holds, cause, hint))
            .chain(builder_keys);
        all.filter(|(_, holds, ..)| *holds)
            .map(|(key, _, cause, hint)| (key, cause.into(), hint.into()))
            .collect()
    }

    fn lacking_forms(&self, scheme: Scheme, writer: Writer) -> Vec<(String, String, String)> {
        let (runtime, mut all) = (self.aim.runtime, Vec::new());
        let mut lacks = |key: &str, form: &str, nearest: &str| {
            all.push((key.to_owned(), format!("calls for {form}, which {runtime} lacks"), nearest.to_owned()))
        };
        let by_ranks = matches!(writer, Writer::TensorRt { .. });
        let key = if scheme.as_stored { "quantization" } else { "quantization.weights" };
        let again = if scheme.as_stored {
            "the checkpoint is stored so; `quantization: int4` rounds it a second time"
        } else {
            ""
        };
        let or = |hint: &'static str| if scheme.as_stored { again } else { hint };
        match (scheme.kv_cache, runtime, writer) {
            (None, ..)
            | (Some(Numbers::Fp8), Runtime::Vllm, Writer::HuggingFace(Packing::CompressedTensors)) => {}
            (Some(Numbers::Fp8 | Numbers::Int8), ..) if by_ranks => {}
            (Some(Numbers::Fp8), Runtime::Vllm, _) => lacks(
                "quantization.kv_cache",
                "KV scales in this packing",
                "set `target.options.packing: compressed-tensors`",
            ),
            (_, Runtime::Vllm, _) => {
                lacks("quantization.kv_cache", "a KV cache of integers", "the nearest form is `fp8`")
            }
            _ if by_ranks => {
                lacks("quantization.kv_cache", "a KV cache of four bits", "the nearest form is `int8`")
            }
            _ => lacks(
                "quantization.kv_cache",
                "a quantized KV cache",
                "remove it; vllm and tensorrt-llm up to 1.2 have one",
            ),
        }
        let Some(Plain { numbers, span, symmetric }) = scheme.weights else { return all };
        let per_token = scheme.activations.map(|own| own.per_token);
        match (runtime, writer) {
            (Runtime::Mindspeed | Runtime::OptimumNeuron, _) => lacks(
                key,
                "quantized weights",
                "set `quantization: bfloat16` or `float16`; vllm has quantized forms",
            ),
            (Runtime::TensorrtLlm, Writer::HuggingFace(_))
                if (numbers, span, per_token) != (Numbers::Fp8, Span::Channel, Some(true)) =>
            {
                lacks(
                    key,
                    &format!("{scheme} from 1.3 on"),
                    "the nearest form is `fp8`; `target.sdk: \"1.2\"` has this one",
                )
            }
            (_, Writer::HuggingFace(Packing::Awq)) if numbers != Numbers::Int4 || scheme.head => lacks(
                "target.options.packing",
                "AWQ's packing of anything but the layers' four bits",
                "remove it",
            ),
            (_, Writer::HuggingFace(Packing::Gptq)) if per_token.is_some() => {
                lacks("target.options.packing", "GPTQ's packing with rounded activations", "remove it")
            }
            _ if by_ranks && !symmetric => lacks(
                key,
                "zero points in a form that suits every GPU",
                or("the nearest form is `symmetric: true`"),
            ),
            _ if by_ranks && numbers == Numbers::Fp8 && (span != Span::Fused || per_token == Some(true)) => {
                lacks(
                    "quantization.activations",
                    "FP8 per token or per channel",
                    "remove it: the nearest form has one scale for each",
                )
            }
            _ if by_ranks && numbers == Numbers::Int8 && matches!(span, Span::Group(_)) => {
                lacks(key, "int8 in groups", or("the nearest form is per channel: remove `group_size`"))
            }
            _ if by_ranks
                && (matches!(span, Span::Group(size) if size != 64 && size != 128)
                    || (scheme.as_stored && span == Span::Channel)) =>
            {
                lacks(key, "groups of other than 64 or 128", or("set `group_size` to one of those"))
            }
            _ if scheme.dtype == Float::Float32 => {
                lacks("target.dtype", "quantized weights beside float32", "use float16 or bfloat16")
            }
            _ => {}
        }
        all
    }
}
