//! A replica's HTTP routes.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use enginery_base::http::{Rejection, with_fallbacks};

use crate::engine::Engine;
use crate::fields::Fields;
use crate::ollama::models::{Tags, Version};
use crate::wire::{Health, ModelList, Tokens};
use crate::{anthropic, embeddings, ollama, openai, rerank, responses};

/// The routes that need no engine: the probes and the list of models.
pub fn metadata_routes<S: Clone + Send + Sync + 'static>(models: Option<ModelList>) -> Router<S> {
    let models = models.unwrap_or_default();
    let list_models = Json(models.clone());
    let all_tags = Json(Tags::all(&models));
    let loaded_tags = Json(Tags::loaded(&models));
    let get_model = async move |Path(name): Path<String>| models.find(&name).map(Json);
    Router::new()
        .route("/health", get(Json(Health::OK)))
        .route("/healthz", get(Json(Health::OK)))
        .route("/readyz", get(Json(Health::OK)))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*model}", get(get_model))
        .route("/api/version", get(Json(Version::FOLLOWED)))
        .route("/api/tags", get(all_tags))
        .route("/api/ps", get(loaded_tags))
}

pub fn engine_routes(engine: Arc<Engine>) -> Router {
    let responses = if engine.is_behind_gateway() {
        Router::new().route("/v1/responses", post(responses::create))
    } else {
        responses::store::routes(post(responses::create))
    };
    let router = metadata_routes(engine.models.clone())
        .merge(responses)
        .route("/v1/chat/completions", post(openai::chat))
        .route("/v1/completions", post(openai::complete))
        .route("/v1/messages", post(anthropic::messages))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/v1/embeddings", post(embeddings::embed))
        .route("/v1/rerank", post(rerank::rerank))
        .route("/v2/rerank", post(rerank::rerank))
        .route("/api/chat", post(ollama::chat))
        .route("/api/generate", post(ollama::generate))
        .route("/api/embed", post(ollama::embed))
        .route("/api/embeddings", post(ollama::embed_one))
        .route("/api/show", post(ollama::models::show))
        .route("/tokenize", post(tokenize));
    with_fallbacks(router.with_state(engine))
}

async fn tokenize(State(engine): State<Arc<Engine>>, body: Body) -> Result<impl IntoResponse, Rejection> {
    let work =
        |engine: Arc<Engine>, fields: &mut Fields| engine.tokenize(openai::request::parse_tokenize(fields)?);
    let (ignored, tokens) = engine.process_body(body, work).await?;
    Ok((ignored, Json(Tokens { count: tokens.len(), max_model_len: engine.load.sequence_length, tokens })))
}
