//! One commit to a repository on the Hub. Large files go in parts, and an upload that broke off goes on from its last.

use std::collections::BTreeMap;
use std::io::SeekFrom;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use enginery_artifact::Journal;
use enginery_base::error::{Class, Error, Result};
use enginery_base::state::write_whole;
use futures_util::stream;
use reqwest::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE};
use reqwest::{Body, Method, Response, Url};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncSeekExt};

use crate::Hub;
use crate::client::{self, Failure};

const BRANCH: &str = "main";
const LFS: &str = "application/vnd.git-lfs+json";
const MAX_REPLY_BYTES: usize = 32 << 20;
/// A file that the Hub wants inside the commit. It asks for none over 10 MB.
const MAX_INLINE_BYTES: u64 = 64 << 20;
/// Files in one question to the Hub.
const BATCH: usize = 200;

pub struct Local {
    /// Within the repository.
    pub name: String,
    pub path: PathBuf,
    pub size: u64,
    pub sha256: String,
}

pub struct Upload<'a> {
    pub hub: &'a Hub,
    pub repo: &'a str,
    /// The folder in which unfinished uploads are noted.
    pub notes: PathBuf,
    pub journal: &'a Journal,
}

/// The Hub's answer for one large file, and the tags of the parts that are there. Its addresses are signed.
#[derive(Serialize, Deserialize)]
struct Parts {
    actions: Value,
    tags: Vec<String>,
}

fn malformed(what: &str) -> Error {
    Error::new(
        Class::Retry,
        format!("the Hub's reply to {what} cannot be read"),
        "check HF_ENDPOINT and any proxy",
    )
}

async fn json_of(reply: Response, what: &str) -> Result<Value> {
    serde_json::from_slice(&client::body(reply, MAX_REPLY_BYTES).await?).map_err(|_| malformed(what))
}

fn span(path: PathBuf, start: u64, length: u64) -> Body {
    Body::wrap_stream(stream::try_unfold(None, move |open| {
        let path = path.clone();
        async move {
            let mut file = match open {
                Some(file) => file,
                None => {
                    let mut file = tokio::fs::File::open(path).await?;
                    file.seek(SeekFrom::Start(start)).await?;
                    file.take(length)
                }
            };
            let mut bytes = Vec::with_capacity(1 << 20);
            let count = file.read_buf(&mut bytes).await?;
            Ok::<_, std::io::Error>((count > 0).then_some((bytes, Some(file))))
        }
    }))
}

impl Hub {
    /// What the Hub says of a model, such as `private` and `cardData`.
    pub async fn facts(&self, repo: &str, revision: &str, journal: &Journal) -> Result<Value> {
        let url = self
            .client
            .url(["api", "models"].into_iter().chain(repo.split('/')).chain(["revision", revision]));
        match self.client.get(&url, None, repo, journal).await {
            Ok(reply) => json_of(reply, "a question about the model").await,
            Err(Failure::NotFound) => Ok(Value::Null),
            Err(Failure::Other(error)) => Err(error),
        }
    }

    /// The start of a file, past the cache. `None` if there is none of that name.
    pub async fn glance(
        &self,
        (repo, revision): (&str, &str),
        name: &str,
        limit: usize,
        journal: &Journal,
    ) -> Result<Option<Vec<u8>>> {
        let url = self.client.url(repo.split('/').chain(["resolve", revision]).chain(name.split('/')));
        match self.client.get(&url, None, repo, journal).await {
            Ok(reply) => client::body(reply, limit).await.map(Some),
            Err(Failure::NotFound) => Ok(None),
            Err(Failure::Other(error)) => Err(error),
        }
    }

    pub fn may_upload(&self) -> Result<()> {
        let (message, hint) = match (self.offline, self.client.token().is_some()) {
            (true, _) => {
                ("`publish` needs the Hub, but HF_HUB_OFFLINE is set", "unset it, or remove the key")
            }
            (_, false) => ("`publish` needs a token of the Hub", "set HF_TOKEN to one that may write"),
            _ => return Ok(()),
        };
        Err(Error::new(Class::Denied, message, hint))
    }
}

impl Upload<'_> {
    fn api(&self, what: &'static str) -> Url {
        self.hub.client.url(["api", "models"].into_iter().chain(self.repo.split('/')).chain([what, BRANCH]))
    }

    async fn post(&self, url: &Url, kind: &str, body: String) -> Result<Response> {
        let request = |request: reqwest::RequestBuilder| {
            request.header(CONTENT_TYPE, kind).header(ACCEPT, kind).body(body.clone())
        };
        self.hub.client.send(Method::POST, url, &request, self.repo, self.journal).await
    }

    /// Makes the repository if there is none. Returns its commit, and whether it is private.
    pub async fn open(&self, private: bool) -> Result<(Option<String>, bool)> {
        let (owner, name) = self.repo.split_once('/').unwrap_or(("", self.repo));
        let mut facts = self.hub.facts(self.repo, BRANCH, self.journal).await;
        if facts.as_ref().map_or_else(|error| error.class == Class::Denied, Value::is_null) {
            let asked = json!({ "name": name, "organization": owner, "private": private });
            self.post(
                &self.hub.client.url(["api", "repos", "create"]),
                "application/json",
                asked.to_string(),
            )
            .await?;
            facts = self.hub.facts(self.repo, BRANCH, self.journal).await;
        }
        let facts = facts?;
        Ok((facts["sha"].as_str().map(String::from), facts["private"] == true))
    }

    /// Returns the commit. The Hub refuses it if the branch has moved on from `parent`.
    pub async fn commit(
        &self,
        files: &[Local],
        deleted: &[String],
        summary: &str,
        parent: Option<&str>,
    ) -> Result<String> {
        let mut lines = vec![json!({ "key": "header", "value": { "summary": summary } })];
        parent.into_iter().for_each(|parent| lines[0]["value"]["parentCommit"] = parent.into());
        let (modes, total) = (self.modes(files).await?, files.iter().map(|file| file.size).sum());
        let mut done = 0;
        for file in files {
            let Local { name, path, size, sha256 } = file;
            if modes.get(name).is_some_and(|mode| mode == "lfs") {
                self.large(file, &|sent| self.journal.progress(done + sent, total)).await?;
                lines.push(json!({ "key": "lfsFile", "value": { "path": name, "algo": "sha256", "oid": sha256, "size": size } }));
            } else if *size <= MAX_INLINE_BYTES {
                let content = BASE64_STANDARD.encode(tokio::fs::read(path).await.map_err(Error::io(path))?);
                lines.push(json!({ "key": "file", "value": { "path": name, "content": content, "encoding": "base64" } }));
            } else {
                return Err(malformed("the list of files"));
            }
            done += size;
        }
        lines.extend(deleted.iter().map(|name| json!({ "key": "deletedFile", "value": { "path": name } })));
        let body = lines.iter().map(|line| format!("{line}\n")).collect();
        let reply =
            json_of(self.post(&self.api("commit"), "application/x-ndjson", body).await?, "the commit")
                .await?;
        reply["commitOid"].as_str().map(String::from).ok_or_else(|| malformed("the commit"))
    }

    async fn modes(&self, files: &[Local]) -> Result<BTreeMap<String, String>> {
        let mut modes = BTreeMap::new();
        for batch in files.chunks(BATCH) {
            let mut asked = Vec::new();
            for Local { name, path, size, .. } in batch {
                let (file, mut start) =
                    (tokio::fs::File::open(path).await.map_err(Error::io(path))?, Vec::new());
                file.take(512).read_to_end(&mut start).await.map_err(Error::io(path))?;
                asked.push(json!({ "path": name, "size": size, "sample": BASE64_STANDARD.encode(start) }));
            }
            let reply = self
                .post(&self.api("preupload"), "application/json", json!({ "files": asked }).to_string())
                .await?;
            let reply = json_of(reply, "the list of files").await?;
            let listed = reply["files"].as_array().into_iter().flatten();
            modes.extend(listed.filter_map(|file| {
                Some((file["path"].as_str()?.into(), file["uploadMode"].as_str()?.into()))
            }));
        }
        Ok(modes)
    }

    async fn large(&self, file: &Local, progress: &(dyn Fn(u64) + Sync)) -> Result<()> {
        let note = self.notes.join(enginery_model::digest::of_value(&(
            self.hub.client.endpoint(),
            self.repo,
            &file.sha256,
        )));
        if let Some(parts) =
            std::fs::read(&note).ok().and_then(|bytes| serde_json::from_slice::<Parts>(&bytes).ok())
        {
            self.journal.log(format!("the upload of {} goes on after {} parts", file.name, parts.tags.len()));
            match self.send(file, parts, &note, progress).await {
                // Its addresses have expired.
                Err(error) if error.class != Class::Unreachable => _ = std::fs::remove_file(&note),
                other => return other,
            }
        }
        let asked = json!({
            "operation": "upload", "transfers": ["basic", "multipart"], "hash_algo": "sha256", "ref": { "name": BRANCH },
            "objects": [{ "oid": file.sha256, "size": file.size }],
        });
        let repo = format!("{}.git", self.repo);
        let url = self.hub.client.url(repo.split('/').chain(["info", "lfs", "objects", "batch"]));
        let mut reply = json_of(self.post(&url, LFS, asked.to_string()).await?, "a large file").await?;
        match reply.pointer_mut("/objects/0").map(Value::take).ok_or_else(|| malformed("a large file"))? {
            object if object["error"].is_object() => {
                let message =
                    format!("the Hub refuses {}: {:.200}", file.name, object["error"]["message"].to_string());
                Err(Error::new(
                    Class::Denied,
                    message,
                    "check the account's storage, and the Hub's limit on a file's size",
                ))
            }
            // It has the file already.
            object if !object["actions"]["upload"].is_object() => Ok(()),
            mut object => {
                self.send(
                    file,
                    Parts { actions: object["actions"].take(), tags: Vec::new() },
                    &note,
                    progress,
                )
                .await
            }
        }
    }

    async fn send(
        &self,
        file: &Local,
        mut parts: Parts,
        note: &Path,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<()> {
        let (actions, unreadable) = (parts.actions.clone(), || malformed("a large file"));
        let address = |value: &Value| {
            value.as_str().and_then(|text| enginery_base::http::web_url(text).ok()).ok_or_else(unreadable)
        };
        let (end, header) = (address(&actions["upload"]["href"])?, &actions["upload"]["header"]);
        let put = async |url: Url, start: u64, length: u64| {
            let request = |request: reqwest::RequestBuilder| {
                request.header(CONTENT_LENGTH, length).body(span(file.path.clone(), start, length))
            };
            self.hub.client.send(Method::PUT, &url, &request, self.repo, self.journal).await
        };
        let size = &header["chunk_size"];
        match size.as_u64().or_else(|| size.as_str()?.parse().ok()).filter(|size| *size > 0) {
            None => _ = put(end, 0, file.size).await?,
            Some(size) => {
                let numbered = header.as_object().into_iter().flatten();
                let urls: BTreeMap<u64, _> =
                    numbered.filter_map(|(key, url)| Some((key.parse().ok()?, url.clone()))).collect();
                for number in parts.tags.len() as u64..file.size.div_ceil(size) {
                    let url = address(urls.get(&(number + 1)).ok_or_else(unreadable)?)?;
                    let reply = put(url, number * size, size.min(file.size - number * size)).await?;
                    parts.tags.push(client::header(&reply, "etag").ok_or_else(unreadable)?.into());
                    progress(file.size.min((number + 1) * size));
                    // Without the note, only the parts are sent again.
                    let _ = self.keep(note, &parts);
                }
                let tags: Vec<_> = parts
                    .tags
                    .iter()
                    .zip(1..)
                    .map(|(tag, number)| json!({ "partNumber": number, "etag": tag }))
                    .collect();
                self.post(&end, LFS, json!({ "oid": file.sha256, "parts": tags }).to_string()).await?;
                let _ = std::fs::remove_file(note);
            }
        }
        if actions["verify"].is_object() {
            let asked = json!({ "oid": file.sha256, "size": file.size });
            self.post(&address(&actions["verify"]["href"])?, LFS, asked.to_string()).await?;
        }
        Ok(())
    }

    fn keep(&self, note: &Path, parts: &Parts) -> Result<()> {
        use std::os::unix::fs::DirBuilderExt;
        std::fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.notes)
            .map_err(Error::io(&self.notes))?;
        write_whole(note, json!(parts).to_string().as_bytes())
    }
}
