//! Reads Megatron's checkpoint, as the launch command would have it loaded.

use std::path::Path;

use enginery_model::header::StoredTensor;
use enginery_model::{Part, Result, Role};
use safetensors::Dtype;

use super::megatron_arguments::MegatronArguments;
use super::rank_file::{RankFile, RankTensor, damaged, describe_config};
use super::ranks::{Partition, Ranks};

pub fn read(folder: &Path, arguments: &[String]) -> Result<Ranks> {
    let arguments = MegatronArguments(arguments);
    let tensor_size = arguments.size("tensor-model-parallel-size").unwrap_or(1);
    let pipeline_size = arguments.size("pipeline-model-parallel-size").unwrap_or(1);
    let expert_size = arguments.size("expert-model-parallel-size").unwrap_or(1);
    if !arguments.has_supported_layers()
        || arguments.size("nproc_per_node") != Some(tensor_size * pipeline_size * expert_size)
    {
        return Err(
            damaged("the launch command has ranks or a kind of layer that do not suit the model").into()
        );
    }
    let dtype = arguments.float_type();
    let mut ranks = Ranks::new(describe_config(arguments.to_transformers_config())?, dtype);
    let layout = PipelineLayout::new(&arguments, ranks.model.layers.len(), pipeline_size);

    for rank in 0..tensor_size * pipeline_size * expert_size {
        let tensor_rank = Partition { index: rank % tensor_size, count: tensor_size };
        let expert_rank = Partition { index: rank / tensor_size % expert_size, count: expert_size };
        let stage = Partition { index: rank / tensor_size / expert_size, count: pipeline_size };
        let file = RankFile::open(folder, &rank_file_name(tensor_rank, stage, expert_rank))?;
        let mut reader =
            RankReader { ranks: &mut ranks, file, arguments: &arguments, dtype, tensor_rank, expert_rank };
        reader.read_stage(&layout, stage)?;
        reader.file.require_all_taken()?;
    }
    Ok(ranks)
}

fn rank_file_name(tensor_rank: Partition, stage: Partition, expert_rank: Partition) -> String {
    let mut folder = format!("mp_rank_{:02}", tensor_rank.index);
    for partition in [stage, expert_rank] {
        if partition.count > 1 {
            folder += &format!("_{:03}", partition.index);
        }
    }
    format!("iter_0000001/{folder}/model_optim_rng.pt")
}

/// How the layers are dealt to the pipeline's stages. The model is a row of slots, each with a layer or a no-op. It is
/// cut into chunks, which go to the stages in rotation. Without a virtual pipeline, each stage has one chunk.
struct PipelineLayout {
    is_virtual: bool,
    chunks_per_stage: usize,
    /// The number of slots in each chunk, in the model's order.
    chunk_sizes: Vec<usize>,
    /// The slots that hold no layer, and only even out the stages.
    noop_slots: Vec<usize>,
}

impl PipelineLayout {
    fn new(arguments: &MegatronArguments, layers: usize, stages: usize) -> Self {
        let noop_slots = arguments.sizes("noop-layers");
        let slots_per_stage = (layers + noop_slots.len()) / stages;
        let virtual_chunk_size = arguments.size("num-layers-per-virtual-pipeline-stage");
        let chunks_per_stage = virtual_chunk_size.map_or(1, |size| slots_per_stage / size);
        let mut chunk_sizes = arguments.sizes("num-layer-list");
        chunk_sizes.resize(stages * chunks_per_stage, virtual_chunk_size.unwrap_or(slots_per_stage));
        Self { is_virtual: virtual_chunk_size.is_some(), chunks_per_stage, chunk_sizes, noop_slots }
    }

    /// Returns the layer in a slot, or `None` for a no-op.
    fn layer_in_slot(&self, slot: usize) -> Option<usize> {
        if self.noop_slots.contains(&slot) {
            return None;
        }
        Some(slot - self.noop_slots.iter().filter(|&&noop| noop < slot).count())
    }
}

/// The two matrices of an MLP or of one expert.
struct MlpTensors {
    /// The gate's rows, and then the up projection's.
    gate_and_up: RankTensor,
    down: RankTensor,
}

/// Takes the tensors out of one rank's file, and adds them to the model.
struct RankReader<'a> {
    ranks: &'a mut Ranks,
    file: RankFile,
    arguments: &'a MegatronArguments<'a>,
    dtype: Dtype,
    tensor_rank: Partition,
    expert_rank: Partition,
}

impl RankReader<'_> {
    fn read_stage(&mut self, layout: &PipelineLayout, stage: Partition) -> Result<()> {
        for local_chunk in 0..layout.chunks_per_stage {
            let root = if layout.is_virtual { format!("model{local_chunk}") } else { "model".into() };
            let chunk = local_chunk * stage.count + stage.index;
            let first_slot: usize = layout.chunk_sizes[..chunk].iter().sum();
            for local_slot in 0..layout.chunk_sizes[chunk] {
                if let Some(layer) = layout.layer_in_slot(first_slot + local_slot) {
                    let prefix = format!("{root}.decoder.layers.{local_slot}");
                    self.read_norms(&prefix, layer)?;
                    self.read_attention(&prefix, layer)?;
                    self.read_feed_forward(&prefix, layer)?;
                }
            }
            if chunk == 0 {
                self.read_vocabulary(&format!("{root}.embedding.word_embeddings.weight"), Role::Embedding)?;
            }
            if chunk + 1 == layout.chunk_sizes.len() {
                self.read_replicated(&format!("{root}.decoder.final_layernorm.weight"), Role::FinalNorm)?;
                // A tied head is stored again if another stage holds the embedding.
                if stage.count > 1 || !self.ranks.model.tied_head {
                    self.read_vocabulary(&format!("{root}.output_layer.weight"), self.ranks.model.head())?;
                }
            }
        }
        Ok(())
    }

    /// Reads a tensor of which every tensor-parallel rank has a whole copy.
    fn read_replicated(&mut self, name: &str, role: Role) -> Result<()> {
        let tensor = self.file.take_tensor(name, self.dtype, &self.ranks.tensor_dimensions(role))?;
        self.ranks.add_whole(role, &tensor);
        Ok(())
    }

    /// Reads this rank's rows of the embedding or the head, which are padded.
    fn read_vocabulary(&mut self, name: &str, role: Role) -> Result<()> {
        let padded_size = self.arguments.size("padded-vocab-size").unwrap_or(0);
        let rows = self.tensor_rank.range(padded_size);
        let hidden = self.ranks.model.hidden;
        let tensor = self.file.take_tensor(name, self.dtype, &[rows.len(), hidden])?;
        self.ranks.add_shard(role, &tensor, 0, rows, 0..hidden);
        Ok(())
    }

    fn read_norms(&mut self, prefix: &str, layer: usize) -> Result<()> {
        // Transformer Engine fuses a norm into the linear layer after it, unless experts come after it.
        let fuses_norms = self.arguments.text("transformer-impl") == Some("transformer_engine");
        let attention_norm = if fuses_norms {
            "self_attention.linear_qkv.layer_norm_weight"
        } else {
            "input_layernorm.weight"
        };
        let feed_forward_norm = if fuses_norms && self.ranks.model.experts().is_none() {
            "mlp.linear_fc1.layer_norm_weight"
        } else {
            "pre_mlp_layernorm.weight"
        };
        let mut norms =
            vec![(attention_norm, Part::AttentionNorm), (feed_forward_norm, Part::FeedForwardNorm)];
        if self.ranks.model.attention().head_norms {
            norms.push(("self_attention.q_layernorm.weight", Part::QueryNorm));
            norms.push(("self_attention.k_layernorm.weight", Part::KeyNorm));
        }
        for (name, part) in norms {
            self.read_replicated(&format!("{prefix}.{name}"), Role::Weight { layer, part })?;
        }
        Ok(())
    }

    fn read_attention(&mut self, prefix: &str, layer: usize) -> Result<()> {
        let name = |tensor: &str| format!("{prefix}.self_attention.{tensor}");
        let model = &self.ranks.model;
        let hidden = model.hidden;
        let has_bias = model.attention().input_bias;
        let qkv_rows = (model.attention().heads + 2 * model.attention().kv_heads)
            * model.attention().head_size
            / self.tensor_rank.count;
        let output_columns = model.attention().heads * model.attention().head_size / self.tensor_rank.count;

        let qkv = self.file.take_tensor(&name("linear_qkv.weight"), self.dtype, &[qkv_rows, hidden])?;
        self.add_query_groups(Part::PROJECTIONS.map(|part| Role::Weight { layer, part }), &qkv);
        if has_bias {
            let bias = self.file.take_tensor(&name("linear_qkv.bias"), self.dtype, &[qkv_rows])?;
            self.add_query_groups(Part::PROJECTIONS.map(|part| Role::Bias { layer, part }), &bias);
        }
        let output =
            self.file.take_tensor(&name("linear_proj.weight"), self.dtype, &[hidden, output_columns])?;
        self.ranks.add_column_shard(Role::Weight { layer, part: Part::Output }, &output, 0, self.tensor_rank);
        Ok(())
    }

    /// Adds a fused tensor that has, for each KV head in turn, that head's queries, its key and its value.
    fn add_query_groups(&mut self, roles: [Role; 3], tensor: &RankTensor) {
        let count = self.ranks.model.attention().kv_heads;
        let mut tensor_row = 0;
        for index in self.tensor_rank.range(count) {
            tensor_row = self.ranks.add_row_shards(&roles, tensor, tensor_row, Partition { index, count });
        }
    }

    fn read_feed_forward(&mut self, prefix: &str, layer: usize) -> Result<()> {
        let Some(experts) = self.ranks.model.experts() else {
            let mlp = self.take_mlp(&format!("{prefix}.mlp"))?;
            self.add_mlp(&mlp, |part| Role::Weight { layer, part });
            return Ok(());
        };
        self.read_replicated(
            &format!("{prefix}.mlp.router.weight"),
            Role::Weight { layer, part: Part::Router },
        )?;
        let local_experts = self.expert_rank.range(experts.count);
        let mlps = self.take_experts(&format!("{prefix}.mlp.experts"), local_experts.len())?;
        for (expert, mlp) in local_experts.zip(mlps) {
            self.add_mlp(&mlp, |part| Role::Expert { layer, part, expert });
        }
        Ok(())
    }

    /// Returns how many of an MLP's inner features this rank has.
    fn mlp_width(&self) -> usize {
        self.ranks.model.mlp().width / self.tensor_rank.count
    }

    fn take_mlp(&mut self, module: &str) -> Result<MlpTensors> {
        let hidden = self.ranks.model.hidden;
        let width = self.mlp_width();
        let gate_and_up = self.file.take_tensor(
            &format!("{module}.linear_fc1.weight"),
            self.dtype,
            &[2 * width, hidden],
        )?;
        let down =
            self.file.take_tensor(&format!("{module}.linear_fc2.weight"), self.dtype, &[hidden, width])?;
        Ok(MlpTensors { gate_and_up, down })
    }

    fn take_experts(&mut self, module: &str, count: usize) -> Result<Vec<MlpTensors>> {
        if !self.arguments.has("moe-grouped-gemm") {
            return (0..count)
                .map(|index| self.take_mlp(&format!("{module}.local_experts.{index}")))
                .collect();
        }
        let hidden = self.ranks.model.hidden;
        let width = self.mlp_width();
        let gate_and_up_name = format!("{module}.weight1");
        let down_name = format!("{module}.weight2");
        let gate_and_up =
            self.file.take_stored(&gate_and_up_name, self.dtype, &[hidden, count * 2 * width])?;
        let down = self.file.take_stored(&down_name, self.dtype, &[count * width, hidden])?;
        let mlps = (0..count).map(|index| MlpTensors {
            gate_and_up: self
                .file
                .wrap(&gate_and_up_name, grouped_matrix(&gate_and_up, index, hidden, 2 * width)),
            down: self.file.wrap(&down_name, grouped_matrix(&down, index, width, hidden)),
        });
        Ok(mlps.collect())
    }

    fn add_mlp(&mut self, mlp: &MlpTensors, role: impl Fn(Part) -> Role) {
        self.ranks.add_row_shards(&[role(Part::Gate), role(Part::Up)], &mlp.gate_and_up, 0, self.tensor_rank);
        self.ranks.add_column_shard(role(Part::Down), &mlp.down, 0, self.tensor_rank);
    }
}

/// Returns one expert's matrix from a tensor for grouped GEMM. Whatever that tensor's shape says, it holds the experts'
/// matrices one after the other, each transposed to inputs by outputs.
fn grouped_matrix(group: &StoredTensor, index: usize, inputs: usize, outputs: usize) -> StoredTensor {
    let offset = group.offset + (index * inputs * outputs * group.dtype.bitsize() / 8) as u64;
    StoredTensor { shape: vec![inputs, outputs], offset, ..group.clone() }.transpose()
}
