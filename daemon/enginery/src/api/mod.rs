//! The admin API at `/api/v1`, which the CLI, the status page and other programs use.

pub(crate) mod actions;
mod handler;
pub(crate) mod openapi;
mod queries;
pub(crate) mod report;

use std::sync::Arc;

use axum::Router;
use axum::routing::{get, post};
use enginery_controller::metrics;
use enginery_controller::reconcile::Daemon;

pub use self::queries::{JobList, LogPage, OutlinedSpec, PinReply, SourceReply, SpecList};

pub fn router() -> Router<Arc<Daemon>> {
    Router::new()
        .route("/api/v1/jobs", get(queries::list_jobs))
        .route("/api/v1/jobs/{name}", get(queries::job_status))
        .route("/api/v1/jobs/{name}/logs", get(queries::job_logs))
        .route("/api/v1/jobs/{name}/report", get(report::job_report))
        .route("/api/v1/jobs/{name}/history", get(queries::job_history))
        .route("/api/v1/jobs/{name}/pin", get(queries::job_pin))
        .route("/api/v1/jobs/{name}/rebuild", post(actions::rebuild))
        .route("/api/v1/jobs/{name}/cancel", post(actions::cancel))
        .route("/api/v1/jobs/{name}/rollback", post(actions::rollback))
        .route("/api/v1/jobs/{name}/suspend", post(actions::suspend))
        .route("/api/v1/jobs/{name}/resume", post(actions::resume))
        .route("/api/v1/source", get(queries::source_status))
        .route("/api/v1/source/confirm", post(actions::confirm))
        .route("/api/v1/specs", get(queries::list_specs))
        .route("/api/v1/gc", post(actions::gc))
        .route("/metrics", get(metrics::scrape))
}
