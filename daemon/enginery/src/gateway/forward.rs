//! Forwards a request to a replica, and its reply to the client.

use std::sync::Arc;
use std::time::Instant;

use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use enginery_base::error::root_cause;
use enginery_base::http::{Rejection, is_event_stream, is_json_lines, read_body};
use enginery_controller::reconcile::Daemon;
use enginery_controller::routes::RequestGuard;
use enginery_executor::supervisor::{Assignment, ReplicaPool};
use enginery_server::wire::without_latest_tag;
use enginery_server::{ADAPTER_HEADER, WAITED_HEADER};
use futures_util::TryStreamExt;
use serde::Deserialize;

use super::affinity::prefix_hash;
use super::delivery::{ReplicaGuard, deliver};
use super::events::relay_events;
use super::routing::{Destination, find_destination};

/// The one field of a request that the gateway reads. The replica checks all the others.
#[derive(Deserialize)]
struct ModelField {
    model: String,
}

/// Ollama's `/api/show` still takes its older key.
#[derive(Deserialize)]
struct NameField {
    name: String,
}

fn read_model(path: &str, body: &[u8]) -> serde_json::Result<String> {
    let model = serde_json::from_slice(body).map(|ModelField { model }| model);
    if model.is_err()
        && path == "/api/show"
        && let Ok(NameField { name }) = serde_json::from_slice(body)
    {
        return Ok(name);
    }
    model
}

struct ClientRequest<'a> {
    model: &'a str,
    path: &'a str,
    body: Bytes,
    arrived_at: Instant,
}

/// Keeps a replica running, and its job from counting as idle, until a reply has ended.
struct OpenRequest {
    daemon: Arc<Daemon>,
    pool: Arc<ReplicaPool>,
    assignment: Assignment,
    _visit: RequestGuard,
}

impl ReplicaGuard for OpenRequest {
    fn is_draining(&self) -> bool {
        let routes = self.daemon.routes.all();
        !routes.iter().any(|route| route.live_pool().is_some_and(|pool| Arc::ptr_eq(pool, &self.pool)))
    }
}

/// The handler of every route that a replica answers.
pub async fn forward(State(daemon): State<Arc<Daemon>>, uri: Uri, body: Body) -> Result<Response, Rejection> {
    let body = read_body(body).await?;
    let model = read_model(uri.path(), &body).map_err(|cause| {
        Rejection::invalid(format!("the body must be a JSON object that names a `model`: {cause}"))
            .param("model")
            .hint("GET /v1/models lists the names")
    })?;
    let model = if daemon.routes.find(&model).is_some() { &model } else { without_latest_tag(&model) };
    // Only the names of jobs become labels of a metric, since a client can make up any number of others.
    let job_name = daemon.routes.find(model).map(|found| found.route.name.clone());
    let request = ClientRequest { model, path: uri.path(), body, arrived_at: Instant::now() };
    let response = send_with_one_retry(&daemon, &request).await.into_response();
    if let Some(job_name) = job_name {
        daemon.metrics.count_request(&job_name, response.status());
    }
    Ok(response)
}

/// If a replica fails before its reply has begun, the client has seen nothing, so another replica can answer. Only one
/// more is tried, as the request itself may be what kills them.
async fn send_with_one_retry(
    daemon: &Arc<Daemon>,
    request: &ClientRequest<'_>,
) -> Result<Response, Rejection> {
    let mut failed_replica = None;
    loop {
        let Destination { pool, adapter_index, visit } =
            find_destination(daemon, request.model, failed_replica.as_ref()).await?;
        // With one replica there is no choice, so the body need not be parsed.
        let prefix = if pool.launch.serving.replicas > 1 { prefix_hash(&request.body) } else { 0 };
        let assignment = pool.assign(prefix, failed_replica.as_ref());
        let replica = assignment.replica.clone();
        let open_request = OpenRequest { daemon: daemon.clone(), pool, assignment, _visit: visit };
        match send(request, adapter_index, open_request).await {
            Ok(response) => return Ok(response),
            Err(_) if failed_replica.is_none() => failed_replica = Some(replica),
            Err(cause) => return Err(replica_failure(request.model, &cause)),
        }
    }
}

/// Sends the request to its assigned replica. Returns once the reply's headers have come; its body is streamed.
async fn send(
    request: &ClientRequest<'_>,
    adapter_index: Option<usize>,
    open_request: OpenRequest,
) -> reqwest::Result<Response> {
    let replica = &open_request.assignment.replica;
    let waited_micros = request.arrived_at.elapsed().as_micros() as u64;
    let mut upstream =
        replica.client.post(format!("{}{}", replica.url, request.path)).header(WAITED_HEADER, waited_micros);
    if let Some(index) = adapter_index {
        upstream = upstream.header(ADAPTER_HEADER, index);
    }
    let reply = upstream.body(request.body.clone()).send().await?;
    let status = reply.status();
    // Another release's pod has taken over the address. That counts as a failure of the replica that was meant.
    if status == StatusCode::MISDIRECTED_REQUEST {
        reply.error_for_status_ref()?;
    }

    let mut headers = reply.headers().clone();
    // These describe the connection to the replica, and not the one to the client.
    headers.remove(header::CONNECTION);
    headers.remove(header::TRANSFER_ENCODING);
    let model = request.model.to_owned();
    let chunks = reply.bytes_stream().map_err(move |cause| replica_failure(&model, &cause));
    let chunks = deliver(chunks, open_request);
    let body = if is_event_stream(&headers) || is_json_lines(&headers) {
        Body::from_stream(relay_events(chunks, request.path))
    } else {
        Body::from_stream(chunks.map_err(|failure| failure.body.error.message))
    };
    Ok((status, headers, body).into_response())
}

fn replica_failure(model: &str, cause: &reqwest::Error) -> Rejection {
    let message = format!("the replica of `{model}` failed: {}", root_cause(cause));
    Rejection::new(StatusCode::BAD_GATEWAY, message).hint("see `enginery logs`")
}
