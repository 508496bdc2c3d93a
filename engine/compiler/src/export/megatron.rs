//! Megatron's `torch` checkpoint, as MindSpeed-LLM loads it.

use enginery_model::files::CONFIG;
use enginery_model::{Description, Pairs, Part, Role, RopeScaling};
use serde_json::{Map, Value, json};

use super::pickle::Pickle;
use super::tensor::{Shares, Tensor, rows};
use super::{Artifact, File, Float, Writer, other_family};
use crate::shard::{Rank, Share};

pub(super) fn misfit(model: &Description) -> Option<String> {
    let scaling = model.rope.as_ref().map(|rope| &rope.scaling);
    other_family(model, &["llama", "mistral", "mixtral", "qwen2", "qwen3", "chatglm", "glm"]).or_else(|| {
        if model.output_bias || model.feed_forward_bias {
            Some("the model has biases beyond those of its queries, keys and values".into())
        } else {
            let is_known = matches!(scaling, Some(RopeScaling::None | RopeScaling::Llama3 { .. }));
            (!is_known).then(|| "the model scales its positions otherwise than Llama 3".into())
        }
    })
}

/// The arguments that describe the model and its split. `true` stands for a flag without a value.
pub fn arguments(artifact: &Artifact, model: &Description) -> Map<String, Value> {
    let (split, rope) = (&artifact.split, model.rope.as_ref().expect("its families have one"));
    let Writer::Megatron { grouped_gemm, transformer_engine } = artifact.writer else {
        unreachable!("only Megatron has such arguments")
    };
    let (sizes, groups) = (split.stage_sizes(model.layers), split.kv_heads(model));
    let list = |all: &[usize]| all.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
    let whole = |number: f64| if number.fract() == 0.0 { json!(number as u64) } else { json!(number) };
    let mut all = json!({
        "use-mcore-models": true,
        "transformer-impl": if transformer_engine { "transformer_engine" } else { "local" },
        "ckpt-format": "torch",
        "tensor-model-parallel-size": split.tensor,
        "pipeline-model-parallel-size": split.pipeline,
        "num-layers-per-virtual-pipeline-stage": (split.virtual_pipeline > 1).then(|| sizes[0] / split.virtual_pipeline),
        "num-layer-list": sizes.iter().any(|size| *size != sizes[0]).then(|| list(&sizes)),
        "noop-layers": (!split.noop_layers.is_empty()).then(|| list(&split.noop_layers)),
        "num-layers": model.layers + split.noop_layers.len(),
        "hidden-size": model.hidden,
        "ffn-hidden-size": model.feed_forward,
        "num-attention-heads": model.heads,
        "kv-channels": model.head_size,
        "group-query-attention": groups < model.heads,
        "num-query-groups": (groups < model.heads).then_some(groups),
        "max-position-embeddings": model.positions,
        "vocab-size": model.vocabulary,
        "make-vocab-size-divisible-by": split.vocabulary_multiple,
        "padded-vocab-size": split.padded_vocabulary(model),
        "untie-embeddings-and-output-weights": !split.shares_head,
        "normalization": "RMSNorm",
        "norm-epsilon": model.norm_epsilon,
        "swiglu": true,
        "disable-bias-linear": true,
        "add-qkv-bias": model.attention_bias,
        "qk-layernorm": model.head_norms,
        "position-embedding-type": "rope",
        "rotary-base": whole(rope.base),
        "rotary-percent": (rope.features < model.head_size).then(|| rope.features as f64 / model.head_size as f64),
        "use-glm-rope": rope.pairs == Pairs::Neighbours,
        "fp16": artifact.scheme.dtype == Float::Float16,
        "bf16": artifact.scheme.dtype == Float::Bfloat16,
    })
    .as_object()
    .cloned()
    .unwrap_or_default();
    let mut add = |more: Value| all.extend(more.as_object().cloned().unwrap_or_default());
    if let RopeScaling::Llama3 { factor, low, high, original_positions } = rope.scaling {
        add(json!({
            "rope-scaling-type": "llama3", "rope-scaling-factor": factor, "low-freq-factor": low,
            "high-freq-factor": high, "original-max-position-embeddings": original_positions as usize,
        }));
    }
    if let Some(experts) = model.experts {
        add(json!({
            "num-experts": experts.count, "moe-router-topk": experts.used, "expert-model-parallel-size": split.expert,
            "moe-grouped-gemm": grouped_gemm, "moe-layer-freq": -1, "first-k-dense-replace": -1,
            "moe-token-dispatcher-type": "allgather",
            // Megatron refuses experts under both splits without it.
            "sequence-parallel": split.tensor > 1 && split.expert > 1,
        }));
    }
    all.retain(|_, value| !value.is_null() && *value != false);
    all
}

pub(super) fn files(artifact: &Artifact, model: &Description, config: Map<String, Value>) -> Vec<File> {
    let split = &artifact.split;
    let mut args: Map<_, _> =
        arguments(artifact, model).into_iter().map(|(key, value)| (key.replace('-', "_"), value)).collect();
    // A load compares these with its own too.
    args.extend([
        ("add_position_embedding".into(), json!(true)),
        ("tokenizer_type".into(), json!("PretrainedFromHF")),
    ]);
    let ranks = split.ranks().map(|rank| {
        let number =
            |count: usize, index: usize| if count > 1 { format!("_{index:03}") } else { String::new() };
        let (stage, expert) = (number(split.pipeline, rank.stage), number(split.expert, rank.expert));
        let name = format!("iter_0000001/mp_rank_{:02}{stage}{expert}/model_optim_rng.pt", rank.tensor);
        let runs = Own { artifact, model, rank }.runs();
        let pickle = Pickle::of(|pickle| {
            pickle.dictionary(|all| {
                all.text("args").namespace(&args).text("checkpoint_version").scalar(&json!(3.0));
                all.text("iteration").scalar(&json!(1));
                let mut storages = 0..;
                for (index, run) in runs.iter().enumerate() {
                    let key = if runs.len() > 1 { format!("model{index}") } else { "model".into() };
                    all.text(&key).dictionary(|own| {
                        for (tensor, storage) in run.iter().zip(&mut storages) {
                            own.text(&tensor.name).tensor(tensor, storage);
                        }
                    });
                }
            });
        });
        File::torch(name, pickle, runs.into_iter().flatten().collect())
    });
    let small =
        [File::text("latest_checkpointed_iteration.txt", "1".into()), File::json(CONFIG, config.into())];
    ranks.chain(small).collect()
}

/// What one rank holds.
struct Own<'a> {
    artifact: &'a Artifact,
    model: &'a Description,
    rank: Rank,
}

impl Own<'_> {
    fn share(&self, role: Role) -> Share {
        self.artifact.split.share(self.model, role, self.rank)
    }

    fn tensor(&self, name: impl Into<String>, matrix: Shares) -> Tensor {
        Tensor::floats(name.into(), self.artifact.scheme.dtype, matrix)
    }

    /// Megatron keeps the logits of its padding, and those of zero rows would often be the largest.
    fn padded(&self, role: Role) -> Shares {
        let (share, end) = (self.share(role), self.model.vocabulary);
        let real = Share { rows: share.rows.start.min(end)..share.rows.end.min(end), ..share.clone() };
        let more = vec![Share { rows: end - 1..end, ..share.clone() }; share.rows.len() - real.rows.len()];
        [real].into_iter().chain(more).collect()
    }

    fn runs(&self) -> Vec<Vec<Tensor>> {
        let split = &self.artifact.split;
        let layers = |run: Vec<(usize, usize)>| {
            run.into_iter()
                .flat_map(|(index, layer)| self.layer(&format!("decoder.layers.{index}"), layer))
                .collect()
        };
        let mut runs: Vec<Vec<Tensor>> =
            split.runs(self.model.layers, self.rank.stage).into_iter().map(layers).collect();
        if self.rank.stage == 0 {
            runs[0].insert(0, self.tensor("embedding.word_embeddings.weight", self.padded(Role::Embedding)));
        }
        if self.rank.stage + 1 == split.pipeline {
            let last = &mut runs[split.virtual_pipeline - 1];
            last.push(self.tensor("decoder.final_layernorm.weight", vec![self.share(Role::FinalNorm)]));
            last.extend(
                split.has_own_head().then(|| self.tensor("output_layer.weight", self.padded(Role::Head))),
            );
        }
        runs
    }

    fn layer(&self, prefix: &str, layer: usize) -> Vec<Tensor> {
        let (model, split) = (self.model, &self.artifact.split);
        let fuses = matches!(self.artifact.writer, Writer::Megatron { transformer_engine: true, .. });
        let of = |parts: &[Part]| {
            parts.iter().map(|&part| self.share(Role::Weight { layer, part })).collect::<Shares>()
        };
        let groups = split.kv_heads(model) / split.tensor;
        let by_group = |role: &dyn Fn(Part) -> Role| -> Shares {
            (0..groups)
                .flat_map(|group| Part::PROJECTIONS.map(|part| self.share(role(part)).run(group, groups)))
                .collect()
        };
        let first =
            if fuses { "self_attention.linear_qkv.layer_norm_weight" } else { "input_layernorm.weight" };
        let is_dense = model.experts.is_none();
        let second =
            if fuses && is_dense { "mlp.linear_fc1.layer_norm_weight" } else { "pre_mlp_layernorm.weight" };
        let all = [
            (true, first, of(&[Part::AttentionNorm])),
            (true, "self_attention.linear_qkv.weight", by_group(&|part| Role::Weight { layer, part })),
            (
                model.attention_bias,
                "self_attention.linear_qkv.bias",
                by_group(&|part| Role::Bias { layer, part }),
            ),
            (model.head_norms, "self_attention.q_layernorm.weight", of(&[Part::QueryNorm])),
            (model.head_norms, "self_attention.k_layernorm.weight", of(&[Part::KeyNorm])),
            (true, "self_attention.linear_proj.weight", of(&[Part::Output])),
            (true, second, of(&[Part::FeedForwardNorm])),
            (is_dense, "mlp.linear_fc1.weight", of(&[Part::Gate, Part::Up])),
            (is_dense, "mlp.linear_fc2.weight", of(&[Part::Down])),
            (!is_dense, "mlp.router.weight", of(&[Part::Router])),
        ];
        let held = all.into_iter().filter(|(is_held, ..)| *is_held);
        let tensors = held.map(|(_, name, matrix)| self.tensor(format!("{prefix}.{name}"), matrix));
        tensors.chain(self.experts(prefix, layer)).collect()
    }

    fn experts(&self, prefix: &str, layer: usize) -> Vec<Tensor> {
        let (mut all, hidden) = (Vec::new(), self.model.hidden);
        for (number, parts) in [(1, &[Part::Gate, Part::Up][..]), (2, &[Part::Down])] {
            let each =
                |expert| parts.iter().map(|&part| self.share(Role::Expert { layer, part, expert })).collect();
            let matrices: Vec<Shares> =
                self.artifact.split.experts(self.model, self.rank).map(each).collect();
            if let (Writer::Megatron { grouped_gemm: true, .. }, [first, ..]) =
                (self.artifact.writer, &matrices[..])
            {
                let other = matrices.len() * rows(first) * first[0].columns.len() / hidden;
                let shape = if number == 1 { vec![hidden, other] } else { vec![other, hidden] };
                let name = format!("{prefix}.mlp.experts.weight{number}");
                all.push(Tensor::transposed(name, self.artifact.scheme.dtype, shape, matrices));
                continue;
            }
            all.extend(matrices.into_iter().enumerate().map(|(index, matrix)| {
                self.tensor(
                    format!("{prefix}.mlp.experts.local_experts.{index}.linear_fc{number}.weight"),
                    matrix,
                )
            }));
        }
        all
    }
}
