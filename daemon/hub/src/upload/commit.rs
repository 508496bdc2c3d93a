//! Asks the Hub how each file is to be sent, uploads the large ones, and writes the commit.

use std::collections::BTreeMap;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use enginery_base::error::{Error, Result};
use hf_hub::repository::{CommitInfo, CommitOperation};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;

use super::destination::{BRANCH, Upload, UploadFile};
use super::hf_hub_writes::{self, CommitRequest};
use crate::errors::unreadable_reply;
use crate::partial_file::OnProgress;
use crate::reply::read_json;

/// The limit for a file that the Hub wants inside the commit. The real Hub asks for none over 10 MB.
const MAX_INLINE_BYTES: u64 = 64 << 20;
const FILES_PER_PREUPLOAD_REQUEST: usize = 200;
/// The Hub tells text from binary files by this many of their first bytes.
const SAMPLE_BYTES: u64 = 512;

/// How the Hub wants a file to be sent.
#[derive(Clone, Copy)]
enum UploadMode {
    /// The content goes inside the commit.
    Inline,
    /// The content is uploaded through Git LFS, and the commit names its SHA-256.
    Lfs,
    /// The content is uploaded over Xet, and the commit names its Xet hash. Xet-only repositories ask for this.
    Xet,
}

/// The mode of each file, by its name.
type UploadModes = BTreeMap<String, UploadMode>;

fn upload_mode(upload_modes: &UploadModes, file: &UploadFile) -> UploadMode {
    upload_modes.get(&file.name).copied().unwrap_or(UploadMode::Inline)
}

impl Upload<'_> {
    /// Adds `files` and deletes `deleted_names` in one commit, and returns its id. The Hub refuses the commit if the
    /// branch has moved on from `parent`.
    pub async fn commit(
        &self,
        files: &[UploadFile],
        deleted_names: &[String],
        summary: &str,
        parent: Option<&str>,
    ) -> Result<String> {
        let upload_modes = self.fetch_upload_modes(files).await?;
        if self.can_commit_with_hf_hub(files, &upload_modes).await? {
            let additions = files.iter().map(|file| CommitOperation::add_file(&file.name, &file.path));
            let deletions = deleted_names.iter().map(CommitOperation::delete);
            let request = CommitRequest {
                operations: additions.chain(deletions).collect(),
                summary: summary.into(),
                branch: BRANCH,
                parent: parent.map(String::from),
            };
            match hf_hub_writes::create_commit(&self.hub.client, self.repo, request, self.journal).await {
                Ok(commit) => return Ok(commit),
                // Git LFS still works where a firewall blocks Xet's hosts.
                Err(error) => self.journal.log(format!("{error}; uploading through Git LFS instead")),
            }
        }
        self.commit_with_own_client(files, &upload_modes, deleted_names, summary, parent).await
    }

    /// Whether `hf-hub` would send every large file over Xet, and not inside the commit.
    async fn can_commit_with_hf_hub(&self, files: &[UploadFile], upload_modes: &UploadModes) -> Result<bool> {
        // `hf-hub` describes all files in one request, for which the Hub has a limit.
        if files.len() > FILES_PER_PREUPLOAD_REQUEST {
            return Ok(false);
        }
        let mut lfs_files = Vec::new();
        for file in files {
            match upload_mode(upload_modes, file) {
                UploadMode::Xet => return Ok(false),
                UploadMode::Inline if file.size > MAX_INLINE_BYTES => return Ok(false),
                UploadMode::Inline => {}
                // If an upload through Git LFS broke off, our own client resumes it.
                UploadMode::Lfs if self.resume_path(file).exists() => return Ok(false),
                UploadMode::Lfs => lfs_files.push(file),
            }
        }
        if lfs_files.is_empty() {
            return Ok(true);
        }
        self.hub_prefers_xet(&lfs_files).await
    }

    async fn commit_with_own_client(
        &self,
        files: &[UploadFile],
        upload_modes: &UploadModes,
        deleted_names: &[String],
        summary: &str,
        parent: Option<&str>,
    ) -> Result<String> {
        let mut header = json!({ "summary": summary });
        if let Some(parent) = parent {
            header["parentCommit"] = parent.into();
        }
        let mut operations = vec![json!({ "key": "header", "value": header })];

        let total_bytes = files.iter().map(|file| file.size).sum();
        let mut finished_bytes = 0;
        for file in files {
            let mode = upload_mode(upload_modes, file);
            let on_progress = |sent_bytes| self.journal.progress(finished_bytes + sent_bytes, total_bytes);
            operations.push(self.stage_file(file, mode, &on_progress).await?);
            finished_bytes += file.size;
        }
        for name in deleted_names {
            operations.push(json!({ "key": "deletedFile", "value": { "path": name } }));
        }

        let url = self.hub.client.api_url(self.repo, "commit", BRANCH);
        let body = operations.iter().map(|operation| format!("{operation}\n")).collect();
        let reply = self.post(&url, "application/x-ndjson", body).await?;
        let commit: CommitInfo = read_json(reply, "the commit").await?;
        commit.commit_oid.ok_or_else(|| unreadable_reply("the commit"))
    }

    /// Uploads a file unless it goes inside the commit. Returns the operation that adds it to the repository.
    async fn stage_file(
        &self,
        file: &UploadFile,
        mode: UploadMode,
        on_progress: OnProgress<'_>,
    ) -> Result<Value> {
        match mode {
            UploadMode::Inline => inline_file_operation(file).await,
            UploadMode::Lfs => {
                self.upload_over_lfs(file, on_progress).await?;
                Ok(large_file_operation(file, "sha256", &file.sha256))
            }
            UploadMode::Xet => {
                let xet_hash = self.upload_over_xet(file, on_progress).await?;
                Ok(large_file_operation(file, "xet", &xet_hash))
            }
        }
    }

    async fn fetch_upload_modes(&self, files: &[UploadFile]) -> Result<UploadModes> {
        let url = self.hub.client.api_url(self.repo, "preupload", BRANCH);
        let mut upload_modes = BTreeMap::new();
        for batch in files.chunks(FILES_PER_PREUPLOAD_REQUEST) {
            let mut descriptions = Vec::new();
            for file in batch {
                let sample = BASE64_STANDARD.encode(read_sample(&file.path).await?);
                descriptions.push(json!({ "path": file.name, "size": file.size, "sample": sample }));
            }
            let request = json!({ "files": descriptions, "supportsXetUploadMode": true });
            let reply = self.post(&url, "application/json", request.to_string()).await?;
            let reply: Value = read_json(reply, "the list of files").await?;
            for file in reply["files"].as_array().into_iter().flatten() {
                let Some(name) = file["path"].as_str() else { continue };
                let mode = match file["uploadMode"].as_str() {
                    Some("lfs") => UploadMode::Lfs,
                    Some("xet") => UploadMode::Xet,
                    _ => UploadMode::Inline,
                };
                upload_modes.insert(name.to_owned(), mode);
            }
        }
        Ok(upload_modes)
    }
}

async fn read_sample(path: &Path) -> Result<Vec<u8>> {
    let file = tokio::fs::File::open(path).await.map_err(Error::io(path))?;
    let mut sample = Vec::new();
    file.take(SAMPLE_BYTES).read_to_end(&mut sample).await.map_err(Error::io(path))?;
    Ok(sample)
}

async fn inline_file_operation(file: &UploadFile) -> Result<Value> {
    if file.size > MAX_INLINE_BYTES {
        return Err(unreadable_reply("the list of files"));
    }
    let bytes = tokio::fs::read(&file.path).await.map_err(Error::io(&file.path))?;
    let content = BASE64_STANDARD.encode(bytes);
    Ok(json!({ "key": "file", "value": { "path": file.name, "content": content, "encoding": "base64" } }))
}

/// The operation is called `lfsFile` also for a file that was uploaded over Xet.
fn large_file_operation(file: &UploadFile, hash_algorithm: &str, hash: &str) -> Value {
    let pointer = json!({ "path": file.name, "algo": hash_algorithm, "oid": hash, "size": file.size });
    json!({ "key": "lfsFile", "value": pointer })
}
