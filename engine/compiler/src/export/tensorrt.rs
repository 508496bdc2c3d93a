//! TensorRT-LLM's checkpoint up to 1.2, in the forms that do not depend on the GPU.

use enginery_model::files::CONFIG;
use enginery_model::{Description, Part, Role, RopeScaling};
use enginery_reference::NumberType;
use safetensors::Dtype;
use serde_json::{Value, json};

use super::artifact::{ExportLayout, Writer, unsupported_family};
use super::config;
use super::file::ExportFile;
use super::packing::{to_signed, transpose};
use super::scheme::{ActivationScheme, FloatType};
use super::source::ExportWeights;
use super::tensor::{ExportTensor, Shares, shape};
use crate::quantize::{Codes, Granularity, PlainQuant};
use crate::shard::{Axis, Rank};

const F32: FloatType = FloatType::Float32;

pub fn incompatibility(artifact: &ExportLayout, model: &Description) -> Option<String> {
    if let Some(cause) = unsupported_family(model, &["llama", "mistral", "mixtral"]) {
        return Some(cause);
    }
    if model.attention().input_bias || model.mlp().has_bias {
        return Some("the model has biases".into());
    }
    let scaling = model.rope.as_ref().map(|rope| &rope.scaling);
    if matches!(scaling, Some(RopeScaling::Yarn { .. } | RopeScaling::LongRope { .. })) {
        return Some("the model scales its positions by YaRN or LongRoPE".into());
    }
    let is_smoothquant = algorithm(artifact).is_some_and(|name| name.starts_with("W8A8"));
    let lacks_plugin = artifact.writer == Writer::TensorRt { weight_only_plugin: false };
    if model.experts().is_some() && (is_smoothquant || lacks_plugin) {
        return Some("experts have no SmoothQuant there, and need the weight-only plugin".into());
    }
    None
}

/// TensorRT-LLM's name for the quantization of the weights.
fn algorithm(artifact: &ExportLayout) -> Option<&'static str> {
    let PlainQuant { numbers, granularity: span, .. } = artifact.scheme.weights?;
    Some(match (numbers, span, artifact.scheme.activations.map(|activations| activations.per_token)) {
        (NumberType::Fp8, ..) => "FP8",
        (NumberType::Int4, Granularity::Group(_), _) => "W4A16_AWQ",
        (NumberType::Int4, ..) => "W4A16",
        (_, _, None) => "W8A16",
        (_, Granularity::Channel, Some(true)) => "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN",
        (_, Granularity::Channel, Some(false)) => "W8A8_SQ_PER_CHANNEL_PER_TENSOR_PLUGIN",
        (_, _, Some(true)) => "W8A8_SQ_PER_TENSOR_PER_TOKEN_PLUGIN",
        (_, _, Some(false)) => "W8A8_SQ_PER_TENSOR_PLUGIN",
    })
}

pub fn files(artifact: &ExportLayout, model: &Description) -> Vec<ExportFile> {
    let ranks = artifact.split.ranks().enumerate().map(|(index, rank)| {
        ExportFile::safetensors(
            format!("rank{index}.safetensors"),
            RankTensors { artifact, model, rank }.tensors(),
        )
    });
    ranks.chain([ExportFile::json(CONFIG, checkpoint_config(artifact, model))]).collect()
}

fn checkpoint_config(artifact: &ExportLayout, model: &Description) -> Value {
    let ExportLayout { scheme, split, .. } = artifact;
    let rope = model.rope.as_ref().expect("all of its families have rotary positions");
    let mut quantization = json!({
        "quant_algo": algorithm(artifact),
        "kv_cache_quant_algo": scheme.kv_cache.map(|numbers| if numbers == NumberType::Fp8 { "FP8" } else { "INT8" }),
    });
    if let Some(Granularity::Group(size)) = scheme.weights.map(|plain| plain.granularity) {
        quantization["group_size"] = size.into();
        quantization["has_zero_point"] = false.into();
        quantization["pre_quant_scale"] = true.into();
    }
    if scheme.head {
        quantization["exclude_modules"] = json!(["*router", "*vocab_embedding"]);
    }
    let mut settings = json!({
        "architecture": if model.experts().is_some() { "MixtralForCausalLM" } else { "LlamaForCausalLM" },
        "dtype": scheme.dtype,
        "logits_dtype": "float32",
        "vocab_size": model.vocabulary,
        "hidden_size": model.hidden,
        "intermediate_size": model.mlp().width,
        "num_hidden_layers": model.layers.len(),
        "num_attention_heads": model.attention().heads,
        "num_key_value_heads": model.attention().kv_heads,
        "head_size": model.attention().head_size,
        "max_position_embeddings": model.positions,
        "hidden_act": if model.experts().is_some() { "swiglu" } else { "silu" },
        "norm_epsilon": model.norm_epsilon,
        "position_embedding_type": "rope_gpt_neox",
        "rotary_base": rope.base,
        "rotary_scaling": config::rope_scaling(&rope.scaling),
        "tie_word_embeddings": split.shares_head,
        "use_parallel_embedding": split.embedding.is_some(),
        "embedding_sharding_dim": usize::from(split.embedding == Some(Axis::Hidden)),
        "disable_weight_only_quant_plugin": artifact.writer == Writer::TensorRt { weight_only_plugin: false },
        "mapping": {
            "world_size": split.world_size(), "tp_size": split.tensor, "pp_size": split.pipeline, "gpus_per_node": 8,
            "moe_tp_size": split.expert_tensor(), "moe_ep_size": split.expert,
        },
        "quantization": quantization,
    });
    if let Some(experts) = model.experts() {
        settings["moe"] =
            json!({ "num_experts": experts.count, "top_k": experts.used, "normalization_mode": 1 });
    }
    settings
}

/// Lists the tensors that one rank holds.
struct RankTensors<'a> {
    artifact: &'a ExportLayout,
    model: &'a Description,
    rank: Rank,
}

impl RankTensors<'_> {
    fn matrix(&self, roles: impl IntoIterator<Item = Role>) -> Shares {
        roles.into_iter().map(|role| self.artifact.split.share(self.model, role, self.rank)).collect()
    }

    fn tensors(&self) -> Vec<ExportTensor> {
        let split = &self.artifact.split;
        let module = |name: &str, role| self.module(name, vec![self.matrix([role])]);
        let mut tensors = Vec::new();
        if self.rank.stage == 0 {
            tensors.extend(module("transformer.vocab_embedding", Role::Embedding));
        }
        for (index, layer) in split.layers(self.model.layers.len(), self.rank.stage).enumerate() {
            tensors.extend(self.layer(&format!("transformer.layers.{index}"), layer));
        }
        if self.rank.stage + 1 == split.pipeline {
            tensors.extend(module("transformer.ln_f", Role::FinalNorm));
            // The head is written even if it is tied. TensorRT-LLM's builder notices when it equals the embedding, and
            // then shares the two.
            tensors.extend(module("lm_head", Role::Head));
        }
        tensors
    }

    fn layer(&self, prefix: &str, layer: usize) -> Vec<ExportTensor> {
        let dense =
            |parts: &[Part]| vec![self.matrix(parts.iter().map(|&part| Role::Weight { layer, part }))];
        let experts = |parts: &[Part]| -> Vec<Shares> {
            let expert_matrix =
                |expert| self.matrix(parts.iter().map(|&part| Role::Expert { layer, part, expert }));
            self.artifact.split.experts(self.model, self.rank).map(expert_matrix).collect()
        };
        let mut modules = vec![
            ("input_layernorm", dense(&[Part::AttentionNorm])),
            ("attention.qkv", dense(&Part::PROJECTIONS)),
            ("attention.dense", dense(&[Part::Output])),
            ("post_layernorm", dense(&[Part::FeedForwardNorm])),
        ];
        modules.extend(match self.model.experts() {
            None => [
                ("mlp.fc", dense(&[Part::Gate])),
                ("mlp.gate", dense(&[Part::Up])),
                ("mlp.proj", dense(&[Part::Down])),
            ],
            Some(_) => [
                ("mlp.router", dense(&[Part::Router])),
                ("mlp.fc", experts(&[Part::Up, Part::Gate])),
                ("mlp.proj", experts(&[Part::Down])),
            ],
        });
        let mut tensors = Vec::new();
        for (name, matrices) in modules {
            tensors.extend(self.module(&format!("{prefix}.{name}"), matrices));
        }
        tensors.extend(self.activation_scales(prefix, layer));
        tensors
    }

    /// The scales of a layer's int8 inputs and of its KV cache.
    fn activation_scales(&self, prefix: &str, layer: usize) -> Vec<ExportTensor> {
        let scheme = self.artifact.scheme;
        let mut tensors = Vec::new();
        if let Some(ActivationScheme { numbers: NumberType::Int8, per_token }) = scheme.activations {
            let mut inputs = vec![
                ("input_layernorm.scale_to_int", Part::Query),
                ("post_layernorm.scale_to_int", Part::Up),
            ];
            if !per_token {
                inputs.push(("attention.quantization_scaling_factor", Part::Output));
                inputs.push(("mlp.quantization_scaling_factor", Part::Down));
            }
            for (name, part) in inputs {
                let scale = move |source: &ExportWeights| {
                    if per_token { 1.0 } else { source.input_scale(Role::Weight { layer, part }).recip() }
                };
                tensors.push(ExportTensor::filled(format!("{prefix}.{name}"), F32, vec![1], scale));
            }
        }
        if scheme.kv_cache.is_some() {
            let scale = move |source: &ExportWeights| source.cache_scale(layer, &[Part::Key, Part::Value]);
            tensors.push(ExportTensor::filled(
                format!("{prefix}.attention.kv_cache_scaling_factor"),
                F32,
                vec![1],
                scale,
            ));
        }
        tensors
    }

    fn module(&self, name: &str, matrices: Vec<Shares>) -> Vec<ExportTensor> {
        let scheme = self.artifact.scheme;
        let role = matrices[0][0].role;
        let module = Module { name, role, shape: shape(&matrices[0]), matrices };
        let plain = match scheme.quantization_for(role) {
            Some(plain) if !self.artifact.is_rounded_at_load() => plain,
            _ if role.part() == Some(Part::Router) => return module.floats(F32),
            _ => return module.floats(scheme.dtype),
        };
        match (plain.numbers, scheme.activations) {
            (NumberType::Fp8, _) => module.fp8(),
            (NumberType::Int4, _) => module.int4(plain, scheme.dtype),
            (NumberType::Int8, None) => module.int8_weight_only(scheme.dtype),
            (NumberType::Int8, Some(activations)) => module.smoothquant(plain, activations),
        }
    }
}

/// A norm, an embedding or a linear module. Each of its methods gives its tensors in one quantization.
struct Module<'a> {
    name: &'a str,
    role: Role,
    /// The shape of one of `matrices`.
    shape: Vec<usize>,
    /// The module's one matrix, or a matrix for each of the rank's experts.
    matrices: Vec<Shares>,
}

impl Module<'_> {
    fn field(&self, field: &str) -> String {
        format!("{}.{field}", self.name)
    }

    /// Returns `shape`, with a leading axis for the experts if the module holds experts.
    fn stacked(&self, shape: &[usize]) -> Vec<usize> {
        match self.role {
            Role::Expert { .. } => [&[self.matrices.len()], shape].concat(),
            _ => shape.to_vec(),
        }
    }

    fn weight(&self, dtype: Dtype, shape: Vec<usize>, pack: fn(Codes) -> Vec<u8>) -> ExportTensor {
        ExportTensor::packed(self.field("weight"), dtype, shape, self.matrices.clone(), pack)
    }

    fn scales(
        &self,
        field: &str,
        float: FloatType,
        shape: Vec<usize>,
        take: impl Fn(&ExportWeights, Codes) -> Vec<f32> + Sync + 'static,
    ) -> ExportTensor {
        ExportTensor::scales(self.field(field), float, shape, self.matrices.clone(), take)
    }

    fn ones(&self, field: &str, float: FloatType, shape: Vec<usize>) -> ExportTensor {
        ExportTensor::filled(self.field(field), float, shape, |_| 1.0)
    }

    fn floats(&self, float: FloatType) -> Vec<ExportTensor> {
        vec![
            ExportTensor::floats(self.field("weight"), float, self.matrices.concat())
                .reshaped(self.stacked(&self.shape)),
        ]
    }

    fn fp8(&self) -> Vec<ExportTensor> {
        let role = self.role;
        let input_scale = move |source: &ExportWeights| source.input_scale(role);
        vec![
            self.weight(Dtype::F8_E4M3, self.stacked(&self.shape), |codes| codes.codes),
            self.scales("weights_scaling_factor", F32, self.stacked(&[1]), |_, codes| vec![codes.scales[0]]),
            ExportTensor::filled(self.field("activation_scaling_factor"), F32, vec![1], input_scale),
        ]
    }

    fn int4(&self, plain: PlainQuant, dtype: FloatType) -> Vec<ExportTensor> {
        let (rows, columns) = (self.shape[0], self.shape[1]);
        let scale_shape = self.stacked(&[rows, columns / plain.group_size(columns)]);
        vec![
            self.weight(Dtype::I8, self.stacked(&[rows / 2, columns]), pack_row_pairs),
            self.scales("weights_scaling_factor", F32, scale_shape, |_, codes| codes.scales),
            // AWQ's scales are folded into the neighbouring tensors already, so the runtime's own factors are all one.
            self.ones("prequant_scaling_factor", dtype, self.stacked(&[columns])),
        ]
    }

    /// The integers are only transposed, because only the plugin wants them interleaved.
    fn int8_weight_only(&self, dtype: FloatType) -> Vec<ExportTensor> {
        let (rows, columns) = (self.shape[0], self.shape[1]);
        vec![
            self.weight(Dtype::I8, vec![columns, rows], |codes| {
                transpose(&to_signed(&codes.codes, 8), codes.columns)
            }),
            self.scales("per_channel_scale", dtype, vec![rows], |_, codes| codes.scales),
        ]
    }

    fn smoothquant(
        &self,
        plain: PlainQuant,
        ActivationScheme { per_token, .. }: ActivationScheme,
    ) -> Vec<ExportTensor> {
        let role = self.role;
        let (rows, columns) = (self.shape[0], self.shape[1]);
        let scale_count = if plain.granularity == Granularity::Channel || role.part() == Some(Part::Query) {
            rows
        } else {
            1
        };
        let scales = move |source: &ExportWeights, codes: Codes| {
            let input_scale = if per_token { 1.0 } else { source.input_scale(role) };
            codes.scales[..scale_count].iter().map(|scale| input_scale * scale).collect()
        };
        let mut tensors = vec![
            self.weight(Dtype::I8, self.shape.clone(), |codes| to_signed(&codes.codes, 8)),
            self.scales("per_channel_scale", F32, vec![1, scale_count], scales),
        ];
        // These factors are all one: the output's scale cancels out, and the smoothing is folded into the neighbouring
        // tensors.
        if !per_token {
            tensors.push(self.ones("act_scale", F32, vec![1, 1]));
        }
        if matches!(role.part(), Some(Part::Output | Part::Down)) {
            tensors.push(self.ones("smoother", F32, vec![1, columns]));
        }
        tensors
    }
}

/// Packs two rows of signed nibbles into one row of bytes, with the even row in the low halves.
fn pack_row_pairs(codes: Codes) -> Vec<u8> {
    let nibbles = to_signed(&codes.codes, 4);
    let pairs = nibbles.chunks(2 * codes.columns).map(|pair| pair.split_at(codes.columns));
    pairs.flat_map(|(low, high)| low.iter().zip(high).map(|(low, high)| low | high << 4)).collect()
}
