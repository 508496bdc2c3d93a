//! A stand-in for the Hub's Xet storage, on a loopback port of its own.
//!
//! The storage is `xet-client`'s own in-memory one, which parses uploads and plans downloads. This file puts the HTTP
//! routes in front of it. In Xet's terms, a xorb is a block of chunks, a shard lists the chunks that make up files, and
//! a reconstruction tells a client which parts of which xorbs to download for a file.

use std::collections::BTreeMap;
use std::io::Cursor;
use std::sync::{Arc, Mutex, MutexGuard};

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use tokio_util::task::AbortOnDropHandle;
use xet::xet_session::{Sha256Policy, XetConfig, XetSessionBuilder};
use xet_client::cas_client::{Client, DirectAccessClient, MemoryClient};
use xet_client::cas_types::FileRange;
use xet_core_structures::merklehash::MerkleHash;
use xet_core_structures::metadata_shard::streaming_shard::MDBMinimalShard;
use xet_core_structures::xorb_object::SerializedXorbObject;
use xet_runtime::core::XetContext;

use super::json;
use super::web::RUNTIME;

/// The only token that the storage accepts. The Hub hands it out.
pub const XET_TOKEN: &str = "xet_NotForAnyLog";

pub struct XetServer {
    pub url: String,
    storage: Arc<Storage>,
    _server: AbortOnDropHandle<()>,
}

struct Storage {
    url: String,
    memory: Arc<MemoryClient>,
    controls: Mutex<XetControls>,
}

/// The faults that a test has set, and what the storage has seen.
#[derive(Default)]
pub struct XetControls {
    /// For a file whose hash is a key here, the storage sends the file whose hash is the value.
    pub substitutes: BTreeMap<String, String>,
    /// Uploads fail at their last step, after their xorbs are stored.
    pub refuses_shards: bool,
    /// Requests for xorbs get no answer.
    pub stalls_downloads: bool,
    /// The hash of each file that has been uploaded.
    stored_files: Vec<MerkleHash>,
    pub uploaded_xorbs: usize,
    /// The offset from which each reconstruction was requested.
    pub download_offsets: Vec<u64>,
    /// The `Authorization` header of each request that had one.
    pub authorizations: Vec<String>,
    /// How many reports of transfer statistics have come.
    pub telemetry_reports: usize,
}

impl XetServer {
    pub fn start() -> Self {
        let listener = RUNTIME.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let memory = RUNTIME.block_on(async { MemoryClient::new(XetContext::default().unwrap()) });
        let storage = Arc::new(Storage { url: url.clone(), memory, controls: Mutex::default() });
        // Other routes answer 404, which makes the client fall back from newer ones to these.
        let router = Router::new()
            .route("/v1/xorbs/{prefix}/{hash}", post(upload_xorb))
            .route("/v1/shards", post(upload_shard))
            .route("/v1/reconstructions/{hash}", get(reconstruction))
            .route("/signed/{hash}", get(download_xorb))
            .layer(middleware::from_fn_with_state(storage.clone(), check_token))
            .layer(DefaultBodyLimit::disable())
            .with_state(storage.clone());
        let server = RUNTIME.spawn(async { axum::serve(listener, router).await.unwrap() });
        Self { url, storage, _server: AbortOnDropHandle::new(server) }
    }

    pub fn controls(&self) -> MutexGuard<'_, XetControls> {
        self.storage.controls.lock().unwrap()
    }

    /// Uploads a file as another user's client would, and returns its hash.
    pub fn store(&self, content: &[u8]) -> String {
        enginery_base::http::install_crypto_provider();
        let work_folder = tempfile::tempdir().unwrap();
        let mut config = XetConfig::new();
        config.telemetry.enabled = false;
        RUNTIME.block_on(async {
            let session = XetSessionBuilder::new_with_config(config)
                .with_cache_dir(work_folder.path())
                .build()
                .unwrap();
            let builder = session.new_upload_commit().unwrap().with_endpoint(&self.url);
            let commit = builder.with_token_info(XET_TOKEN, u64::MAX).build().await.unwrap();
            let upload = commit.upload_bytes(content.to_vec(), Sha256Policy::Skip, None).await.unwrap();
            let metadata = upload.finalize_ingestion().await.unwrap();
            commit.commit().await.unwrap();
            metadata.xet_info.hash().to_owned()
        })
    }

    /// Finds a stored file by its SHA-256, as the Hub does for an LFS file that was sent over Xet.
    pub fn find_content(&self, sha256: &str) -> Option<Vec<u8>> {
        let stored_files = self.controls().stored_files.clone();
        let mut contents = stored_files.iter().map(|hash| self.content(&hash.hex()));
        contents.find(|content| enginery_model::digest::of_bytes(content) == sha256)
    }

    /// Puts a stored file together from its chunks. A handler of another server may call this.
    pub fn content(&self, hash: &str) -> Vec<u8> {
        let hash = parse_hash(hash);
        let content =
            tokio::task::block_in_place(|| RUNTIME.block_on(self.storage.memory.get_file_data(&hash, None)));
        content.unwrap().to_vec()
    }
}

fn parse_hash(hex: &str) -> MerkleHash {
    MerkleHash::from_hex(hex).unwrap()
}

fn requested_range(headers: &HeaderMap) -> Option<FileRange> {
    let range = headers.get("range")?.to_str().unwrap();
    let (first, last) = range.trim_start_matches("bytes=").split_once('-').unwrap();
    let end = last.parse::<u64>().map_or(u64::MAX, |last| last.saturating_add(1));
    Some(FileRange::new(first.parse().unwrap(), end))
}

async fn check_token(State(storage): State<Arc<Storage>>, request: Request, next: Next) -> Response {
    let authorization =
        request.headers().get("authorization").map(|value| value.to_str().unwrap().to_owned());
    storage.controls.lock().unwrap().authorizations.extend(authorization.clone());
    if request.uri().path() == "/v1/telemetry" {
        storage.controls.lock().unwrap().telemetry_reports += 1;
    }
    let is_signed_url = request.uri().path().starts_with("/signed/");
    if !is_signed_url && authorization != Some(format!("Bearer {XET_TOKEN}")) {
        return StatusCode::UNAUTHORIZED.into_response();
    }
    next.run(request).await
}

async fn upload_xorb(
    State(storage): State<Arc<Storage>>,
    Path((prefix, hash)): Path<(String, String)>,
    body: Bytes,
) -> Response {
    let xorb = SerializedXorbObject {
        hash: parse_hash(&hash),
        serialized_data: body.to_vec(),
        raw_num_bytes: body.len() as u64,
        num_chunks: 0,
        footer_start: None,
    };
    let permit = storage.memory.acquire_upload_permit().await.unwrap();
    storage.memory.upload_xorb(&prefix, xorb, None, permit).await.unwrap();
    storage.controls.lock().unwrap().uploaded_xorbs += 1;
    Json(json!({ "was_inserted": true })).into_response()
}

async fn upload_shard(State(storage): State<Arc<Storage>>, body: Bytes) -> Response {
    if storage.controls.lock().unwrap().refuses_shards {
        return StatusCode::BAD_GATEWAY.into_response();
    }
    let permit = storage.memory.acquire_upload_permit().await.unwrap();
    let shard = MDBMinimalShard::from_reader(&mut Cursor::new(&body), true, true).unwrap();
    let file_hashes = (0..shard.num_files()).map(|index| shard.file(index).unwrap().file_hash());
    storage.controls.lock().unwrap().stored_files.extend(file_hashes);
    storage.memory.upload_shard(body, permit, None).await.unwrap();
    Json(json!({ "result": 1 })).into_response()
}

async fn reconstruction(
    State(storage): State<Arc<Storage>>,
    Path(hash): Path<String>,
    headers: HeaderMap,
) -> Response {
    let range = requested_range(&headers);
    let served_hash = {
        let mut controls = storage.controls.lock().unwrap();
        controls.download_offsets.push(range.map_or(0, |range| range.start));
        parse_hash(controls.substitutes.get(&hash).unwrap_or(&hash))
    };
    let Ok(Some(mut reconstruction)) = storage.memory.get_reconstruction_v1(&served_hash, range).await else {
        return StatusCode::RANGE_NOT_SATISFIABLE.into_response();
    };
    for (xorb_hash, xorb_parts) in &mut reconstruction.fetch_info {
        for part in xorb_parts {
            part.url = format!("{}/signed/{}", storage.url, MerkleHash::from(*xorb_hash).hex());
        }
    }
    Json(reconstruction).into_response()
}

async fn download_xorb(
    State(storage): State<Arc<Storage>>,
    Path(hash): Path<String>,
    headers: HeaderMap,
) -> Response {
    if storage.controls.lock().unwrap().stalls_downloads {
        return std::future::pending().await;
    }
    let bytes =
        storage.memory.get_xorb_raw_bytes(&parse_hash(&hash), requested_range(&headers)).await.unwrap();
    (StatusCode::PARTIAL_CONTENT, bytes).into_response()
}
