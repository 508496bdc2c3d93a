//! Asks the Hub for the commit of a revision, and for the sizes and digests of its files.
//!
//! The entries are parsed as `hf-hub` types, but its `list_tree` does not fetch them. That call drops the SHA-256 of
//! LFS files, from which engine ids are made, and it sends the token to whichever host the link to the next page names.

use std::collections::BTreeMap;
use std::fmt::Display;

use enginery_artifact::{HubPin, Journal, PinnedFile};
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_model::digest::is_hex;
use hf_hub::repository::RepoTreeEntry;
use reqwest::{Response, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::client::{Client, RequestError};
use crate::reply::{MAX_JSON_BYTES, header_text, read_body};
use crate::selection::{FileSelection, SELECTION_VERSION};
use crate::xet_hash;

const MAX_PAGES: usize = 100;
/// This limit keeps sums of file sizes far from overflow.
const MAX_FILE_BYTES: u64 = 1 << 42;

#[derive(Deserialize)]
struct RevisionInfo {
    sha: String,
}

#[derive(Deserialize)]
struct LfsPointer {
    /// The SHA-256 of the content.
    oid: String,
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
    let info: RevisionInfo = parse_body(reply).await?;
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
    let mut reply = client.get(&tree_url(client, repo, commit), None, repo, journal).await;
    // A mirror may know a branch only by its name.
    if matches!(reply, Err(RequestError::NotFound)) {
        reply = client.get(&tree_url(client, repo, revision), None, repo, journal).await;
    }
    let mut files = Vec::new();
    for _ in 0..MAX_PAGES {
        let page = reply.map_err(|error| explain_request_error(error, repo, revision))?;
        let next_url = header_text(page.headers(), "link").and_then(|links| next_page_url(page.url(), links));
        for entry in parse_body::<Vec<Value>>(page).await? {
            files.extend(ListedFile::parse(&entry)?);
        }
        let Some(next_url) = next_url else { return Ok(files) };
        reply = client.get(&next_url, None, repo, journal).await;
    }
    Err(malformed_listing(format!("the list of files has more than {MAX_PAGES} pages")))
}

impl ListedFile {
    /// Returns `None` for an entry that is no file, such as a folder.
    fn parse(entry: &Value) -> Result<Option<Self>> {
        if entry["type"].as_str().is_some_and(|kind| kind != "file") {
            return Ok(None);
        }
        let parsed_entry = RepoTreeEntry::deserialize(entry).map_err(malformed_listing)?;
        let RepoTreeEntry::File { path, size, oid, xet_hash, .. } = parsed_entry else { return Ok(None) };
        let lfs_pointer = Option::<LfsPointer>::deserialize(&entry["lfs"]).map_err(malformed_listing)?;
        // For a large file, `oid` is the id of the pointer that git holds, and says nothing about the content. Most
        // large files have both other digests. The SHA-256 comes first, so that a file keeps its place in the cache,
        // and an engine its id, when the Hub moves the file to Xet.
        let digest = match (lfs_pointer, xet_hash) {
            (Some(pointer), _) => ListedDigest::Sha256(pointer.oid),
            (None, Some(hash)) => ListedDigest::XetHash(hash),
            (None, None) => ListedDigest::GitBlobId(oid),
        };
        Ok(Some(Self { name: path, size, digest }))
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

fn tree_url(client: &Client, repo: &str, revision: &str) -> Url {
    let mut url = client.api_url(repo, "tree", revision);
    url.set_query(Some("recursive=true"));
    url
}

/// Reads a `Link` header. A mirror passes on links that name huggingface.co, so only the link's query is used.
fn next_page_url(page_url: &Url, links: &str) -> Option<Url> {
    let next_link = links.split(',').find(|link| link.contains("rel=\"next\""))?;
    let (_, after_bracket) = next_link.split_once('<')?;
    let (target, _) = after_bracket.split_once('>')?;
    let target = page_url.join(target).ok()?;
    page_url.join(&format!("?{}", target.query()?)).ok()
}

async fn parse_body<T: DeserializeOwned>(reply: Response) -> Result<T> {
    let body = read_body(reply, MAX_JSON_BYTES).await?;
    serde_json::from_slice(&body).map_err(malformed_listing)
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
    use serde_json::json;

    use super::*;

    fn pinned_digest(entry: &Value) -> Result<String> {
        Ok(ListedFile::parse(entry)?.unwrap().to_entry()?.digest)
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
    fn the_next_page_is_asked_of_the_same_mirror() {
        let page = "https://mirror.test/hub/api/models/a/b/tree/main?recursive=true".parse().unwrap();
        let links =
            r#"<https://huggingface.co/api/models/a/b/tree/main?recursive=true&cursor=x%3D>; rel="next""#;
        assert_eq!(next_page_url(&page, links).unwrap().as_str(), format!("{page}&cursor=x%3D"));
    }
}
