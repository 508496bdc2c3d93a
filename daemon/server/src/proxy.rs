//! A replica of another runtime: it passes requests on to that runtime's own server.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use enginery_artifact::{Launch, engine};
use enginery_base::error::{Error, Result, root_cause};
use enginery_base::http::{Lines, Rejection, read_body};
use enginery_model::exact_json;
use enginery_targets::tools::{Nodes, Server, Tool};
use futures_util::stream;
use serde_json::{Map, Value};

use crate::supervised::Served;
use crate::wire::Models;
use crate::{READERS, VendorChats, WAITED};

/// Returns once the server takes requests.
pub async fn start(
    folder: &Path,
    launch: &Launch,
    tool: Option<&Tool>,
    seats: &Path,
    nodes: Option<Nodes>,
) -> Result<Arc<Server>> {
    let (runtime, checked, sha256) = (launch.placement.runtime, folder.to_owned(), launch.sha256.clone());
    let manifest = tokio::task::spawn_blocking(move || engine::verify(&checked, Some(&sha256))).await??;
    let (Some(tool), Some(export)) = (tool, manifest.recipe.export) else {
        let hint = format!("name it under `tools.{runtime}` again, or run `enginery rebuild`");
        return Err(Error::stall(format!("the daemon's config has no tool for {runtime}"), hint));
    };
    let found = tool.versions(runtime).await?;
    if let Some(gated) = export.tool.as_ref().filter(|gated| **gated != found) {
        let message = format!("the engine was gated on {gated}, but the tool is now {found}");
        return Err(Error::stall(message, "run `enginery rebuild`"));
    }
    Ok(Arc::new(
        Server::start(tool, (&export, folder), (launch.placement.hardware, seats), nodes, None).await?,
    ))
}

#[derive(Clone)]
struct Vendor {
    server: Arc<Server>,
    chats: Arc<VendorChats>,
    models: Option<Models>,
}

pub(super) fn router(server: Arc<Server>, chats: VendorChats, models: Option<Models>) -> Router {
    let vendor = Vendor { server, chats: Arc::new(chats), models: models.clone() };
    crate::overview(models).fallback(post(forward)).with_state(vendor)
}

async fn forward(
    State(Vendor { server, chats, models }): State<Vendor>,
    uri: Uri,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Rejection> {
    let waited =
        headers.get(WAITED).and_then(|value| value.to_str().ok()?.parse().ok()).map(Duration::from_micros);
    let arrived = Instant::now().checked_sub(waited.unwrap_or_default()).unwrap_or_else(Instant::now);
    let body = read_body(body).await?;
    let text = std::str::from_utf8(&body).map_err(|cause| Rejection::invalid(cause.to_string()))?;
    let mut request: Map<String, Value> = exact_json::parse(text)
        .and_then(serde_json::from_value)
        .map_err(|cause| Rejection::invalid(cause.to_string()))?;
    let asked = request.insert("model".into(), server.model.clone().into()).unwrap_or_default();
    models.map(|models| models.named(asked.as_str().unwrap_or_default())).transpose()?;
    let (route, turn) = (uri.path().to_owned(), READERS.acquire().await);
    let prepared = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        chats.prepare(&route, &mut request).map(|()| request)
    });
    let request = prepared.await.map_err(Error::from)??;
    let passed_on = server.post(uri.path()).header(header::CONTENT_TYPE, "application/json");
    let reply = passed_on.body(exact_json::to_string(&request.into())).send().await.map_err(|cause| {
        Rejection::new(
            StatusCode::BAD_GATEWAY,
            format!("the runtime's server failed: {}", root_cause(&cause.without_url())),
        )
        .hint("see `enginery logs`")
    })?;
    let mut head = HeaderMap::new();
    for name in [header::CONTENT_TYPE, header::RETRY_AFTER] {
        head.extend(reply.headers().get(&name).cloned().map(|value| (name, value)));
    }
    let (status, names) = (reply.status(), (format!("\"{}\"", server.model), asked.to_string()));
    let relay = Relay { reply, pending: Lines::default(), names, arrived, first: None, usage: None };
    Ok((status, head, Body::from_stream(stream::try_unfold(relay, Relay::next))).into_response())
}

/// Passes whole lines on, with the model's name as the client gave it.
struct Relay {
    reply: reqwest::Response,
    pending: Lines,
    /// As JSON: the server's, and the client's.
    names: (String, String),
    arrived: Instant,
    first: Option<Instant>,
    usage: Option<(usize, usize)>,
}

impl Relay {
    async fn next(mut self) -> reqwest::Result<Option<(String, Self)>> {
        let lines = self.reply.chunk().await?.map(|part| self.pending.complete(&part));
        let Some(lines) = lines.or_else(|| self.pending.rest()) else { return Ok(None) };
        self.first.get_or_insert_with(Instant::now);
        self.usage = lines.lines().filter_map(usage).next_back().or(self.usage);
        Ok(Some((lines.replace(&self.names.0, &self.names.1), self)))
    }
}

/// A stream has one only if the request asks for it.
fn usage(line: &str) -> Option<(usize, usize)> {
    let line =
        Some(line.trim_start_matches("data: ")).filter(|line| line.contains("\"completion_tokens\""))?;
    let all: Value = serde_json::from_str(line).ok()?;
    let count = |key: &str| all["usage"][key].as_u64().map(|count| count as usize);
    count("prompt_tokens").zip(count("completion_tokens"))
}

impl Drop for Relay {
    fn drop(&mut self) {
        if let Some(((prompt_tokens, completion_tokens), first)) = self.usage.zip(self.first) {
            Served::tell(Served {
                prompt_tokens,
                completion_tokens,
                first_token_seconds: (first - self.arrived).as_secs_f64(),
                decode_seconds: first.elapsed().as_secs_f64(),
            });
        }
    }
}
