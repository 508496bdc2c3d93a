//! Ollama's routes that describe the server and its models.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::IntoResponse;
use enginery_base::http::Rejection;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

use crate::engine::Engine;
use crate::fields::{Fields, invalid_field};
use crate::wire::{ModelCard, ModelList};

#[derive(Clone, Serialize, JsonSchema)]
pub struct Version {
    version: &'static str,
}

impl Version {
    /// Clients choose their features by this, so it is the version of Ollama whose API is followed, and not our own.
    pub const FOLLOWED: Self = Self { version: "0.14.0" };
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct Tags {
    models: Vec<Tag>,
}

#[derive(Clone, Serialize, JsonSchema)]
struct Tag {
    name: String,
    model: String,
    modified_at: String,
    /// The size of the weights, or at `/api/ps` the plan's estimate of the replicas' memory.
    size: u64,
    /// The SHA-256 of the weights.
    digest: String,
    details: Details,
    context_length: usize,
}

#[derive(Clone, Serialize, JsonSchema)]
struct Details {
    format: &'static str,
    /// Only `/api/show` knows this.
    family: String,
    parameter_size: String,
    quantization_level: String,
}

impl Details {
    fn new(family: &str, parameters: u64, weights_type: &str) -> Self {
        let parameter_size = match parameters {
            1_000_000_000.. => format!("{:.1}B", parameters as f64 / 1e9),
            _ => format!("{:.0}M", parameters as f64 / 1e6),
        };
        let quantization_level = weights_type.to_uppercase();
        Self { format: "gguf", family: family.into(), parameter_size, quantization_level }
    }
}

impl Tag {
    fn new(card: &ModelCard, size: u64) -> Self {
        Self {
            name: card.id.clone(),
            model: card.id.clone(),
            modified_at: card.created_at.clone(),
            size,
            digest: card.facts.sha256.clone(),
            details: Details::new("", card.facts.parameters, &card.facts.weights_type),
            context_length: card.max_model_len,
        }
    }
}

impl Tags {
    /// The body of `/api/tags`.
    pub fn all(models: &ModelList) -> Self {
        Self { models: models.data.iter().map(|card| Tag::new(card, card.facts.bytes)).collect() }
    }

    /// The body of `/api/ps`. It names each loaded job once.
    pub fn loaded(models: &ModelList) -> Self {
        let cards = models.data.iter().filter(|card| card.id == card.root && !card.facts.is_unloaded);
        Self { models: cards.map(|card| Tag::new(card, card.facts.memory_bytes)).collect() }
    }
}

pub(crate) async fn show(
    State(engine): State<Arc<Engine>>,
    body: Body,
) -> Result<impl IntoResponse, Rejection> {
    let describe = |engine: Arc<Engine>, fields: &mut Fields| {
        // Ollama still takes its older key here.
        let name = fields.take_optional::<String>("name")?;
        let model = fields.take_optional("model")?.or(name);
        engine.resolve_model_name(&model.ok_or_else(|| invalid_field("model", "is missing"))?)?;
        let summary = &engine.contents.summary;
        let family = &summary.family;
        Ok(json!({
            "template": engine.text.template.as_ref().map(|template| &template.source),
            "system": engine.prompt_builder.default_system(),
            "details": Details::new(family, summary.parameters, &engine.contents.precision.weights),
            "model_info": {
                "general.architecture": family,
                "general.parameter_count": summary.parameters,
                format!("{family}.context_length"): engine.load.sequence_length,
                format!("{family}.embedding_length"): summary.hidden,
            },
            "capabilities": capabilities(&engine),
        }))
    };
    let (ignored, description) = engine.process_body(body, describe).await?;
    Ok((ignored, Json(description)))
}

fn capabilities(engine: &Engine) -> Vec<&'static str> {
    let mut capabilities = Vec::new();
    if engine.embedding_service().is_ok() {
        capabilities.push("embedding");
    }
    if engine.generation_server().is_err() {
        return capabilities;
    }
    capabilities.push("completion");
    if let Some(format) = engine.text.format() {
        capabilities.push("tools");
        if format.capabilities().reasoning {
            capabilities.push("thinking");
        }
    }
    if engine.prompt_builder.infill_format().is_some() {
        capabilities.push("insert");
    }
    capabilities
}
