//! Megatron's `torch` checkpoint, as MindSpeed-LLM loads it.

use enginery_model::files::CONFIG;
use enginery_model::{Description, Part, Role, RopePairing, RopeScaling};
use serde_json::{Map, Value, json};

use super::artifact::{ExportLayout, Writer, unsupported_family};
use super::file::ExportFile;
use super::pickle::PickleWriter;
use super::scheme::FloatType;
use super::tensor::{ExportTensor, Shares, rows};
use crate::shard::{PlacedLayer, Rank, Split, TensorShard};

const FAMILIES: [&str; 7] = ["llama", "mistral", "mixtral", "qwen2", "qwen3", "chatglm", "glm"];

pub(super) fn incompatibility(model: &Description) -> Option<String> {
    if let Some(cause) = unsupported_family(model, &FAMILIES) {
        return Some(cause);
    }
    if model.attention().output_bias || model.mlp().has_bias {
        return Some("the model has biases beyond those of its queries, keys and values".into());
    }
    match model.rope.as_ref().map(|rope| &rope.scaling) {
        Some(RopeScaling::None | RopeScaling::Llama3 { .. }) => None,
        _ => Some("the model scales its positions by a method other than Llama 3's".into()),
    }
}

/// The arguments that describe the model and its split. `true` stands for a flag without a value.
pub fn arguments(artifact: &ExportLayout, model: &Description) -> Map<String, Value> {
    let split = &artifact.split;
    let rope = model.rope.as_ref().expect("all of its families have rotary positions");
    let Writer::Megatron { grouped_gemm, transformer_engine } = artifact.writer else {
        unreachable!("only Megatron has such arguments")
    };
    let sizes = split.stage_sizes(model.layers.len());
    let groups = split.kv_heads(model);
    let list = |numbers: &[usize]| numbers.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
    let integer_if_whole =
        |number: f64| if number.fract() == 0.0 { json!(number as u64) } else { json!(number) };
    let mut arguments = json!({
        "use-mcore-models": true,
        "transformer-impl": if transformer_engine { "transformer_engine" } else { "local" },
        "ckpt-format": "torch",
        "tensor-model-parallel-size": split.tensor,
        "pipeline-model-parallel-size": split.pipeline,
        "num-layers-per-virtual-pipeline-stage": (split.virtual_pipeline > 1).then(|| sizes[0] / split.virtual_pipeline),
        "num-layer-list": sizes.iter().any(|size| *size != sizes[0]).then(|| list(&sizes)),
        "noop-layers": (!split.noop_layers.is_empty()).then(|| list(&split.noop_layers)),
        "num-layers": model.layers.len() + split.noop_layers.len(),
        "hidden-size": model.hidden,
        "ffn-hidden-size": model.mlp().width,
        "num-attention-heads": model.attention().heads,
        "kv-channels": model.attention().head_size,
        "group-query-attention": groups < model.attention().heads,
        "num-query-groups": (groups < model.attention().heads).then_some(groups),
        "max-position-embeddings": model.positions,
        "vocab-size": model.vocabulary,
        "make-vocab-size-divisible-by": split.vocabulary_multiple,
        "padded-vocab-size": split.padded_vocabulary(model),
        "untie-embeddings-and-output-weights": !split.shares_head,
        "normalization": "RMSNorm",
        "norm-epsilon": model.norm_epsilon,
        "swiglu": true,
        "disable-bias-linear": true,
        "add-qkv-bias": model.attention().input_bias,
        "qk-layernorm": model.attention().head_norms,
        "position-embedding-type": "rope",
        "rotary-base": integer_if_whole(rope.base),
        "rotary-percent": (rope.features < model.attention().head_size).then(|| rope.features as f64 / model.attention().head_size as f64),
        "use-glm-rope": rope.pairs == RopePairing::Neighbours,
        "fp16": artifact.scheme.dtype == FloatType::Float16,
        "bf16": artifact.scheme.dtype == FloatType::Bfloat16,
    })
    .as_object()
    .cloned()
    .unwrap_or_default();
    let mut add = |more: Value| arguments.extend(more.as_object().cloned().unwrap_or_default());
    if let RopeScaling::Llama3 { factor, low, high, original_positions } = rope.scaling {
        add(json!({
            "rope-scaling-type": "llama3", "rope-scaling-factor": factor, "low-freq-factor": low,
            "high-freq-factor": high, "original-max-position-embeddings": original_positions as usize,
        }));
    }
    if let Some(experts) = model.experts() {
        add(json!({
            "num-experts": experts.count, "moe-router-topk": experts.used, "expert-model-parallel-size": split.expert,
            "moe-grouped-gemm": grouped_gemm, "moe-layer-freq": -1, "first-k-dense-replace": -1,
            "moe-token-dispatcher-type": "allgather",
            // Megatron requires this flag when a model with experts has both tensor and expert parallelism.
            "sequence-parallel": split.tensor > 1 && split.expert > 1,
        }));
    }
    // A null stands for an argument that is left out.
    arguments.retain(|_, value| !value.is_null() && *value != false);
    arguments
}

pub(super) fn files(
    artifact: &ExportLayout,
    model: &Description,
    config: Map<String, Value>,
) -> Vec<ExportFile> {
    let split = &artifact.split;
    let mut args: Map<_, _> =
        arguments(artifact, model).into_iter().map(|(key, value)| (key.replace('-', "_"), value)).collect();
    // Megatron also compares these with its own arguments when it loads.
    args.extend([
        ("add_position_embedding".into(), json!(true)),
        ("tokenizer_type".into(), json!("PretrainedFromHF")),
    ]);
    let mut files = Vec::new();
    for rank in split.ranks() {
        let chunks = RankTensors { artifact, model, rank }.chunks();
        let pickle = checkpoint_pickle(&args, &chunks);
        files.push(ExportFile::torch(file_name(split, rank), pickle, chunks.into_iter().flatten().collect()));
    }
    files.push(ExportFile::text("latest_checkpointed_iteration.txt", "1".into()));
    files.push(ExportFile::json(CONFIG, config.into()));
    files
}

fn file_name(split: &Split, rank: Rank) -> String {
    let mut folder = format!("mp_rank_{:02}", rank.tensor);
    if split.pipeline > 1 {
        folder += &format!("_{:03}", rank.stage);
    }
    if split.expert > 1 {
        folder += &format!("_{:03}", rank.expert);
    }
    format!("iter_0000001/{folder}/model_optim_rng.pt")
}

/// `chunks` has the tensors of each of the rank's virtual stages.
fn checkpoint_pickle(args: &Map<String, Value>, chunks: &[Vec<ExportTensor>]) -> Vec<u8> {
    PickleWriter::build(|pickle| {
        pickle.dictionary(|checkpoint| {
            checkpoint.text("args").namespace(args);
            checkpoint.text("checkpoint_version").scalar(&json!(3.0));
            checkpoint.text("iteration").scalar(&json!(1));
            let mut storages = 0..;
            for (index, chunk) in chunks.iter().enumerate() {
                let key = if chunks.len() > 1 { format!("model{index}") } else { "model".into() };
                checkpoint.text(&key).dictionary(|state| {
                    for (tensor, storage) in chunk.iter().zip(&mut storages) {
                        state.text(&tensor.name).tensor(tensor, storage);
                    }
                });
            }
        });
    })
}

/// Lists the tensors that one rank holds.
struct RankTensors<'a> {
    artifact: &'a ExportLayout,
    model: &'a Description,
    rank: Rank,
}

impl RankTensors<'_> {
    fn share(&self, role: Role) -> TensorShard {
        self.artifact.split.share(self.model, role, self.rank)
    }

    fn tensor(&self, name: impl Into<String>, matrix: Shares) -> ExportTensor {
        ExportTensor::floats(name.into(), self.artifact.scheme.dtype, matrix)
    }

    /// Pads the vocabulary with copies of its last row. Megatron keeps the logits of the padding, and those of zero rows
    /// would often be the largest.
    fn padded(&self, role: Role) -> Shares {
        let share = self.share(role);
        let end = self.model.vocabulary;
        let real = TensorShard { rows: share.rows.start.min(end)..share.rows.end.min(end), ..share.clone() };
        let padding =
            vec![TensorShard { rows: end - 1..end, ..share.clone() }; share.rows.len() - real.rows.len()];
        [real].into_iter().chain(padding).collect()
    }

    /// The tensors of each of the rank's virtual stages.
    fn chunks(&self) -> Vec<Vec<ExportTensor>> {
        let split = &self.artifact.split;
        let mut chunks = Vec::new();
        for layers in split.virtual_stages(self.model.layers.len(), self.rank.stage) {
            let mut tensors = Vec::new();
            for PlacedLayer { place, layer } in layers {
                tensors.extend(self.layer(&format!("decoder.layers.{place}"), layer));
            }
            chunks.push(tensors);
        }
        if self.rank.stage == 0 {
            chunks[0]
                .insert(0, self.tensor("embedding.word_embeddings.weight", self.padded(Role::Embedding)));
        }
        if self.rank.stage + 1 == split.pipeline {
            let last = &mut chunks[split.virtual_pipeline - 1];
            last.push(self.tensor("decoder.final_layernorm.weight", vec![self.share(Role::FinalNorm)]));
            if split.has_own_head() {
                last.push(self.tensor("output_layer.weight", self.padded(Role::Head)));
            }
        }
        chunks
    }

    fn layer(&self, prefix: &str, layer: usize) -> Vec<ExportTensor> {
        let model = self.model;
        // Transformer Engine fuses a norm into the linear module that follows it.
        let fuses_norms = matches!(self.artifact.writer, Writer::Megatron { transformer_engine: true, .. });
        let weights = |parts: &[Part]| -> Shares {
            parts.iter().map(|&part| self.share(Role::Weight { layer, part })).collect()
        };
        let mut tensors = Vec::new();
        let mut add = |name: &str, matrix| tensors.push(self.tensor(format!("{prefix}.{name}"), matrix));

        let attention_norm = if fuses_norms {
            "self_attention.linear_qkv.layer_norm_weight"
        } else {
            "input_layernorm.weight"
        };
        add(attention_norm, weights(&[Part::AttentionNorm]));
        add("self_attention.linear_qkv.weight", self.qkv_by_group(|part| Role::Weight { layer, part }));
        if model.attention().input_bias {
            add("self_attention.linear_qkv.bias", self.qkv_by_group(|part| Role::Bias { layer, part }));
        }
        if model.attention().head_norms {
            add("self_attention.q_layernorm.weight", weights(&[Part::QueryNorm]));
            add("self_attention.k_layernorm.weight", weights(&[Part::KeyNorm]));
        }
        add("self_attention.linear_proj.weight", weights(&[Part::Output]));

        let is_dense = model.experts().is_none();
        let mlp_norm = if fuses_norms && is_dense {
            "mlp.linear_fc1.layer_norm_weight"
        } else {
            "pre_mlp_layernorm.weight"
        };
        add(mlp_norm, weights(&[Part::FeedForwardNorm]));
        if is_dense {
            add("mlp.linear_fc1.weight", weights(&[Part::Gate, Part::Up]));
            add("mlp.linear_fc2.weight", weights(&[Part::Down]));
        } else {
            add("mlp.router.weight", weights(&[Part::Router]));
            tensors.extend(self.experts(prefix, layer));
        }
        tensors
    }

    /// Megatron stores the queries, keys and values of one KV head together.
    fn qkv_by_group(&self, role: impl Fn(Part) -> Role) -> Shares {
        let split = &self.artifact.split;
        let groups = split.kv_heads(self.model) / split.tensor;
        (0..groups)
            .flat_map(|group| Part::PROJECTIONS.map(|part| self.share(role(part)).row_slice(group, groups)))
            .collect()
    }

    fn experts(&self, prefix: &str, layer: usize) -> Vec<ExportTensor> {
        let hidden = self.model.hidden;
        let mut tensors = Vec::new();
        for (number, parts) in [(1, &[Part::Gate, Part::Up][..]), (2, &[Part::Down])] {
            let expert_matrix =
                |expert| parts.iter().map(|&part| self.share(Role::Expert { layer, part, expert })).collect();
            let matrices: Vec<Shares> =
                self.artifact.split.experts(self.model, self.rank).map(expert_matrix).collect();
            if let Writer::Megatron { grouped_gemm: true, .. } = self.artifact.writer
                && let Some(first) = matrices.first()
            {
                // Grouped GEMM keeps all of the rank's experts in one tensor, each transposed.
                let width = matrices.len() * rows(first) * first[0].columns.len() / hidden;
                let shape = if number == 1 { vec![hidden, width] } else { vec![width, hidden] };
                let name = format!("{prefix}.mlp.experts.weight{number}");
                tensors.push(ExportTensor::transposed(name, self.artifact.scheme.dtype, shape, matrices));
            } else {
                for (index, matrix) in matrices.into_iter().enumerate() {
                    let name = format!("{prefix}.mlp.experts.local_experts.{index}.linear_fc{number}.weight");
                    tensors.push(self.tensor(name, matrix));
                }
            }
        }
        tensors
    }
}
