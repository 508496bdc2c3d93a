//! One port for all models: each request goes to the replica of the release that it names.

mod delivery;
mod events;
mod opening;

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::extract::{Path, State};
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use enginery_base::error::root_cause;
use enginery_base::http::{Rejection, is_event_stream, read_body};
use enginery_controller::reconcile::Daemon;
use enginery_controller::routes::Visit;
use enginery_controller::store::Recorded;
use enginery_executor::supervisor::{Pool, Replica, Seat};
use enginery_server::wire::{Health, Model, Models};
use enginery_server::{ADAPTER, WAITED};
use futures_util::TryStreamExt;
use serde::Deserialize;

use self::delivery::{Hold, deliver};

/// How long a request waits for a replica that is starting.
const START_PATIENCE: Duration = Duration::from_secs(120);

pub fn router() -> Router<Arc<Daemon>> {
    Router::new()
        .route("/healthz", get(Json(Health::OK)))
        .route("/readyz", get(ready))
        .route(
            "/v1/models",
            get(async |State(daemon): State<Arc<Daemon>>| Json(Models::new(models(&daemon)))),
        )
        .route("/v1/models/{*model}", get(model))
        .route("/v1/chat/completions", post(forward))
        .route("/v1/completions", post(forward))
        .route("/v1/messages", post(forward))
        .route("/v1/messages/count_tokens", post(forward))
        .route("/v1/embeddings", post(forward))
        .route("/tokenize", post(forward))
}

/// One failing job must not take the others out of a load balancer.
async fn ready(State(daemon): State<Arc<Daemon>>) -> Result<Json<Health>, Rejection> {
    if !daemon.routes.all().iter().any(|route| route.answers()) {
        let jobs = daemon.store.all_recorded().await?;
        let wanted = jobs.iter().any(|Recorded { job, release, .. }| {
            let can_be = release.as_ref().is_none_or(|(release, _)| release.report.can_be_served());
            (job.serve.is_some() && can_be) || job.inputs.is_none()
        });
        if wanted || (jobs.is_empty() && !daemon.reading.has_read()) {
            return Err(Rejection::new(StatusCode::SERVICE_UNAVAILABLE, "no model is being served yet"));
        }
    }
    Ok(Json(Health::OK))
}

fn models(daemon: &Daemon) -> Vec<Model> {
    let routes = daemon.routes.all();
    let names = routes.iter().flat_map(|route| {
        let adapters = route.release.report.attached.adapters.keys();
        let adapted = adapters.flat_map(|own| [format!("{}:{own}", route.name), own.clone()]);
        [&route.name].into_iter().chain(route.aliases()).cloned().chain(adapted)
    });
    let model = |name: String| {
        let (route, adapter) = daemon.routes.find(&name)?;
        let report = &route.release.report;
        let mut model = Model::new(&name, &route.name, &report.engine, report.load, Some(&report.created_at));
        model.adapter = adapter.and_then(|index| report.attached.adapters.keys().nth(index).cloned());
        Some(model)
    };
    names.collect::<std::collections::BTreeSet<_>>().into_iter().filter_map(model).collect()
}

async fn model(
    State(daemon): State<Arc<Daemon>>,
    Path(name): Path<String>,
) -> Result<Json<Model>, Rejection> {
    Models::new(models(&daemon)).named(&name).map(Json)
}

async fn forward(State(daemon): State<Arc<Daemon>>, uri: Uri, body: Body) -> Result<Response, Rejection> {
    #[derive(Deserialize)]
    struct Named {
        model: String,
    }
    let body = read_body(body).await?;
    let Named { model } = serde_json::from_slice(&body).map_err(|cause| {
        Rejection::invalid(format!("the body must be a JSON object that names a `model`: {cause}"))
            .param("model")
            .hint("GET /v1/models lists the names")
    })?;
    // Only the names of jobs become labels: a client can make up any number of others.
    let job = daemon.routes.find(&model).map(|(route, _)| route.name.clone());
    let response = relay(&daemon, &model, uri.path(), body).await.into_response();
    job.inspect(|job| daemon.metrics.request(job, response.status()));
    Ok(response)
}

async fn relay(daemon: &Arc<Daemon>, model: &str, path: &str, body: Bytes) -> Result<Response, Rejection> {
    let (arrived, mut dead) = (Instant::now(), None);
    loop {
        let (pool, adapter, visit) =
            tokio::time::timeout(START_PATIENCE, pool_of(daemon, model, dead.as_ref())).await.map_err(
                |_| Rejection::new(StatusCode::SERVICE_UNAVAILABLE, format!("`{model}` is still starting")),
            )??;
        let opening = if pool.launch.serving.replicas > 1 { opening::digest(&body) } else { 0 };
        let seat = pool.seat(opening, dead.as_ref());
        let replica = seat.replica.clone();
        let held = Held { daemon: daemon.clone(), pool, seat, _visit: visit };
        match ask(held, (model, adapter), path, body.clone(), arrived).await {
            Ok(response) => return Ok(response),
            // The client has seen nothing yet, so the next replica can answer. Only one tries:
            // the request itself may be what kills them.
            Err(_) if dead.is_none() => dead = Some(replica),
            Err(cause) => return Err(died(model, &cause)),
        }
    }
}

fn died(model: &str, cause: &reqwest::Error) -> Rejection {
    let message = format!("the replica of `{model}` failed: {}", root_cause(cause));
    Rejection::new(StatusCode::BAD_GATEWAY, message).hint("see `enginery logs`")
}

async fn pool_of(
    daemon: &Arc<Daemon>,
    model: &str,
    dead: Option<&Arc<Replica>>,
) -> Result<(Arc<Pool>, Option<usize>, Visit), Rejection> {
    let mut changes = daemon.routes.changes();
    // A replica that failed a request is about to be reported dead; if not, it gets another try.
    if dead.is_some_and(|dead| dead.death().is_none()) {
        let _ = tokio::time::timeout(Duration::from_secs(1), changes.changed()).await;
    }
    let mut _waiting = None;
    loop {
        let Some((route, adapter)) = daemon.routes.find(model) else {
            return Err(unserved(daemon, model).await?);
        };
        // A job that is not served keeps its name from adapters too.
        if adapter.is_some() && !model.contains(':') && job_named(daemon, model).await?.is_some() {
            return Err(unserved(daemon, model).await?);
        }
        let visit = route.demand.visit();
        if let Some(pool) = route.live() {
            return Ok((pool.clone(), adapter, visit.run()));
        }
        if let Some(error) = &route.failure {
            return Err(Rejection::from(error.clone()).status(StatusCode::SERVICE_UNAVAILABLE));
        }
        _waiting = Some(visit);
        if route.rests {
            daemon.wake(route.job);
        }
        // The sender lives as long as the daemon.
        let _ = changes.changed().await;
    }
}

async fn job_named(daemon: &Daemon, model: &str) -> Result<Option<String>, Rejection> {
    let mut known = daemon.store.known().await?.into_iter();
    Ok(known
        .find(|job| job.name == model || job.aliases.iter().any(|alias| alias == model))
        .map(|job| job.name))
}

async fn unserved(daemon: &Daemon, model: &str) -> Result<Rejection, Rejection> {
    let base = model.rsplit_once(':').map(|(job, _)| job).filter(|job| daemon.routes.find(job).is_none());
    let job = job_named(daemon, model).await?.or(job_named(daemon, base.unwrap_or(model)).await?);
    let jobs = daemon.store.jobs().await?;
    let Some(&id) = job.and_then(|name| jobs.get(&name)) else {
        let names: Vec<String> = models(daemon).into_iter().map(|model| model.id).collect();
        return Ok(Rejection::unknown("model", model, &names).param("model"));
    };
    let (job, status) = (daemon.store.recorded(id).await?.job, daemon.status(id).await?);
    let (phase, is_exported) = (status.phase, status.phase.is_final() && !status.left.is_empty());
    Ok(if job.inputs.is_some() && job.serve.is_none() {
        Rejection::new(StatusCode::NOT_FOUND, format!("the job `{model}` is not served"))
            .code("model_not_found")
            .hint("remove `serve: false` from its spec")
    } else if is_exported {
        Rejection::new(
            StatusCode::NOT_FOUND,
            format!("the job `{model}` is exported for a runtime that has no server here"),
        )
        .code("model_not_found")
        .hint(format!("`enginery status {}` says what is left to run", job.name))
    } else {
        Rejection::new(
            StatusCode::SERVICE_UNAVAILABLE,
            format!("`{model}` is not served yet: its job is {phase}"),
        )
        .hint(format!("see `enginery status {0}`, or wait with `enginery wait {0}`", job.name))
    })
}

/// Keeps a replica running, and its job from counting as idle.
struct Held {
    daemon: Arc<Daemon>,
    pool: Arc<Pool>,
    seat: Seat,
    _visit: Visit,
}

impl Hold for Held {
    fn is_draining(&self) -> bool {
        let routes = self.daemon.routes.all();
        !routes.iter().any(|route| route.live().is_some_and(|pool| Arc::ptr_eq(pool, &self.pool)))
    }
}

async fn ask(
    held: Held,
    (model, adapter): (&str, Option<usize>),
    path: &str,
    body: Bytes,
    arrived: Instant,
) -> reqwest::Result<Response> {
    let Replica { client, url, .. } = &*held.seat.replica;
    let request = client.post(format!("{url}{path}")).header(WAITED, arrived.elapsed().as_micros() as u64);
    let request = adapter.into_iter().fold(request, |request, index| request.header(ADAPTER, index));
    let reply = request.body(body).send().await?;
    if reply.status() == StatusCode::MISDIRECTED_REQUEST {
        reply.error_for_status_ref()?;
    }
    let (status, mut headers) = (reply.status(), reply.headers().clone());
    for hop in [header::CONNECTION, header::TRANSFER_ENCODING] {
        headers.remove(hop);
    }
    let model = model.to_owned();
    let parts = deliver(reply.bytes_stream().map_err(move |cause| died(&model, &cause)), held);
    let body = if is_event_stream(&headers) {
        Body::from_stream(events::relayed(parts, path))
    } else {
        Body::from_stream(parts.map_err(|failure| failure.body.error.message))
    };
    Ok((status, headers, body).into_response())
}
