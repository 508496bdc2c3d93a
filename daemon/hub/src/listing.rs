//! Asks the Hub for the commit of a revision, and has `hf-hub` list its files with their sizes and digests.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::atomic::{AtomicUsize, Ordering};

use enginery_artifact::{HubPin, Journal, PinnedFile};
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_model::digest::is_hex;
use enginery_spec::DATASET_PREFIX;
use futures_util::TryStreamExt;
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFRepository, HFResult, RepoType};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::client::{Client, RequestError};
use crate::relay::{Relay, ReplyFilter};
use crate::reply::{MAX_JSON_BYTES, read_body};
use crate::selection::{FileSelection, SELECTION_VERSION};
use crate::xet_hash;

const MAX_PAGES: usize = 100;
/// This limit keeps sums of file sizes far from overflow.
const MAX_FILE_BYTES: u64 = 1 << 42;

#[derive(Deserialize)]
struct RevisionInfo {
    sha: String,
}

/// A file as the Hub lists it, before its values are checked.
struct ListedFile {
    name: String,
    size: u64,
    digest: ListedDigest,
}

/// What identifies a file's content, which depends on how the repository stores it.
enum ListedDigest {
    Sha256(String),
    XetHash(String),
    GitBlobId(String),
}

/// Pins the files that a build may read, as `revision` has them now.
pub async fn pin_revision(client: &Client, repo: &str, revision: &str, journal: &Journal) -> Result<HubPin> {
    let commit = fetch_commit(client, repo, revision, journal).await?;
    let listed_files = list_files(client, repo, revision, &commit, journal).await?;
    let selection = FileSelection::new(repo, listed_files.iter().map(|file| file.name.as_str()));
    let mut files = BTreeMap::new();
    for file in listed_files {
        if !selection.includes(&file.name) {
            continue;
        }
        if file.has_masked_digest() {
            return Err(client.gated_repo_error(repo));
        }
        let entry = file.to_entry()?;
        files.insert(file.name, entry);
    }
    Ok(HubPin {
        repo: repo.into(),
        revision: revision.into(),
        commit,
        files,
        file: None,
        selection: SELECTION_VERSION,
    })
}

async fn fetch_commit(client: &Client, repo: &str, revision: &str, journal: &Journal) -> Result<String> {
    let url = client.api_url(repo, "revision", revision);
    let reply = client.get(&url, None, repo, journal).await;
    let reply = reply.map_err(|error| explain_request_error(error, repo, revision))?;
    let body = read_body(reply, MAX_JSON_BYTES).await?;
    let info: RevisionInfo = serde_json::from_slice(&body).map_err(malformed_listing)?;
    if !is_hex(&info.sha, &[40, 64]) {
        return Err(malformed_listing("the commit is no hash"));
    }
    Ok(info.sha)
}

async fn list_files(
    client: &Client,
    repo: &str,
    revision: &str,
    commit: &str,
    journal: &Journal,
) -> Result<Vec<ListedFile>> {
    let mut entries = list_tree(client, repo, commit, journal).await;
    // A mirror may know a branch only by its name.
    if matches!(entries, Err(RequestError::NotFound)) {
        entries = list_tree(client, repo, revision, journal).await;
    }
    let entries = entries.map_err(|error| explain_request_error(error, repo, revision))?;
    Ok(entries.into_iter().filter_map(ListedFile::from_entry).collect())
}

async fn list_tree(
    client: &Client,
    repo: &str,
    revision: &str,
    journal: &Journal,
) -> Result<Vec<RepoTreeEntry>, RequestError> {
    let relay = Relay::start(client, repo, journal, page_filter()).await?;
    let hf_client = relay.hf_client();
    let entries = match repo.strip_prefix(DATASET_PREFIX) {
        Some(dataset) => {
            let (owner, name) = hf_hub::split_id(dataset);
            relay.run(collect_entries(hf_client.dataset(owner, name), revision)).await?
        }
        None => {
            let (owner, name) = hf_hub::split_id(repo);
            relay.run(collect_entries(hf_client.model(owner, name), revision)).await?
        }
    };
    Ok(entries.map_err(malformed_listing)?)
}

async fn collect_entries(repo: HFRepository<impl RepoType>, revision: &str) -> HFResult<Vec<RepoTreeEntry>> {
    let entries = repo.list_tree().revision(revision).recursive(true).send()?;
    entries.try_collect().await
}

/// Limits the number of pages of one listing, and adapts each to `hf-hub`.
fn page_filter() -> ReplyFilter {
    let page_count = AtomicUsize::new(0);
    Box::new(move |body| {
        if page_count.fetch_add(1, Ordering::Relaxed) >= MAX_PAGES {
            return Err(malformed_listing(format!("the list of files has more than {MAX_PAGES} pages")));
        }
        adapt_page(body)
    })
}

/// Rewrites a page so that `hf-hub` loses nothing of it.
fn adapt_page(body: &[u8]) -> Result<Value> {
    let mut entries: Vec<Value> = serde_json::from_slice(body).map_err(malformed_listing)?;
    // `hf-hub` refuses a kind of entry that it does not know.
    entries.retain(|entry| entry["type"].as_str().is_none_or(|kind| kind == "file"));
    for entry in &mut entries {
        // The Hub gives an LFS file's SHA-256 as `oid`, but `hf-hub` reads only `sha256`.
        if let Some(Value::Object(pointer)) = entry.get_mut("lfs") {
            let sha256 = pointer.remove("oid").unwrap_or_default();
            pointer.insert("sha256".into(), sha256);
        }
    }
    // `hf-hub` takes an empty page for the last one, so each page gets an entry that is no file.
    entries.push(json!({ "type": "directory", "oid": "", "path": "" }));
    Ok(entries.into())
}

impl ListedFile {
    /// Returns `None` for a folder.
    fn from_entry(entry: RepoTreeEntry) -> Option<Self> {
        let RepoTreeEntry::File { path, size, oid, lfs, xet_hash, .. } = entry else { return None };
        // For a large file, `oid` is the id of the pointer that git holds, and says nothing about the content. Most
        // large files have both other digests. The SHA-256 comes first, so that a file keeps its place in the cache,
        // and an engine its id, when the Hub moves the file to Xet.
        let digest = match (lfs, xet_hash) {
            // An empty digest is refused with all others that are not valid.
            (Some(pointer), _) => ListedDigest::Sha256(pointer.sha256.unwrap_or_default()),
            (None, Some(hash)) => ListedDigest::XetHash(hash),
            (None, None) => ListedDigest::GitBlobId(oid),
        };
        Some(Self { name: path, size, digest })
    }

    /// The Hub replaces digests with asterisks for those who have no access to a gated repository.
    fn has_masked_digest(&self) -> bool {
        let (ListedDigest::Sha256(text) | ListedDigest::XetHash(text) | ListedDigest::GitBlobId(text)) =
            &self.digest;
        text.starts_with('*')
    }

    /// Checks the digest, which becomes a file name in the cache, and the size.
    fn to_entry(&self) -> Result<PinnedFile> {
        let invalid = || malformed_listing(format!("`{}` has no valid digest and size", self.name));
        let digest = match &self.digest {
            ListedDigest::Sha256(hex) | ListedDigest::GitBlobId(hex) if is_hex(hex, &[40, 64]) => hex.clone(),
            ListedDigest::XetHash(hex) if is_hex(hex, &[64]) => xet_hash::to_digest(hex),
            _ => return Err(invalid()),
        };
        if self.size > MAX_FILE_BYTES {
            return Err(invalid());
        }
        Ok(PinnedFile { size: self.size, digest })
    }
}

fn explain_request_error(error: RequestError, repo: &str, revision: &str) -> Error {
    match error {
        RequestError::NotFound => Error::stall(
            format!("the Hub has no revision `{revision}` of `{repo}`"),
            "check the id, and the branch, tag or commit in `revision`",
        ),
        RequestError::Other(error) => error,
    }
}

fn malformed_listing(cause: impl Display) -> Error {
    let hint = "check HF_ENDPOINT, and that no proxy answers in the Hub's place";
    Error::new(ErrorClass::Unreachable, format!("the Hub's reply cannot be read: {cause}"), hint)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pinned_digest(entry: &Value) -> Result<String> {
        let page = adapt_page(json!([entry]).to_string().as_bytes())?;
        let parsed_entry = RepoTreeEntry::deserialize(&page[0]).unwrap();
        Ok(ListedFile::from_entry(parsed_entry).unwrap().to_entry()?.digest)
    }

    #[test]
    fn a_file_is_pinned_by_its_sha256_or_else_its_xet_hash_or_else_its_git_id() {
        let mut entry =
            json!({ "type": "file", "path": "model.safetensors", "size": 9, "oid": "a".repeat(40) });
        assert_eq!(pinned_digest(&entry).unwrap(), "a".repeat(40));
        entry["xetHash"] = "b".repeat(64).into();
        assert_eq!(pinned_digest(&entry).unwrap(), format!("xet-{}", "b".repeat(64)));
        entry["lfs"] = json!({ "oid": "c".repeat(64), "size": 9, "pointerSize": 134 });
        assert_eq!(pinned_digest(&entry).unwrap(), "c".repeat(64));
    }

    #[test]
    fn a_xet_hash_that_is_no_hash_is_refused() {
        let entry =
            json!({ "type": "file", "path": "a", "size": 9, "oid": "a".repeat(40), "xetHash": "../b" });
        assert!(pinned_digest(&entry).unwrap_err().to_string().contains("no valid digest"));
    }

    #[test]
    fn a_listing_that_never_ends_is_refused() {
        let filter = page_filter();
        for _ in 0..MAX_PAGES {
            filter(b"[]").unwrap();
        }
        assert!(filter(b"[]").unwrap_err().to_string().contains("more than 100 pages"));
    }
}
