//! The gateway: one port for all models. Each request goes to a replica of the release that it names.

mod affinity;
mod delivery;
mod events;
mod forward;
mod models;
mod routing;

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use enginery_base::http::Rejection;
use enginery_controller::reconcile::Daemon;
use enginery_controller::store::JobRows;
use enginery_server::ollama::models::Version;
use enginery_server::responses;
use enginery_server::wire::Health;

use self::forward::forward;

pub fn router() -> Router<Arc<Daemon>> {
    Router::new()
        .merge(responses::store::routes(post(forward)))
        .route("/health", get(Json(Health::OK)))
        .route("/healthz", get(Json(Health::OK)))
        .route("/readyz", get(readiness))
        .route("/v1/models", get(models::list_models))
        .route("/v1/models/{*model}", get(models::show_model))
        .route("/v1/chat/completions", post(forward))
        .route("/v1/completions", post(forward))
        .route("/v1/messages", post(forward))
        .route("/v1/messages/count_tokens", post(forward))
        .route("/v1/embeddings", post(forward))
        .route("/v1/rerank", post(forward))
        .route("/v2/rerank", post(forward))
        .route("/tokenize", post(forward))
        .route("/api/version", get(Json(Version::FOLLOWED)))
        .route("/api/tags", get(models::list_tags))
        .route("/api/ps", get(models::list_loaded_tags))
        .route("/api/show", post(forward))
        .route("/api/chat", post(forward))
        .route("/api/generate", post(forward))
        .route("/api/embed", post(forward))
        .route("/api/embeddings", post(forward))
}

/// The daemon is ready once any model is served, or if none is meant to be. One failing job must not take the others
/// out of a load balancer.
async fn readiness(State(daemon): State<Arc<Daemon>>) -> Result<Json<Health>, Rejection> {
    if daemon.routes.all().iter().any(|route| route.can_answer()) {
        return Ok(Json(Health::OK));
    }
    let jobs = daemon.store.all_job_rows().await?;
    let awaits_first_reading = jobs.is_empty() && !daemon.source.has_read();
    if awaits_first_reading || jobs.iter().any(is_meant_to_be_served) {
        return Err(Rejection::new(StatusCode::SERVICE_UNAVAILABLE, "no model is being served yet"));
    }
    Ok(Json(Health::OK))
}

fn is_meant_to_be_served(recorded: &JobRows) -> bool {
    // Nothing is known of a spec that has never been valid, and by default a job is served.
    if recorded.job.inputs.is_none() {
        return true;
    }
    let can_be_served =
        recorded.release.as_ref().is_none_or(|current| current.release.report.can_be_served());
    recorded.job.serve.is_some() && can_be_served
}
