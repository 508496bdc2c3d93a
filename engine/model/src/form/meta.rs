//! Meta's own Llama checkpoints: `params.json`, and one file for each tensor-parallel rank.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::{Flaw, Form, Rest, float, join};
use crate::family::Place;
use crate::files::PARAMS;
use crate::header::Table;
use crate::tensor::{Rearranged, Shared};
use crate::{Description, Part, Parts, Problem, Result, Role};

pub struct Meta(pub Vec<Table>);

/// The config that the converter of `transformers` would write.
pub fn config(parts: &Parts) -> Result<Map<String, Value>> {
    parts.files.path(PARAMS)?;
    let params = Value::from(parts.files.object(PARAMS)?);
    if let Some(key) =
        ["quantization_args", "moe", "moe_args", "sliding_window"].iter().find(|key| !params[key].is_null())
    {
        let hint = "name the model in the layout of transformers";
        return Err(Problem::new(format!("{PARAMS}: `{key}` is not read"), hint).into());
    }
    // The vocabulary may be given as -1, and the width is simpler to measure than to derive.
    let rows = |name: &str| -> usize {
        parts
            .headers
            .iter()
            .filter_map(|header| header.tensors.get(name)?.shape.first())
            .fold(0, |a, b| a.saturating_add(*b))
    };
    let (base, is_scaled) = (params["rope_theta"].as_f64().unwrap_or(1e4), params["use_scaled_rope"] == true);
    // The file has no word of these. They are those of Llama 3.1, 3, Code Llama, 1 and 2.
    let positions = match base {
        _ if is_scaled => 131_072,
        500_000.0 => 8192,
        1e6 => 16_384,
        _ if params["norm_eps"] == 1e-6 => 2048,
        _ => 4096,
    };
    let is_small = [(2048, 16), (3072, 28)]
        .iter()
        .any(|(dim, layers)| params["dim"] == *dim && params["n_layers"] == *layers);
    let scaling = is_scaled.then(|| {
        json!({
            "rope_type": "llama3", "factor": params.get("rope_scale_factor").unwrap_or(&json!(if is_small { 32 } else { 8 })),
            "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192,
        })
    });
    let config = json!({
        "model_type": "llama", "hidden_size": params["dim"], "num_hidden_layers": params["n_layers"],
        "num_attention_heads": params["n_heads"], "num_key_value_heads": params["n_kv_heads"],
        "vocab_size": rows("output.weight"), "intermediate_size": rows("layers.0.feed_forward.w1.weight"),
        "rms_norm_eps": params.get("norm_eps").unwrap_or(&json!(1e-5)), "rope_theta": base, "rope_scaling": scaling,
        "max_position_embeddings": positions,
    });
    Ok(config.as_object().cloned().unwrap_or_default())
}

fn module(role: Role) -> String {
    let Role::Weight { layer, part } = role else {
        return match role {
            Role::Embedding => "tok_embeddings",
            Role::FinalNorm => "norm",
            _ => "output",
        }
        .into();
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

impl Form for Meta {
    fn take(&mut self, model: &Description, role: Role, place: &Place) -> Result<Shared, Flaw> {
        let name = format!("{}.{}", module(role.weight()), if role.is_bias() { "bias" } else { "weight" });
        let shares = self.0.iter_mut().map(|table| {
            float(table, &name, None).map(|stored| (Arc::new(stored.clone()) as Shared, stored.shape))
        });
        let whole = join(&name, shares.collect::<Result<_, _>>()?, &place.shape)?;
        let Role::Weight { part: Part::Query | Part::Key, .. } = role else { return Ok(whole) };
        // Meta turns neighbouring features together, where transformers pairs a head's halves.
        let (size, half) = (model.head_size, model.head_size / 2);
        let run = move |row: usize| (row - row % size + 2 * (row % half) + row % size / half, 1);
        Ok(Arc::new(Rearranged { whole, columns: model.hidden, run: Box::new(run) }))
    }

    fn finish(self: Box<Self>) -> Rest {
        let unused =
            self.0.into_iter().flat_map(Table::into_keys).filter(|name| !name.ends_with("rope.freqs"));
        Rest { unused: unused.collect(), ..Rest::default() }
    }
}
