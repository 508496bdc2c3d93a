//! Resolves a revision to a commit and the digests of its files.

use std::collections::BTreeMap;

use enginery_artifact::{Entry, Journal, Pin};
use enginery_base::error::{Class, Error, Result};
use enginery_model::digest::is_hex;
use enginery_spec::DATASETS;
use reqwest::{Response, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::client::{self, Client, Failure};
use crate::{SELECTION, is_used};

const MAX_PAGE_BYTES: usize = 32 << 20;
const MAX_PAGES: usize = 100;
/// Keeps sums of sizes far from overflow.
const MAX_FILE_BYTES: u64 = 1 << 42;

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct Item {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    #[serde(default)]
    size: u64,
    oid: String,
    lfs: Option<Large>,
}

#[derive(Deserialize)]
struct Large {
    oid: String,
}

pub async fn resolve(client: &Client, repo: &str, revision: &str, journal: &Journal) -> Result<Pin> {
    let kind = (!repo.starts_with(DATASETS)).then_some("models");
    let url = |what, at| client.url(["api"].into_iter().chain(kind).chain(repo.split('/')).chain([what, at]));
    let tree = |at| {
        let mut url = url("tree", at);
        url.set_query(Some("recursive=true"));
        url
    };
    let explain = |failure| match failure {
        Failure::Other(error) => error,
        Failure::NotFound => Error::stall(
            format!("the Hub has no revision `{revision}` of `{repo}`"),
            "check the id, and the branch, tag or commit in `revision`",
        ),
    };
    let reply = client.get(&url("revision", revision), None, repo, journal).await.map_err(explain)?;
    let Revision { sha: commit } = json(reply).await?;
    if !is_hex(&commit, &[40, 64]) {
        return Err(malformed("the commit is no hash"));
    }
    // A mirror may know a branch by its name only.
    let mut reply = match client.get(&tree(&commit), None, repo, journal).await {
        Err(Failure::NotFound) => client.get(&tree(revision), None, repo, journal).await,
        other => other,
    };
    let mut items = Vec::new();
    for _ in 0..MAX_PAGES {
        let page = reply.map_err(explain)?;
        let next = client::header(&page, "link").and_then(|links| next_page(page.url(), links));
        items.extend(json::<Vec<Item>>(page).await?.into_iter().filter(|item| item.kind == "file"));
        let Some(next) = next else {
            let files = entries(items, client, repo)?;
            return Ok(Pin {
                repo: repo.into(),
                revision: revision.into(),
                commit,
                files,
                file: None,
                selection: SELECTION,
            });
        };
        reply = client.get(&next, None, repo, journal).await;
    }
    Err(malformed(format!("the list of files has more than {MAX_PAGES} pages")))
}

fn entries(items: Vec<Item>, client: &Client, repo: &str) -> Result<BTreeMap<String, Entry>> {
    let is_used = is_used(repo, &mut items.iter().map(|item| item.path.as_str()));
    let entries =
        items.into_iter().filter(|item| is_used(&item.path)).map(|Item { path, size, oid, lfs, .. }| {
            let digest = lfs.map_or(oid, |large| large.oid);
            // The Hub masks digests from those who have no access.
            if digest.starts_with('*') {
                return Err(client.gated(repo));
            }
            if !is_hex(&digest, &[40, 64]) || size > MAX_FILE_BYTES {
                return Err(malformed(format!("`{path}` has no valid digest and size")));
            }
            Ok((path, Entry { size, digest }))
        });
    entries.collect()
}

/// A mirror passes on links that name huggingface.co, so only the query is taken.
fn next_page(page: &Url, links: &str) -> Option<Url> {
    let link = links.split(',').find(|link| link.contains("rel=\"next\""))?;
    let query = page.join(link.split_once('<')?.1.split_once('>')?.0).ok()?.query()?.to_owned();
    page.join(&format!("?{query}")).ok()
}

async fn json<T: DeserializeOwned>(reply: Response) -> Result<T> {
    serde_json::from_slice(&client::body(reply, MAX_PAGE_BYTES).await?).map_err(malformed)
}

fn malformed(cause: impl std::fmt::Display) -> Error {
    let hint = "check HF_ENDPOINT, and that no proxy answers in the Hub's place";
    Error::new(Class::Unreachable, format!("the Hub's reply cannot be read: {cause}"), hint)
}

#[test]
fn the_next_page_is_asked_of_the_same_mirror() {
    let page = "https://mirror.test/hub/api/models/a/b/tree/main?recursive=true".parse().unwrap();
    let links = r#"<https://huggingface.co/api/models/a/b/tree/main?recursive=true&cursor=x%3D>; rel="next""#;
    assert_eq!(next_page(&page, links).unwrap().as_str(), format!("{page}&cursor=x%3D"));
}
