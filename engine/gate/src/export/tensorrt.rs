//! Reads TensorRT-LLM's checkpoint, as its builder would take it from `config.json`.

use std::ops::Range;
use std::path::Path;

use enginery_model::files::CONFIG;
use enginery_model::{Files, Part, Result, Role, Shape};
use enginery_reference::{ActivationScale, NumberType, Rounding};
use safetensors::Dtype;
use serde_json::{Value, json};

use super::rank_file::{RankFile, damaged, describe_config, parse_float_type};
use super::ranks::{Partition, Ranks};
use super::tensorrt_linear::{LinearReader, LinearShape};

/// A larger size is ignored, so that a damaged config cannot ask for any amount of memory.
const MAX_SIZE: u64 = 1 << 21;
/// In this mode the weights of the chosen experts are scaled to add up to one.
const MOE_RENORMALIZE: u64 = 1;

pub fn read(folder: &Path) -> Result<Ranks> {
    let config = Value::from(Files::in_folder(folder)?.object(CONFIG)?);
    let mapping = &config["mapping"];
    let world_size = parse_size(&mapping["world_size"]).unwrap_or(1);
    let tensor_size = parse_size(&mapping["tp_size"]).unwrap_or(1);
    let pipeline_size = parse_size(&mapping["pp_size"]).unwrap_or(1);
    let expert_size = parse_size(&mapping["moe_ep_size"]).unwrap_or(1);
    let is_mapping_consistent = world_size == tensor_size * pipeline_size
        && parse_size(&mapping["moe_tp_size"]).is_some_and(|size| size * expert_size == tensor_size);
    if !is_mapping_consistent || !has_supported_layers(&config) {
        let message = format!("{CONFIG} has a mapping or a kind of layer that does not suit the model");
        return Err(damaged(message).into());
    }
    let model = describe_config(to_transformers_config(&config, tensor_size))?;
    let dtype = parse_float_type(&config["dtype"])?;
    let mut ranks = Ranks::new(model, dtype);

    for rank in 0..world_size {
        let tensor_rank = Partition { index: rank % tensor_size, count: tensor_size };
        let stage = Partition { index: rank / tensor_size, count: pipeline_size };
        let file = RankFile::open(folder, &format!("rank{rank}.safetensors"))?;
        let mut reader =
            RankReader { ranks: &mut ranks, file, config: &config, dtype, tensor_rank, expert_size };
        reader.read_stage(stage)?;
        reader.file.require_all_taken()?;
    }
    Ok(ranks)
}

fn parse_size(value: &Value) -> Option<usize> {
    let size = value.as_u64().filter(|size| (1..=MAX_SIZE).contains(size))?;
    Some(size as usize)
}

/// Whether the config asks for the kind of layer that every exported model has.
fn has_supported_layers(config: &Value) -> bool {
    let is_feed_forward_supported = if config["moe"].is_object() {
        config["hidden_act"] == "swiglu" && config["moe"]["normalization_mode"] == MOE_RENORMALIZE
    } else {
        config["hidden_act"] == "silu"
    };
    is_feed_forward_supported && config["position_embedding_type"] == "rope_gpt_neox"
}

/// Translates the config into that of `transformers` which describes the same model.
fn to_transformers_config(config: &Value, tensor_size: usize) -> Value {
    // With fewer KV heads than ranks, they are repeated so that each rank has one.
    let kv_heads = parse_size(&config["num_key_value_heads"]).map(|heads| heads.max(tensor_size));
    json!({
        "model_type": if config["moe"].is_object() { "mixtral" } else { "llama" },
        "vocab_size": config["vocab_size"],
        "hidden_size": config["hidden_size"],
        "intermediate_size": config["intermediate_size"],
        "num_hidden_layers": config["num_hidden_layers"],
        "num_attention_heads": config["num_attention_heads"],
        "head_dim": config["head_size"],
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": config["max_position_embeddings"],
        "rms_norm_eps": config["norm_epsilon"],
        "rope_theta": config["rotary_base"],
        "rope_scaling": config["rotary_scaling"],
        "num_local_experts": config["moe"]["num_experts"],
        "num_experts_per_tok": config["moe"]["top_k"],
    })
}

/// Returns the layers of a pipeline stage. If they do not divide evenly, the first stages have one more.
fn stage_layers(layers: usize, stage: Partition) -> Range<usize> {
    let first_layer = |index: usize| index * (layers / stage.count) + index.min(layers % stage.count);
    first_layer(stage.index)..first_layer(stage.index + 1)
}

/// Takes the tensors out of one rank's file, and adds them to the model.
struct RankReader<'a> {
    ranks: &'a mut Ranks,
    file: RankFile,
    config: &'a Value,
    dtype: Dtype,
    tensor_rank: Partition,
    /// Into how many groups the experts are divided among the tensor-parallel ranks.
    expert_size: usize,
}

impl RankReader<'_> {
    fn linears(&mut self) -> LinearReader<'_> {
        LinearReader { file: &mut self.file, config: self.config, dtype: self.dtype }
    }

    fn read_stage(&mut self, stage: Partition) -> Result<()> {
        for (local_layer, layer) in stage_layers(self.ranks.model.layers.len(), stage).enumerate() {
            self.read_layer(&format!("transformer.layers.{local_layer}"), layer)?;
        }
        if stage.index == 0 {
            self.read_embedding()?;
        }
        if stage.index + 1 == stage.count {
            self.read_replicated("transformer.ln_f", Role::FinalNorm, self.dtype)?;
            self.read_head()?;
        }
        Ok(())
    }

    /// Reads a module's weight of which every tensor-parallel rank has a whole copy.
    fn read_replicated(&mut self, module: &str, role: Role, dtype: Dtype) -> Result<()> {
        let tensor =
            self.file.take_tensor(&format!("{module}.weight"), dtype, &self.ranks.tensor_dimensions(role))?;
        self.ranks.add_whole(role, &tensor);
        Ok(())
    }

    /// Returns this rank's rows of the vocabulary, which is padded so that it divides evenly.
    fn vocabulary_rows(&self) -> Range<usize> {
        self.tensor_rank.range(self.ranks.model.vocabulary.next_multiple_of(self.tensor_rank.count))
    }

    fn read_embedding(&mut self) -> Result<()> {
        const MODULE: &str = "transformer.vocab_embedding";
        if self.config["use_parallel_embedding"] != true {
            return self.read_replicated(MODULE, Role::Embedding, self.dtype);
        }
        let Shape { rows: vocabulary, columns: hidden } = self.ranks.shape(Role::Embedding);
        let is_split_by_columns = self.config["embedding_sharding_dim"] == 1;
        let rows = if is_split_by_columns { 0..vocabulary } else { self.vocabulary_rows() };
        let columns = if is_split_by_columns { self.tensor_rank.range(hidden) } else { 0..hidden };
        let tensor =
            self.file.take_tensor(&format!("{MODULE}.weight"), self.dtype, &[rows.len(), columns.len()])?;
        self.ranks.add_shard(Role::Embedding, &tensor, 0, rows, columns);
        Ok(())
    }

    fn read_head(&mut self) -> Result<()> {
        let rows = self.vocabulary_rows();
        let hidden = self.ranks.model.hidden;
        // Without a list of excluded modules, the head is excluded.
        let excluded_modules = self.config["quantization"]["exclude_modules"].as_array();
        let is_quantized = excluded_modules.is_some_and(|modules| !modules.contains(&json!("lm_head")));
        let tensor = if is_quantized {
            self.linears().take("lm_head", LinearShape::matrix(rows.len(), hidden), None)?
        } else {
            self.file.take_tensor("lm_head.weight", self.dtype, &[rows.len(), hidden])?
        };
        self.ranks.add_shard(Role::Head, &tensor, 0, rows, 0..hidden);
        Ok(())
    }

    fn read_layer(&mut self, prefix: &str, layer: usize) -> Result<()> {
        let role = |part| Role::Weight { layer, part };
        self.read_replicated(&format!("{prefix}.input_layernorm"), role(Part::AttentionNorm), self.dtype)?;
        self.read_replicated(&format!("{prefix}.post_layernorm"), role(Part::FeedForwardNorm), self.dtype)?;
        self.read_attention(prefix, layer)?;
        self.read_kv_cache_scale(prefix, layer)?;
        match self.ranks.model.experts() {
            Some(experts) => self.read_experts(prefix, layer, experts.count),
            None => self.read_mlp(prefix, layer),
        }
    }

    fn read_attention(&mut self, prefix: &str, layer: usize) -> Result<()> {
        let role = |part| Role::Weight { layer, part };
        let model = &self.ranks.model;
        let hidden = model.hidden;
        let query_rows = model.attention().heads * model.attention().head_size / self.tensor_rank.count;
        let qkv_rows = query_rows
            + 2 * model.attention().kv_heads * model.attention().head_size / self.tensor_rank.count;

        let input_scale = format!("{prefix}.input_layernorm.scale_to_int");
        let shape = LinearShape::matrix(qkv_rows, hidden);
        let qkv = self.linears().take(&format!("{prefix}.attention.qkv"), shape, Some(&input_scale))?;
        self.ranks.add_row_shards(&Part::PROJECTIONS.map(role), &qkv, 0, self.tensor_rank);

        let input_scale = format!("{prefix}.attention.quantization_scaling_factor");
        let shape = LinearShape::matrix(hidden, query_rows);
        let output = self.linears().take(&format!("{prefix}.attention.dense"), shape, Some(&input_scale))?;
        self.ranks.add_column_shard(role(Part::Output), &output, 0, self.tensor_rank);
        Ok(())
    }

    fn read_kv_cache_scale(&mut self, prefix: &str, layer: usize) -> Result<()> {
        let Some(algorithm) = self.config["quantization"]["kv_cache_quant_algo"].as_str() else {
            return Ok(());
        };
        let numbers = if algorithm == "FP8" { NumberType::Fp8 } else { NumberType::Int8 };
        let scale = self.file.take_scalar(&format!("{prefix}.attention.kv_cache_scaling_factor"))?;
        let rounding = Rounding { numbers, scale: ActivationScale::Static(scale * numbers.largest()) };
        self.ranks.set_kv_cache_rounding(layer, Part::Key, rounding)?;
        self.ranks.set_kv_cache_rounding(layer, Part::Value, rounding)?;
        Ok(())
    }

    /// TensorRT-LLM's `fc` is what others call the gate, and its `gate` is their up projection.
    fn read_mlp(&mut self, prefix: &str, layer: usize) -> Result<()> {
        let role = |part| Role::Weight { layer, part };
        let hidden = self.ranks.model.hidden;
        let width = self.ranks.model.mlp().width / self.tensor_rank.count;

        let input_scale = format!("{prefix}.post_layernorm.scale_to_int");
        let shape = LinearShape::matrix(width, hidden);
        let gate = self.linears().take(&format!("{prefix}.mlp.fc"), shape, Some(&input_scale))?;
        let up = self.linears().take_with_same_input(&format!("{prefix}.mlp.gate"), shape, &gate)?;
        self.ranks.add_row_shards(&[role(Part::Gate)], &gate, 0, self.tensor_rank);
        self.ranks.add_row_shards(&[role(Part::Up)], &up, 0, self.tensor_rank);

        let input_scale = format!("{prefix}.mlp.quantization_scaling_factor");
        let shape = LinearShape::matrix(hidden, width);
        let down = self.linears().take(&format!("{prefix}.mlp.proj"), shape, Some(&input_scale))?;
        self.ranks.add_column_shard(role(Part::Down), &down, 0, self.tensor_rank);
        Ok(())
    }

    fn read_experts(&mut self, prefix: &str, layer: usize, expert_count: usize) -> Result<()> {
        self.read_replicated(
            &format!("{prefix}.mlp.router"),
            Role::Weight { layer, part: Part::Router },
            Dtype::F32,
        )?;
        // The tensor-parallel ranks form a grid: one axis divides the experts, and the other each expert's matrices.
        let Partition { index, count } = self.tensor_rank;
        let expert_rank = Partition { index: index % self.expert_size, count: self.expert_size };
        let matrix_rank = Partition { index: index / self.expert_size, count: count / self.expert_size };
        let local_experts = expert_rank.range(expert_count);
        let hidden = self.ranks.model.hidden;
        let width = self.ranks.model.mlp().width / matrix_rank.count;

        let shape = LinearShape { experts: Some(local_experts.len()), rows: 2 * width, columns: hidden };
        let up_and_gate = self.linears().take(&format!("{prefix}.mlp.fc"), shape, None)?;
        let shape = LinearShape { experts: Some(local_experts.len()), rows: hidden, columns: width };
        let down = self.linears().take(&format!("{prefix}.mlp.proj"), shape, None)?;
        for (local_expert, expert) in local_experts.enumerate() {
            let role = |part| Role::Expert { layer, part, expert };
            let roles = [role(Part::Up), role(Part::Gate)];
            self.ranks.add_row_shards(&roles, &up_and_gate, local_expert * 2 * width, matrix_rank);
            self.ranks.add_column_shard(role(Part::Down), &down, local_expert * hidden, matrix_rank);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_stages_take_the_layers_that_are_left_over() {
        let stages = [0, 1, 2].map(|index| stage_layers(8, Partition { index, count: 3 }));
        assert_eq!(stages, [0..3, 3..6, 6..8]);
    }
}
