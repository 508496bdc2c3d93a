//! Uploads a large file through Git LFS. The Hub may ask for it in parts, and an upload that broke off resumes after
//! the last part that was stored.

use std::collections::BTreeMap;
use std::io::{self, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::http::parse_http_url;
use enginery_base::state::write_atomically;
use futures_util::{Stream, TryStreamExt, stream};
use reqwest::header::CONTENT_LENGTH;
use reqwest::{Body, Method, RequestBuilder, Response, Url};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncSeekExt, Take};

use super::destination::{BRANCH, Upload, UploadFile};
use crate::errors::unreadable_reply;
use crate::partial_file::OnProgress;
use crate::reply::{header_text, read_json};

const LFS_CONTENT_TYPE: &str = "application/vnd.git-lfs+json";
const READ_BUFFER_BYTES: usize = 1 << 20;
/// The name of this module's requests in error messages.
const REQUEST_NAME: &str = "a large file";

/// The state of one file's upload. It is saved after each part, so that another process can resume from it.
#[derive(Serialize, Deserialize)]
struct LfsUploadState {
    /// The Hub's instructions, with the signed URLs to which the file goes.
    actions: Value,
    /// The ETag of each part that has been stored, in order.
    #[serde(rename = "tags")]
    part_etags: Vec<String>,
}

impl LfsUploadState {
    fn load(path: &Path) -> Option<Self> {
        let json = std::fs::read(path).ok()?;
        serde_json::from_slice(&json).ok()
    }

    /// The size of each part, or `None` if the Hub wants the file in one request.
    fn part_size(&self) -> Option<u64> {
        let chunk_size = &self.actions["upload"]["header"]["chunk_size"];
        let part_size = match chunk_size.as_str() {
            Some(text) => text.parse().ok()?,
            None => chunk_size.as_u64()?,
        };
        if part_size == 0 { None } else { Some(part_size) }
    }

    /// The URL of each part by its number, which starts at 1. The Hub lists them among the upload's headers.
    fn part_urls(&self) -> BTreeMap<u64, Value> {
        let mut part_urls = BTreeMap::new();
        for (key, url) in self.actions["upload"]["header"].as_object().into_iter().flatten() {
            if let Ok(part_number) = key.parse() {
                part_urls.insert(part_number, url.clone());
            }
        }
        part_urls
    }
}

impl Upload<'_> {
    pub(super) async fn upload_over_lfs(&self, file: &UploadFile, on_progress: OnProgress<'_>) -> Result<()> {
        let resume_path = self.resume_path(file);
        if let Some(state) = LfsUploadState::load(&resume_path) {
            self.journal.log(format!(
                "resuming the upload of {} after {} parts",
                file.name,
                state.part_etags.len()
            ));
            match self.send_file(file, state, on_progress).await {
                Ok(()) => return Ok(()),
                Err(error) if error.class == ErrorClass::Unreachable => return Err(error),
                // The signed URLs have most likely expired, so the upload starts again with new ones.
                Err(_) => {
                    let _ = std::fs::remove_file(&resume_path);
                }
            }
        }
        match self.start_lfs_upload(file).await? {
            Some(state) => self.send_file(file, state, on_progress).await,
            None => Ok(()),
        }
    }

    /// Whether the Hub would take these LFS files over Xet.
    pub(super) async fn hub_prefers_xet(&self, files: &[&UploadFile]) -> Result<bool> {
        let reply = self.request_batch(files, &["basic", "multipart", "xet"]).await?;
        Ok(reply["transfer"] == "xet")
    }

    /// Announces files through Git LFS's batch API. The Hub picks one of the `transfers`.
    async fn request_batch(&self, files: &[&UploadFile], transfers: &[&str]) -> Result<Value> {
        let git_repo = format!("{}.git", self.repo);
        let url = self.hub.client.url(git_repo.split('/').chain(["info", "lfs", "objects", "batch"]));
        let objects: Vec<Value> =
            files.iter().map(|file| json!({ "oid": file.sha256, "size": file.size })).collect();
        let request = json!({
            "operation": "upload",
            "transfers": transfers,
            "hash_algo": "sha256",
            "ref": { "name": BRANCH },
            "objects": objects,
        });
        let reply = self.post(&url, LFS_CONTENT_TYPE, request.to_string()).await?;
        read_json(reply, REQUEST_NAME).await
    }

    /// Asks the Hub where to send the file. Returns `None` if the Hub has its content already.
    async fn start_lfs_upload(&self, file: &UploadFile) -> Result<Option<LfsUploadState>> {
        let reply = self.request_batch(&[file], &["basic", "multipart"]).await?;
        let object = reply.pointer("/objects/0").ok_or_else(|| unreadable_reply(REQUEST_NAME))?;
        if object["error"].is_object() {
            let reason = object["error"]["message"].to_string();
            return Err(Error::new(
                ErrorClass::Denied,
                format!("the Hub refuses {}: {reason:.200}", file.name),
                "check the account's storage, and the Hub's limit on a file's size",
            ));
        }
        if !object["actions"]["upload"].is_object() {
            return Ok(None);
        }
        Ok(Some(LfsUploadState { actions: object["actions"].clone(), part_etags: Vec::new() }))
    }

    /// Sends what the Hub still lacks of the file, and has it verified if the Hub asks for that.
    async fn send_file(
        &self,
        file: &UploadFile,
        mut state: LfsUploadState,
        on_progress: OnProgress<'_>,
    ) -> Result<()> {
        let upload_url = parse_url(&state.actions["upload"]["href"])?;
        if let Some(part_size) = state.part_size() {
            self.send_parts(file, &mut state, part_size, on_progress).await?;
            self.join_parts(file, &state, &upload_url).await?;
            let _ = std::fs::remove_file(self.resume_path(file));
        } else {
            self.put_range(&upload_url, &file.path, 0..file.size).await?;
        }
        if state.actions["verify"].is_object() {
            let verify_url = parse_url(&state.actions["verify"]["href"])?;
            let request = json!({ "oid": file.sha256, "size": file.size });
            self.post(&verify_url, LFS_CONTENT_TYPE, request.to_string()).await?;
        }
        Ok(())
    }

    async fn send_parts(
        &self,
        file: &UploadFile,
        state: &mut LfsUploadState,
        part_size: u64,
        on_progress: OnProgress<'_>,
    ) -> Result<()> {
        let part_urls = state.part_urls();
        let stored_parts = state.part_etags.len() as u64;
        for part_index in stored_parts..file.size.div_ceil(part_size) {
            let url = part_urls.get(&(part_index + 1)).ok_or_else(|| unreadable_reply(REQUEST_NAME))?;
            let start = part_index * part_size;
            let end = start + part_size.min(file.size - start);
            let reply = self.put_range(&parse_url(url)?, &file.path, start..end).await?;
            let etag = header_text(reply.headers(), "etag").ok_or_else(|| unreadable_reply(REQUEST_NAME))?;
            state.part_etags.push(etag.into());
            on_progress(end);
            // If the state cannot be saved, the only harm is that a later attempt sends the parts again.
            let _ = self.save_state(file, state);
        }
        Ok(())
    }

    /// Tells the Hub that all parts are stored, so that it puts the file together.
    async fn join_parts(
        &self,
        file: &UploadFile,
        state: &LfsUploadState,
        completion_url: &Url,
    ) -> Result<()> {
        let mut parts = Vec::new();
        for (part_index, etag) in state.part_etags.iter().enumerate() {
            parts.push(json!({ "partNumber": part_index + 1, "etag": etag }));
        }
        let request = json!({ "oid": file.sha256, "parts": parts });
        self.post(completion_url, LFS_CONTENT_TYPE, request.to_string()).await?;
        Ok(())
    }

    async fn put_range(&self, url: &Url, path: &Path, range: Range<u64>) -> Result<Response> {
        let add_body = |request: RequestBuilder| {
            let body = Body::wrap_stream(stream_range(path.into(), range.clone()));
            request.header(CONTENT_LENGTH, range.end - range.start).body(body)
        };
        self.hub.client.write(Method::PUT, url, &add_body, self.repo, self.journal).await
    }

    fn save_state(&self, file: &UploadFile, state: &LfsUploadState) -> Result<()> {
        self.create_resume_folder()?;
        write_atomically(&self.resume_path(file), json!(state).to_string().as_bytes())
    }
}

fn parse_url(value: &Value) -> Result<Url> {
    let url = value.as_str().and_then(|text| parse_http_url(text).ok());
    url.ok_or_else(|| unreadable_reply(REQUEST_NAME))
}

/// Streams a range of a file, so that a part is never held in memory as a whole.
fn stream_range(path: PathBuf, range: Range<u64>) -> impl Stream<Item = io::Result<Vec<u8>>> {
    let open_reader = async move {
        let mut file = File::open(path).await?;
        file.seek(SeekFrom::Start(range.start)).await?;
        let reader = file.take(range.end - range.start);
        io::Result::Ok(stream::try_unfold(reader, read_block))
    };
    stream::once(open_reader).try_flatten()
}

/// Returns the next block with the reader for the rest, or `None` at the end.
async fn read_block(mut reader: Take<File>) -> io::Result<Option<(Vec<u8>, Take<File>)>> {
    let mut block = Vec::with_capacity(READ_BUFFER_BYTES);
    if reader.read_buf(&mut block).await? == 0 {
        return Ok(None);
    }
    Ok(Some((block, reader)))
}
