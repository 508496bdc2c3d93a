//! A stand-in for the Hub on loopback, for the faults that the real one cannot be made to have.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::{Json, Router};
use enginery_model::digest;
use enginery_model::files::is_weights;
use futures_util::{StreamExt, stream};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest as hash};
use tokio_util::task::AbortOnDropHandle;

use super::uploads::{self, Uploads};
use super::web::RUNTIME;
use super::{Tiny, json};

pub type Files = BTreeMap<String, Vec<u8>>;

pub struct Hub {
    pub url: String,
    shared: Arc<Mutex<Contents>>,
    _server: AbortOnDropHandle<()>,
}

#[derive(Default)]
pub struct Contents {
    /// By repository and by branch or commit.
    revisions: BTreeMap<(String, String), Files>,
    /// Each meets one download of weights, in turn.
    pub faults: VecDeque<Fault>,
    /// Meets every request.
    pub outage: Option<Fault>,
    /// Files are gated, and this token has access.
    pub token: Option<String>,
    pub requests: Vec<Request>,
    pub uploads: Uploads,
}

impl Contents {
    pub(super) fn push(&mut self, repo: &str, branch: &str, files: Files) -> String {
        let commit = commit(&files);
        self.revisions.extend([branch, &commit].map(|at| ((repo.into(), at.into()), files.clone())));
        commit
    }

    pub fn files(&self, repo: &str) -> Files {
        self.revisions[&(repo.into(), "main".into())].clone()
    }
}

#[derive(Clone)]
pub enum Fault {
    /// Half of the bytes, then silence.
    Stall,
    FlipByte,
    IgnoreRange,
    /// With an HTML body.
    Status(u16, &'static [(&'static str, &'static str)]),
    /// To the same path, after this prefix.
    Redirect(String),
}

#[derive(Debug, Clone)]
pub struct Request {
    pub path: String,
    pub range: Option<String>,
    pub authorization: Option<String>,
    pub at: Instant,
}

impl Request {
    /// Of weights, and not just of their header.
    pub fn is_download(&self) -> bool {
        is_weights(self.path.rsplit('/').next().unwrap())
            && self.range.as_ref().is_none_or(|range| range.ends_with('-'))
    }
}

impl Hub {
    /// With this model as `acme/tiny`.
    pub fn with(model: &Tiny) -> Self {
        let shared = Arc::<Mutex<Contents>>::default();
        let listener = RUNTIME.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let router = Router::new().fallback(answer).with_state(shared.clone());
        let server = RUNTIME.spawn(async { axum::serve(listener, router).await.unwrap() });
        let hub = Self { url, shared, _server: AbortOnDropHandle::new(server) };
        hub.push("acme/tiny", "main", model.files());
        hub
    }

    /// Returns the commit.
    pub fn push(&self, repo: &str, branch: &str, files: Files) -> String {
        self.contents().push(repo, branch, files)
    }

    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        self.shared.lock().unwrap()
    }

    pub fn downloads(&self) -> Vec<Request> {
        self.contents().requests.iter().filter(|request| request.is_download()).cloned().collect()
    }
}

pub(super) fn commit(files: &Files) -> String {
    digest::of_bytes(&files.values().flatten().copied().collect::<Vec<_>>())[..40].into()
}

fn git_id(bytes: &[u8]) -> String {
    let blob = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
    hash(&SHA1_FOR_LEGACY_USE_ONLY, &blob).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn refusal(status: u16, headers: &[(&'static str, &'static str)]) -> Response {
    let page = format!("<html>{}</html>", "<p>Go away.</p>".repeat(100));
    (StatusCode::from_u16(status).unwrap(), AppendHeaders(headers.to_vec()), page).into_response()
}

async fn answer(
    State(shared): State<Arc<Mutex<Contents>>>,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let header = |name| headers.get(name).map(|value| value.to_str().unwrap().to_owned());
    let (range, authorization) = (header("range"), header("authorization"));
    let request = Request { path: uri.path().into(), range, authorization, at: Instant::now() };
    let mut hub = shared.lock().unwrap();
    hub.requests.push(request.clone());
    if !body.is_empty() {
        return uploads::answer(&mut hub, &format!("http://{}", header("host").unwrap()), &request, &body);
    }
    let fault = hub.outage.clone().or_else(|| request.is_download().then(|| hub.faults.pop_front())?);
    match &fault {
        Some(Fault::Status(status, headers)) => return refusal(*status, headers),
        Some(Fault::Redirect(prefix)) => {
            return (StatusCode::TEMPORARY_REDIRECT, [("location", format!("{prefix}{uri}"))])
                .into_response();
        }
        _ => {}
    }
    let path = uri.path().trim_start_matches("/moved").trim_start_matches("/api/models");
    let dataset = path.strip_prefix("/api/datasets").or(path.strip_prefix("/datasets"));
    let (kind, path) = dataset.map_or(("", path), |path| ("datasets/", path));
    let [_, owner, name, what, at, ref file @ ..] = path.split('/').collect::<Vec<_>>()[..] else {
        return refusal(404, &[]);
    };
    let repo = format!("{kind}{owner}/{name}");
    let Some(files) = hub.revisions.get(&(repo.clone(), at.into())) else {
        return match hub.revisions.keys().any(|(known, _)| *known == repo) {
            true => refusal(404, &[("x-error-code", "RevisionNotFound")]),
            false => refusal(401, &[("x-error-code", "RepoNotFound")]),
        };
    };
    let granted =
        hub.token.as_ref().is_none_or(|token| request.authorization == Some(format!("Bearer {token}")));
    match what {
        "revision" => Json(json!({ "sha": commit(files), "private": hub.uploads.private.contains(&repo) }))
            .into_response(),
        "tree" => {
            Json(files.iter().map(|(name, bytes)| listed(name, bytes)).collect::<Vec<_>>()).into_response()
        }
        _ if !granted => refusal(401, &[("x-error-code", "GatedRepo")]),
        _ => files
            .get(&file.join("/"))
            .map_or(refusal(404, &[]), |bytes| serve(bytes.clone(), request.range, fault)),
    }
}

fn listed(name: &str, bytes: &[u8]) -> serde_json::Value {
    let mut item = json!({ "type": "file", "path": name, "size": bytes.len(), "oid": git_id(bytes) });
    if is_weights(name) {
        item["lfs"] = json!({ "oid": digest::of_bytes(bytes), "size": bytes.len() });
    }
    item
}

fn serve(mut bytes: Vec<u8>, range: Option<String>, fault: Option<Fault>) -> Response {
    let size = bytes.len();
    if let Some(Fault::FlipByte) = fault {
        bytes[size - 3] ^= 1;
    }
    let mut response = Response::builder();
    if let Some(range) = range.filter(|_| !matches!(fault, Some(Fault::IgnoreRange))) {
        let (first, last) = range.trim_start_matches("bytes=").split_once('-').unwrap();
        let (first, last) = (first.parse().unwrap(), last.parse().unwrap_or(size - 1));
        response = response.status(206).header("content-range", format!("bytes {first}-{last}/{size}"));
        bytes = bytes[first..=last].to_vec();
    }
    let response = response.header("content-length", bytes.len());
    let body = match fault {
        Some(Fault::Stall) => {
            bytes.truncate(bytes.len() / 2);
            Body::from_stream(stream::iter([Ok::<_, Infallible>(bytes)]).chain(stream::pending()))
        }
        _ => bytes.into(),
    };
    response.body(body).unwrap()
}
