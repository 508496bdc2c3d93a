//! `/api/embed`, and `/api/embeddings`, which came before it.

use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::IntoResponse;
use enginery_base::http::Rejection;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::ADVISORY_FIELDS;
use crate::embeddings::{Inputs, encode_inputs, vectors_for};
use crate::engine::Engine;
use crate::fields::Fields;

#[derive(Deserialize, JsonSchema)]
pub struct EmbedRequest {
    model: String,
    input: Inputs,
    /// Whether a text that is too long is cut, or else refused. Default: true.
    truncate: Option<bool>,
    /// This can only be the length of the model's vectors.
    dimensions: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub struct EmbedReply {
    model: String,
    /// Each vector has the length 1.
    embeddings: Vec<Vec<f32>>,
    /// This is in nanoseconds.
    total_duration: u64,
    prompt_eval_count: usize,
}

pub async fn embed(State(engine): State<Arc<Engine>>, body: Body) -> Result<impl IntoResponse, Rejection> {
    let arrived = Instant::now();
    let parse = |engine: Arc<Engine>, fields: &mut Fields| {
        fields.discard(ADVISORY_FIELDS);
        let request: EmbedRequest = fields.take_all(&["model", "input"])?;
        let max_tokens =
            if request.truncate == Some(false) { usize::MAX } else { engine.load.sequence_length };
        let texts = encode_inputs(&engine, &request.model, &request.input, max_tokens)?;
        Ok((request, texts))
    };
    let (ignored, (request, texts)) = engine.process_body(body, parse).await?;
    let prompt_eval_count = texts.iter().map(Vec::len).sum();
    let mut embeddings = vectors_for(&engine, texts, request.dimensions, arrived).await?;
    for vector in &mut embeddings {
        normalize(vector);
    }
    let total_duration = arrived.elapsed().as_nanos() as u64;
    Ok((ignored, Json(EmbedReply { model: request.model, embeddings, total_duration, prompt_eval_count })))
}

/// Unlike [`embed`], this leaves the vector as the model gives it, and cuts a text only with `serve.truncate`.
pub async fn embed_one(
    State(engine): State<Arc<Engine>>,
    body: Body,
) -> Result<impl IntoResponse, Rejection> {
    let arrived = Instant::now();
    let parse = |engine: Arc<Engine>, fields: &mut Fields| {
        fields.discard(ADVISORY_FIELDS);
        let model: String = fields.take_required("model")?;
        let input = Inputs::Text(fields.take_required("prompt")?);
        encode_inputs(&engine, &model, &input, engine.max_input_tokens())
    };
    let (ignored, texts) = engine.process_body(body, parse).await?;
    let vectors = vectors_for(&engine, texts, None, arrived).await?;
    Ok((ignored, Json(json!({ "embedding": vectors[0] }))))
}

fn normalize(vector: &mut [f32]) {
    let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
    for value in vector {
        *value /= length;
    }
}
