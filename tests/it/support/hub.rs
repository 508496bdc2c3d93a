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

use super::uploads::{self, Uploads, WRITER};
use super::web::RUNTIME;
use super::xet::{XET_TOKEN, XetServer};
use super::{Tiny, Value, json};

/// The contents of a revision's files, by name.
pub type Files = BTreeMap<String, Vec<u8>>;

pub struct Hub {
    pub url: String,
    contents: Arc<Mutex<Contents>>,
    _server: AbortOnDropHandle<()>,
}

/// What the Hub stores, the faults that a test has set, and the requests that have come.
#[derive(Default)]
pub struct Contents {
    /// The key is a repository with a branch or a commit.
    revisions: BTreeMap<(String, String), Files>,
    /// Each download of weights takes the next of these faults.
    pub faults: VecDeque<Fault>,
    /// This fault applies to every request that reads.
    pub outage: Option<Fault>,
    /// If this is set, all files are gated, and only this token has access.
    pub token: Option<String>,
    pub requests: Vec<Request>,
    pub uploads: Uploads,
    pub(super) xet: Option<Arc<XetServer>>,
    /// Whether new large files are committed by their Xet hash, and Git LFS is refused.
    pub(super) is_xet_only: bool,
    /// The Xet hash of each Xet-only file, by its SHA-256.
    pub(super) xet_hashes: BTreeMap<String, String>,
    /// The Hub issues no Xet tokens, like a mirror that passes on only listings and plain downloads.
    pub withholds_xet_tokens: bool,
    /// Xet tokens are issued as expired, so that a client has to renew them during a transfer.
    pub expires_xet_tokens: bool,
    /// If this is set, a listing has one file a page after an empty first page, and its links name this host.
    pub page_link_host: Option<String>,
    /// The replies to paths that contain this text never end.
    pub endless_route: Option<&'static str>,
}

impl Contents {
    /// Returns the commit.
    pub(super) fn push(&mut self, repo: &str, branch: &str, files: Files) -> String {
        let commit = commit_id(&files);
        self.revisions.insert((repo.into(), branch.into()), files.clone());
        self.revisions.insert((repo.into(), commit.clone()), files);
        commit
    }

    /// The files of the branch `main`.
    pub fn files(&self, repo: &str) -> Files {
        self.revisions[&(repo.into(), "main".into())].clone()
    }

    fn take_fault(&mut self, request: &Request) -> Option<Fault> {
        if self.outage.is_some() {
            self.outage.clone()
        } else if request.is_download() {
            self.faults.pop_front()
        } else {
            None
        }
    }

    fn list_entry(&self, name: &str, content: &[u8]) -> Value {
        let mut entry =
            json!({ "type": "file", "path": name, "size": content.len(), "oid": git_blob_id(content) });
        let sha256 = digest::of_bytes(content);
        if let Some(xet_hash) = self.xet_hashes.get(&sha256) {
            // Git holds only a pointer to the file, and `oid` is the pointer's id.
            entry["oid"] = git_blob_id(xet_hash.as_bytes()).into();
            entry["xetHash"] = xet_hash.as_str().into();
        } else if is_weights(name) {
            entry["lfs"] = json!({ "oid": sha256, "size": content.len() });
        }
        entry
    }

    fn listing(&self, files: &Files, request: &Request) -> Response {
        let entries: Vec<Value> =
            files.iter().map(|(name, content)| self.list_entry(name, content)).collect();
        let Some(host) = &self.page_link_host else { return Json(entries).into_response() };
        let page_number =
            request.query.split_once("cursor=").map_or(0, |(_, number)| number.parse().unwrap());
        let page = if page_number == 0 { json!([]) } else { json!([entries[page_number - 1]]) };
        if page_number == entries.len() {
            return Json(page).into_response();
        }
        let link =
            format!("<{host}{}?recursive=true&cursor={}>; rel=\"next\"", request.path, page_number + 1);
        ([("link", link)], Json(page)).into_response()
    }

    fn xet_token_reply(&self) -> Response {
        match &self.xet {
            Some(xet) if !self.withholds_xet_tokens => {
                let expiry = if self.expires_xet_tokens { 1 } else { u32::MAX };
                Json(json!({ "casUrl": xet.url, "accessToken": XET_TOKEN, "exp": expiry })).into_response()
            }
            _ => refusal(404, &[]),
        }
    }
}

#[derive(Clone)]
pub enum Fault {
    /// Sends half of the bytes, and then nothing more.
    Stall,
    FlipByte,
    /// Answers a ranged request with the whole file.
    IgnoreRange,
    /// Answers with this status, these headers and an HTML page.
    Status(u16, &'static [(&'static str, &'static str)]),
    /// Redirects to this prefix, followed by the request's path.
    Redirect(String),
}

#[derive(Debug, Clone)]
pub struct Request {
    pub path: String,
    query: String,
    pub range: Option<String>,
    pub authorization: Option<String>,
    pub received_at: Instant,
}

impl Request {
    /// Whether it asks for a weights file up to its end, and not only for the header.
    pub fn is_download(&self) -> bool {
        let file_name = self.path.rsplit('/').next().unwrap();
        is_weights(file_name) && self.range.as_ref().is_none_or(|range| range.ends_with('-'))
    }

    pub(super) fn has_token(&self, token: &str) -> bool {
        self.authorization == Some(format!("Bearer {token}"))
    }
}

impl Hub {
    /// Starts a Hub that has this model as `acme/tiny`.
    pub fn with(model: &Tiny) -> Self {
        let contents = Arc::<Mutex<Contents>>::default();
        let listener = RUNTIME.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let router = Router::new().fallback(handle_request).with_state(contents.clone());
        let server = RUNTIME.spawn(async { axum::serve(listener, router).await.unwrap() });
        let hub = Self { url, contents, _server: AbortOnDropHandle::new(server) };
        hub.push("acme/tiny", "main", model.files());
        hub
    }

    /// Lets clients send LFS files over Xet, as huggingface.co does.
    pub fn offer_xet(&self) -> Arc<XetServer> {
        let xet = Arc::new(XetServer::start());
        self.contents().xet = Some(xet.clone());
        xet
    }

    /// Makes the weights of `acme/tiny`, and all large files that are uploaded from now on, Xet-only.
    pub fn make_xet_only(&self) -> Arc<XetServer> {
        let xet = self.offer_xet();
        let mut contents = self.contents();
        for (name, content) in contents.files("acme/tiny") {
            if is_weights(&name) {
                contents.xet_hashes.insert(digest::of_bytes(&content), xet.store(&content));
            }
        }
        contents.is_xet_only = true;
        xet
    }

    /// Sets the files of a branch, and returns the commit.
    pub fn push(&self, repo: &str, branch: &str, files: Files) -> String {
        self.contents().push(repo, branch, files)
    }

    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap()
    }

    /// The downloads of weights over plain HTTP so far.
    pub fn downloads(&self) -> Vec<Request> {
        self.contents().requests.iter().filter(|request| request.is_download()).cloned().collect()
    }
}

pub(super) fn commit_id(files: &Files) -> String {
    let all_bytes: Vec<u8> = files.values().flatten().copied().collect();
    digest::of_bytes(&all_bytes)[..40].into()
}

fn git_blob_id(content: &[u8]) -> String {
    let blob = [format!("blob {}\0", content.len()).as_bytes(), content].concat();
    hex::encode(hash(&SHA1_FOR_LEGACY_USE_ONLY, &blob))
}

fn refusal(status: u16, headers: &[(&'static str, &'static str)]) -> Response {
    let page = format!("<html>{}</html>", "<p>Go away.</p>".repeat(100));
    (StatusCode::from_u16(status).unwrap(), AppendHeaders(headers.to_vec()), page).into_response()
}

async fn handle_request(
    State(contents): State<Arc<Mutex<Contents>>>,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let header = |name| headers.get(name).map(|value| value.to_str().unwrap().to_owned());
    let request = Request {
        path: uri.path().into(),
        query: uri.query().unwrap_or_default().into(),
        range: header("range"),
        authorization: header("authorization"),
        received_at: Instant::now(),
    };
    let mut contents = contents.lock().unwrap();
    contents.requests.push(request.clone());
    if contents.endless_route.is_some_and(|route| request.path.contains(route)) {
        let spaces = Bytes::from(vec![b' '; 1 << 20]);
        return Body::from_stream(stream::repeat(Ok::<_, Infallible>(spaces))).into_response();
    }
    if !body.is_empty() {
        let hub_url = format!("http://{}", header("host").unwrap());
        return uploads::handle_write(&mut contents, &hub_url, &request, &body);
    }
    match contents.take_fault(&request) {
        Some(Fault::Status(status, headers)) => refusal(status, headers),
        Some(Fault::Redirect(prefix)) => {
            (StatusCode::TEMPORARY_REDIRECT, [("location", format!("{prefix}{uri}"))]).into_response()
        }
        fault => handle_read(&contents, &request, fault),
    }
}

/// Serves the paths `OWNER/NAME/ROUTE/REVISION[/FILE]`, with or without the prefixes of the API and of datasets.
fn handle_read(contents: &Contents, request: &Request, fault: Option<Fault>) -> Response {
    let path = request.path.trim_start_matches("/moved").trim_start_matches("/api/models");
    let dataset_path = path.strip_prefix("/api/datasets").or(path.strip_prefix("/datasets"));
    let segments: Vec<&str> = dataset_path.unwrap_or(path).split('/').collect();
    let [_, owner, name, route, revision, ref file_segments @ ..] = segments[..] else {
        return refusal(404, &[]);
    };
    let kind_prefix = if dataset_path.is_some() { "datasets/" } else { "" };
    let repo = format!("{kind_prefix}{owner}/{name}");
    if !contents.revisions.keys().any(|(known_repo, _)| *known_repo == repo) {
        return refusal(401, &[("x-error-code", "RepoNotFound")]);
    }
    let Some(files) = contents.revisions.get(&(repo.clone(), revision.into())) else {
        return refusal(404, &[("x-error-code", "RevisionNotFound")]);
    };
    let has_access = contents.token.as_ref().is_none_or(|token| request.has_token(token));
    match route {
        "revision" => {
            let is_private = contents.uploads.private.contains(&repo);
            Json(json!({ "sha": commit_id(files), "private": is_private })).into_response()
        }
        "tree" => contents.listing(files, request),
        "xet-write-token" if !request.has_token(WRITER) => refusal(403, &[]),
        _ if !has_access => refusal(401, &[("x-error-code", "GatedRepo")]),
        "xet-read-token" | "xet-write-token" => contents.xet_token_reply(),
        _ => match files.get(&file_segments.join("/")) {
            Some(content) => serve_file(content.clone(), request.range.as_deref(), fault),
            None => refusal(404, &[]),
        },
    }
}

fn serve_file(mut bytes: Vec<u8>, range: Option<&str>, fault: Option<Fault>) -> Response {
    let size = bytes.len();
    if let Some(Fault::FlipByte) = fault {
        bytes[size - 3] ^= 1;
    }
    let mut response = Response::builder();
    if let Some(range) = range
        && !matches!(fault, Some(Fault::IgnoreRange))
    {
        let (first, last) = range.trim_start_matches("bytes=").split_once('-').unwrap();
        let first = first.parse().unwrap();
        let last = last.parse().unwrap_or(size - 1);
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
