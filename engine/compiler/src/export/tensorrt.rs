//! TensorRT-LLM's checkpoint up to 1.2, in the forms that do not depend on the GPU.

use enginery_model::files::CONFIG;
use enginery_model::{Description, Part, Role, RopeScaling};
use enginery_reference::Numbers;
use safetensors::Dtype;
use serde_json::{Value, json};

use super::tensor::{Shares, Tensor, shape, signed, transpose};
use super::{Activations, Artifact, File, Float, Source, Writer, config, other_family};
use crate::quantize::{Codes, Plain, Span};
use crate::shard::{Axis, Rank};

const F32: Float = Float::Float32;

pub fn misfit(artifact: &Artifact, model: &Description) -> Option<String> {
    let scaling = model.rope.as_ref().map(|rope| &rope.scaling);
    let algorithm = algorithm(artifact).unwrap_or_default();
    let has_no_experts =
        algorithm.starts_with("W8A8") || artifact.writer == Writer::TensorRt { weight_only_plugin: false };
    let causes = [
        (model.attention_bias || model.feed_forward_bias, "the model has biases"),
        (
            matches!(scaling, Some(RopeScaling::Yarn { .. } | RopeScaling::LongRope { .. })),
            "the model scales its positions by YaRN or LongRoPE",
        ),
        (
            model.experts.is_some() && has_no_experts,
            "experts have no SmoothQuant there, and need the weight-only plugin",
        ),
    ];
    let cause = || causes.into_iter().find(|(holds, _)| *holds).map(|(_, cause)| cause.into());
    other_family(model, &["llama", "mistral", "mixtral"]).or_else(cause)
}

fn algorithm(artifact: &Artifact) -> Option<&'static str> {
    let Plain { numbers, span, .. } = artifact.scheme.weights?;
    Some(match (numbers, span, artifact.scheme.activations.map(|activations| activations.per_token)) {
        (Numbers::Fp8, ..) => "FP8",
        (Numbers::Int4, Span::Group(_), _) => "W4A16_AWQ",
        (Numbers::Int4, ..) => "W4A16",
        (_, _, None) => "W8A16",
        (_, Span::Channel, Some(true)) => "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN",
        (_, Span::Channel, Some(false)) => "W8A8_SQ_PER_CHANNEL_PER_TENSOR_PLUGIN",
        (_, _, Some(true)) => "W8A8_SQ_PER_TENSOR_PER_TOKEN_PLUGIN",
        (_, _, Some(false)) => "W8A8_SQ_PER_TENSOR_PLUGIN",
    })
}

pub fn files(artifact: &Artifact, model: &Description) -> Vec<File> {
    let ranks = artifact.split.ranks().enumerate().map(|(index, rank)| {
        File::safetensors(format!("rank{index}.safetensors"), Own { artifact, model, rank }.tensors())
    });
    ranks.chain([File::json(CONFIG, settings(artifact, model))]).collect()
}

fn settings(artifact: &Artifact, model: &Description) -> Value {
    let (Artifact { scheme, split, .. }, rope) =
        (artifact, model.rope.as_ref().expect("its families have one"));
    let mut quantization = json!({
        "quant_algo": algorithm(artifact),
        "kv_cache_quant_algo": scheme.kv_cache.map(|numbers| if numbers == Numbers::Fp8 { "FP8" } else { "INT8" }),
    });
    if let Some(Span::Group(size)) = scheme.weights.map(|plain| plain.span) {
        quantization["group_size"] = size.into();
        (quantization["has_zero_point"], quantization["pre_quant_scale"]) = (false.into(), true.into());
    }
    if scheme.head {
        quantization["exclude_modules"] = json!(["*router", "*vocab_embedding"]);
    }
    let mut all = json!({
        "architecture": if model.experts.is_some() { "MixtralForCausalLM" } else { "LlamaForCausalLM" },
        "dtype": scheme.dtype,
        "logits_dtype": "float32",
        "vocab_size": model.vocabulary,
        "hidden_size": model.hidden,
        "intermediate_size": model.feed_forward,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_size": model.head_size,
        "max_position_embeddings": model.positions,
        "hidden_act": if model.experts.is_some() { "swiglu" } else { "silu" },
        "norm_epsilon": model.norm_epsilon,
        "position_embedding_type": "rope_gpt_neox",
        "rotary_base": rope.base,
        "rotary_scaling": config::scaling(&rope.scaling),
        "tie_word_embeddings": split.shares_head,
        "use_parallel_embedding": split.embedding.is_some(),
        "embedding_sharding_dim": usize::from(split.embedding == Some(Axis::Hidden)),
        "disable_weight_only_quant_plugin": artifact.writer == Writer::TensorRt { weight_only_plugin: false },
        "mapping": {
            "world_size": split.world(), "tp_size": split.tensor, "pp_size": split.pipeline, "gpus_per_node": 8,
            "moe_tp_size": split.expert_tensor(), "moe_ep_size": split.expert,
        },
        "quantization": quantization,
    });
    if let Some(experts) = model.experts {
        all["moe"] = json!({ "num_experts": experts.count, "top_k": experts.used, "normalization_mode": 1 });
    }
    all
}

/// What one rank holds.
struct Own<'a> {
    artifact: &'a Artifact,
    model: &'a Description,
    rank: Rank,
}

impl Own<'_> {
    fn matrix(&self, roles: impl IntoIterator<Item = Role>) -> Shares {
        roles.into_iter().map(|role| self.artifact.split.share(self.model, role, self.rank)).collect()
    }

    fn tensors(&self) -> Vec<Tensor> {
        let (split, mut all) = (&self.artifact.split, Vec::new());
        let whole = |name: &str, role| self.module(name, vec![self.matrix([role])]);
        if self.rank.stage == 0 {
            all.extend(whole("transformer.vocab_embedding", Role::Embedding));
        }
        for (index, layer) in split.layers(self.model.layers, self.rank.stage).enumerate() {
            all.extend(self.layer(&format!("transformer.layers.{index}"), layer));
        }
        // The builder shares a head that equals the embedding by itself.
        if self.rank.stage + 1 == split.pipeline {
            all.extend(
                whole("transformer.ln_f", Role::FinalNorm).into_iter().chain(whole("lm_head", Role::Head)),
            );
        }
        all
    }

    fn layer(&self, prefix: &str, layer: usize) -> Vec<Tensor> {
        let dense =
            |parts: &[Part]| vec![self.matrix(parts.iter().map(|&part| Role::Weight { layer, part }))];
        let experts = |parts: &[Part]| -> Vec<Shares> {
            let each = |expert| self.matrix(parts.iter().map(|&part| Role::Expert { layer, part, expert }));
            self.artifact.split.experts(self.model, self.rank).map(each).collect()
        };
        let mut modules = vec![
            ("input_layernorm", dense(&[Part::AttentionNorm])),
            ("attention.qkv", dense(&Part::PROJECTIONS)),
            ("attention.dense", dense(&[Part::Output])),
            ("post_layernorm", dense(&[Part::FeedForwardNorm])),
        ];
        modules.extend(match self.model.experts {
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
        let modules =
            modules.into_iter().flat_map(|(name, all)| self.module(&format!("{prefix}.{name}"), all));
        let (mut all, scheme): (Vec<_>, _) = (modules.collect(), self.artifact.scheme);
        if let Some(Activations { numbers: Numbers::Int8, per_token }) = scheme.activations {
            let inputs = [
                ("input_layernorm.scale_to_int", Part::Query),
                ("post_layernorm.scale_to_int", Part::Up),
                ("attention.quantization_scaling_factor", Part::Output),
                ("mlp.quantization_scaling_factor", Part::Down),
            ];
            all.extend(inputs.into_iter().take(if per_token { 2 } else { 4 }).map(|(name, part)| {
                Tensor::filled(format!("{prefix}.{name}"), (F32, vec![1]), move |source| {
                    if per_token { 1.0 } else { source.input_scale(Role::Weight { layer, part }).recip() }
                })
            }));
        }
        all.extend(scheme.kv_cache.map(|_| {
            let scale = move |source: &Source| source.cache_scale(layer, &[Part::Key, Part::Value]);
            Tensor::filled(format!("{prefix}.attention.kv_cache_scaling_factor"), (F32, vec![1]), scale)
        }));
        all
    }

    /// `matrices` are one, or one for each of the rank's experts.
    fn module(&self, module: &str, matrices: Vec<Shares>) -> Vec<Tensor> {
        let (scheme, role, sizes) = (self.artifact.scheme, matrices[0][0].role, shape(&matrices[0]));
        let experts = matches!(role, Role::Expert { .. }).then_some(matrices.len());
        let stacked = |shape: &[usize]| experts.iter().chain(shape).copied().collect::<Vec<_>>();
        let (name, all) = (|field: &str| format!("{module}.{field}"), || matrices.clone());
        let Some(plain) = scheme.form(role).filter(|_| !self.artifact.is_rounded_at_load()) else {
            let float = if role.part() == Some(Part::Router) { F32 } else { scheme.dtype };
            return vec![Tensor::floats(name("weight"), float, matrices.concat()).reshaped(stacked(&sizes))];
        };
        let (rows, columns) = (sizes[0], sizes[1]);
        match (plain.numbers, scheme.activations) {
            (Numbers::Fp8, _) => vec![
                Tensor::packed(name("weight"), (Dtype::F8_E4M3, stacked(&sizes)), all(), |own| own.codes),
                Tensor::scales(name("weights_scaling_factor"), (F32, stacked(&[1])), all(), |_, own| {
                    vec![own.scales[0]]
                }),
                Tensor::filled(name("activation_scaling_factor"), (F32, vec![1]), move |source| {
                    source.input_scale(role)
                }),
            ],
            (Numbers::Int4, _) => vec![
                Tensor::packed(
                    name("weight"),
                    (Dtype::I8, stacked(&[rows / 2, columns])),
                    all(),
                    paired_rows,
                ),
                Tensor::scales(
                    name("weights_scaling_factor"),
                    (F32, stacked(&[rows, columns / plain.group(columns)])),
                    all(),
                    |_, own| own.scales,
                ),
                // AWQ's scales are in the neighbouring tensors already.
                Tensor::filled(name("prequant_scaling_factor"), (scheme.dtype, stacked(&[columns])), |_| 1.0),
            ],
            // Only the plugin takes integers as interleaved.
            (Numbers::Int8, None) => vec![
                Tensor::packed(name("weight"), (Dtype::I8, vec![columns, rows]), all(), |own| {
                    transpose(&signed(&own.codes, 8), own.columns)
                }),
                Tensor::scales(name("per_channel_scale"), (scheme.dtype, vec![rows]), all(), |_, own| {
                    own.scales
                }),
            ],
            (Numbers::Int8, Some(Activations { per_token, .. })) => {
                let count =
                    if plain.span == Span::Channel || role.part() == Some(Part::Query) { rows } else { 1 };
                let scales = move |source: &Source, own: Codes| {
                    let input = if per_token { 1.0 } else { source.input_scale(role) };
                    own.scales[..count].iter().map(|scale| input * scale).collect()
                };
                // The output's scale cancels out, and the smoothing is in the neighbouring tensors.
                let ones = |field, width| Tensor::filled(name(field), (F32, vec![1, width]), |_| 1.0);
                let is_last = matches!(role.part(), Some(Part::Output | Part::Down));
                [
                    Tensor::packed(name("weight"), (Dtype::I8, sizes), all(), |own| signed(&own.codes, 8)),
                    Tensor::scales(name("per_channel_scale"), (F32, vec![1, count]), all(), scales),
                ]
                .into_iter()
                .chain((!per_token).then(|| ones("act_scale", 1)))
                .chain(is_last.then(|| ones("smoother", columns)))
                .collect()
            }
        }
    }
}

/// Signed nibbles, with each even row in the low ones.
fn paired_rows(own: Codes) -> Vec<u8> {
    let nibbles = signed(&own.codes, 4);
    let pairs = nibbles.chunks(2 * own.columns).map(|pair| pair.split_at(own.columns));
    pairs.flat_map(|(low, high)| low.iter().zip(high).map(|(low, high)| low | high << 4)).collect()
}
