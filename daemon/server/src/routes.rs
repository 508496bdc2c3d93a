//! A replica's HTTP routes.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use enginery_base::http::{Rejection, with_fallbacks};

use crate::engine::Engine;
use crate::wire::{Health, ModelList, Tokens};
use crate::{anthropic, embeddings, openai, rerank};

/// The routes that need no engine: the probes and the list of models.
pub fn metadata_routes<S: Clone + Send + Sync + 'static>(models: Option<ModelList>) -> Router<S> {
    let models = models.unwrap_or_default();
    let list_models = Json(models.clone());
    let get_model = async move |Path(name): Path<String>| models.find(&name).map(Json);
    Router::new()
        .route("/healthz", get(Json(Health::OK)))
        .route("/readyz", get(Json(Health::OK)))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*model}", get(get_model))
}

pub fn engine_routes(engine: Arc<Engine>) -> Router {
    let router = metadata_routes(engine.models.clone())
        .route("/v1/chat/completions", post(openai::chat))
        .route("/v1/completions", post(openai::complete))
        .route("/v1/messages", post(anthropic::messages))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/v1/embeddings", post(embeddings::embed))
        .route("/v1/rerank", post(rerank::rerank))
        .route("/tokenize", post(tokenize));
    with_fallbacks(router.with_state(engine))
}

async fn tokenize(State(engine): State<Arc<Engine>>, body: Body) -> Result<Json<Tokens>, Rejection> {
    let tokens = engine
        .process_body(body, |engine, body| engine.tokenize(openai::request::parse_tokenize(body)?))
        .await?;
    Ok(Json(Tokens { count: tokens.len(), max_model_len: engine.load.sequence_length, tokens }))
}
