//! A replica of another runtime: it passes requests on to that runtime's own server.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use enginery_artifact::{LaunchSettings, engine};
use enginery_base::error::{Error, Result, root_cause};
use enginery_base::http::{Dialect, LineBuffer, Rejection, read_body};
use enginery_model::exact_json;
use enginery_targets::tools::{NodeGroup, VendorServer, VendorTool};
use futures_util::stream;
use serde_json::{Map, Value};

use crate::blocking::run_blocking;
use crate::headers::Arrival;
use crate::routes::metadata_routes;
use crate::supervised::ReplyStats;
use crate::vendor_chats::VendorChatChecker;
use crate::wire::ModelList;

/// Checks the engine and the tool's version, starts the vendor's server, and returns once that takes requests.
pub async fn start(
    folder: &Path,
    launch: &LaunchSettings,
    tool: Option<&VendorTool>,
    device_leases: &Path,
    nodes: Option<NodeGroup>,
) -> Result<Arc<VendorServer>> {
    let runtime = launch.placement.runtime;
    let owned_folder = folder.to_owned();
    let sha256 = launch.sha256.clone();
    let manifest =
        tokio::task::spawn_blocking(move || engine::verify(&owned_folder, Some(&sha256))).await??;
    let (Some(tool), Some(export)) = (tool, manifest.recipe.export) else {
        let hint = format!("name it under `tools.{runtime}` again, or run `enginery rebuild`");
        return Err(Error::stall(format!("the daemon's config has no tool for {runtime}"), hint));
    };
    let installed = tool.versions(runtime).await?;
    if let Some(gated) = export.tool.as_ref()
        && *gated != installed
    {
        let message = format!("the engine was gated on {gated}, but the tool is now {installed}");
        return Err(Error::stall(message, "run `enginery rebuild`"));
    }
    let hardware = launch.placement.hardware;
    let server = VendorServer::start(tool, &export, folder, hardware, device_leases, nodes, None).await?;
    Ok(Arc::new(server))
}

#[derive(Clone)]
struct ProxyState {
    server: Arc<VendorServer>,
    chats: Arc<VendorChatChecker>,
    models: Option<ModelList>,
}

pub(super) fn router(
    server: Arc<VendorServer>,
    chats: VendorChatChecker,
    models: Option<ModelList>,
) -> Router {
    let state = ProxyState { server, chats: Arc::new(chats), models: models.clone() };
    metadata_routes(models).fallback(post(forward)).with_state(state)
}

async fn forward(
    State(ProxyState { server, chats, models }): State<ProxyState>,
    uri: Uri,
    arrival: Arrival,
    body: Body,
) -> Result<Response, Rejection> {
    // A chat in these dialects is not checked for special tokens, so it must not reach the vendor's server.
    if matches!(Dialect::of_route(uri.path()), Dialect::Responses | Dialect::Ollama) {
        let message = format!("a model on another runtime does not answer {}", uri.path());
        return Err(Rejection::invalid(message)
            .param("model")
            .hint("use /v1/chat/completions or /v1/messages"));
    }
    let arrived = arrival.at_gateway.unwrap_or(arrival.at);
    let body = read_body(body).await?;
    let text = std::str::from_utf8(&body).map_err(|cause| Rejection::invalid(cause.to_string()))?;
    let mut request: Map<String, Value> = exact_json::parse(text)
        .and_then(serde_json::from_value)
        .map_err(|cause| Rejection::invalid(cause.to_string()))?;
    let requested_model = request.insert("model".into(), server.model.clone().into()).unwrap_or_default();
    if let Some(models) = models {
        models.find(requested_model.as_str().unwrap_or_default())?;
    }
    let route = uri.path().to_owned();
    let request = run_blocking(move || {
        chats.prepare(&route, &mut request)?;
        Ok(request)
    })
    .await?;
    let upstream = server.post(uri.path()).header(header::CONTENT_TYPE, "application/json");
    let reply = upstream.body(exact_json::to_string(&request.into())).send().await.map_err(|cause| {
        Rejection::new(
            StatusCode::BAD_GATEWAY,
            format!("the runtime's server failed: {}", root_cause(&cause.without_url())),
        )
        .hint("see `enginery logs`")
    })?;
    let mut reply_headers = HeaderMap::new();
    for name in [header::CONTENT_TYPE, header::RETRY_AFTER] {
        if let Some(value) = reply.headers().get(&name) {
            reply_headers.insert(name, value.clone());
        }
    }
    let status = reply.status();
    let relayed = RelayedReply {
        reply,
        pending: LineBuffer::default(),
        server_model_json: format!("\"{}\"", server.model),
        client_model_json: requested_model.to_string(),
        arrived,
        first_chunk: None,
        token_counts: None,
    };
    Ok((status, reply_headers, Body::from_stream(stream::try_unfold(relayed, RelayedReply::next)))
        .into_response())
}

/// Passes the server's reply on in whole lines, with the model's name as the client gave it. It reports the reply's
/// counts and times when it is dropped.
struct RelayedReply {
    reply: reqwest::Response,
    pending: LineBuffer,
    server_model_json: String,
    client_model_json: String,
    arrived: Instant,
    first_chunk: Option<Instant>,
    token_counts: Option<TokenCounts>,
}

#[derive(Clone, Copy)]
struct TokenCounts {
    prompt: usize,
    completion: usize,
}

impl RelayedReply {
    async fn next(mut self) -> reqwest::Result<Option<(String, Self)>> {
        let lines = match self.reply.chunk().await? {
            Some(chunk) => Some(self.pending.push_chunk(&chunk)),
            None => self.pending.take_remainder(),
        };
        let Some(lines) = lines else { return Ok(None) };
        self.first_chunk.get_or_insert_with(Instant::now);
        if let Some(counts) = lines.lines().rev().find_map(parse_token_counts) {
            self.token_counts = Some(counts);
        }
        Ok(Some((lines.replace(&self.server_model_json, &self.client_model_json), self)))
    }
}

/// Reads the usage from a line that has it. A stream has such a line only if the request asks for it.
fn parse_token_counts(line: &str) -> Option<TokenCounts> {
    if !line.contains("\"completion_tokens\"") {
        return None;
    }
    let body: Value = serde_json::from_str(line.trim_start_matches("data: ")).ok()?;
    let count = |key: &str| body["usage"][key].as_u64().map(|count| count as usize);
    Some(TokenCounts { prompt: count("prompt_tokens")?, completion: count("completion_tokens")? })
}

impl Drop for RelayedReply {
    fn drop(&mut self) {
        if let Some(counts) = self.token_counts
            && let Some(first_chunk) = self.first_chunk
        {
            let stats = ReplyStats {
                prompt_tokens: counts.prompt,
                completion_tokens: counts.completion,
                first_token_seconds: (first_chunk - self.arrived).as_secs_f64(),
                decode_seconds: first_chunk.elapsed().as_secs_f64(),
            };
            stats.publish();
        }
    }
}
