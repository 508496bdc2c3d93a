//! Meta's own Llama checkpoints: `params.json`, and one file for each tensor-parallel rank.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::ranks::{RankShard, join_shards};
use super::{Form, Leftovers, TensorError, take_float};
use crate::family::TensorLocation;
use crate::files::PARAMS;
use crate::tensor::{RowRun, RowSelection, SharedTensor, TensorTable};
use crate::{Description, Part, Problem, Result, Role, WeightsMetadata};

const UNSUPPORTED_KEYS: [&str; 4] = ["quantization_args", "moe", "moe_args", "sliding_window"];

pub struct MetaForm {
    ranks: Vec<TensorTable>,
}

impl MetaForm {
    pub fn new(checkpoint: &WeightsMetadata) -> Self {
        Self { ranks: checkpoint.headers.iter().map(|header| header.tensors.clone()).collect() }
    }
}

impl Form for MetaForm {
    fn take(
        &mut self,
        model: &Description,
        role: Role,
        location: &TensorLocation,
    ) -> Result<SharedTensor, TensorError> {
        let field = if role.is_bias() { "bias" } else { "weight" };
        let name = format!("{}.{field}", module_name(role.weight()));
        let mut shards = Vec::new();
        for rank in &mut self.ranks {
            let stored = take_float(rank, &name, None)?;
            shards.push(RankShard { shape: stored.shape.clone(), tensor: Arc::new(stored) });
        }
        let tensor = join_shards(&name, shards, &location.shape)?;
        match role {
            Role::Weight { part: Part::Query | Part::Key, .. } => Ok(permute_for_rope(tensor, model)),
            _ => Ok(tensor),
        }
    }

    fn into_leftovers(self: Box<Self>) -> Leftovers {
        let names = self.ranks.into_iter().flat_map(TensorTable::into_keys);
        // The rotary frequencies follow from the config.
        let unused = names.filter(|name| !name.ends_with("rope.freqs")).collect();
        Leftovers { unused, ..Leftovers::default() }
    }
}

/// Reorders each head's rows. Meta rotates neighbouring features together, and `transformers` a head's two halves.
fn permute_for_rope(source: SharedTensor, model: &Description) -> SharedTensor {
    let head_size = model.attention().head_size;
    let half = head_size / 2;
    let source_rows = move |row: usize| {
        let row_in_head = row % head_size;
        RowRun { first: row - row_in_head + 2 * (row % half) + row_in_head / half, count: 1 }
    };
    Arc::new(RowSelection { source, columns: model.hidden, source_rows: Box::new(source_rows) })
}

fn module_name(role: Role) -> String {
    let (layer, part) = match role {
        Role::Weight { layer, part } => (layer, part),
        Role::Embedding => return "tok_embeddings".into(),
        Role::FinalNorm => return "norm".into(),
        _ => return "output".into(),
    };
    let module = match part {
        Part::AttentionNorm => "attention_norm",
        Part::Query => "attention.wq",
        Part::Key => "attention.wk",
        Part::Value => "attention.wv",
        Part::Output => "attention.wo",
        Part::FeedForwardNorm => "ffn_norm",
        Part::Gate => "feed_forward.w1",
        Part::Up => "feed_forward.w3",
        _ => "feed_forward.w2",
    };
    format!("layers.{layer}.{module}")
}

/// Turns `params.json` into the config that the converter of `transformers` would write.
pub fn convert_params(checkpoint: &WeightsMetadata) -> Result<Map<String, Value>> {
    checkpoint.files.require(PARAMS)?;
    let params = Value::from(checkpoint.files.object(PARAMS)?);
    if let Some(key) = UNSUPPORTED_KEYS.iter().find(|key| !params[key].is_null()) {
        let hint = "name the model in the layout of transformers";
        return Err(Problem::new(format!("{PARAMS}: `{key}` is not read"), hint).into());
    }
    let rope_base = params["rope_theta"].as_f64().unwrap_or(1e4);
    // The vocabulary size may be given as -1, and the feed-forward width is simpler to measure than to derive.
    let vocabulary = total_rows(checkpoint, "output.weight");
    let feed_forward = total_rows(checkpoint, "layers.0.feed_forward.w1.weight");
    let config = json!({
        "model_type": "llama",
        "hidden_size": params["dim"],
        "num_hidden_layers": params["n_layers"],
        "num_attention_heads": params["n_heads"],
        "num_key_value_heads": params["n_kv_heads"],
        "vocab_size": vocabulary,
        "intermediate_size": feed_forward,
        "rms_norm_eps": params.get("norm_eps").unwrap_or(&json!(1e-5)),
        "rope_theta": rope_base,
        "rope_scaling": rope_scaling(&params),
        "max_position_embeddings": context_length(&params, rope_base),
    });
    Ok(config.as_object().cloned().unwrap_or_default())
}

/// The rows of a tensor on all ranks together.
fn total_rows(checkpoint: &WeightsMetadata, name: &str) -> usize {
    let rows_per_rank =
        checkpoint.headers.iter().filter_map(|header| header.tensors.get(name)?.shape.first());
    rows_per_rank.copied().fold(0, usize::saturating_add)
}

/// The file does not give the context length, so the Llama release is guessed from the other values, and that release's
/// length is used.
fn context_length(params: &Value, rope_base: f64) -> usize {
    if params["use_scaled_rope"] == true {
        131_072 // Llama 3.1
    } else if rope_base == 500_000.0 {
        8192 // Llama 3
    } else if rope_base == 1e6 {
        16_384 // Code Llama
    } else if params["norm_eps"] == 1e-6 {
        2048 // Llama 1
    } else {
        4096 // Llama 2
    }
}

fn rope_scaling(params: &Value) -> Value {
    if params["use_scaled_rope"] != true {
        return Value::Null;
    }
    // The two small models of Llama 3.2 have a larger factor.
    let has_size = |hidden: u64, layers: u64| params["dim"] == hidden && params["n_layers"] == layers;
    let default_factor = json!(if has_size(2048, 16) || has_size(3072, 28) { 32 } else { 8 });
    json!({
        "rope_type": "llama3",
        "factor": params.get("rope_scale_factor").unwrap_or(&default_factor),
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "original_max_position_embeddings": 8192,
    })
}
