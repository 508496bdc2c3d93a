//! Reads a webhook from a git host or the Hub. A payload only says where to look again.

pub(crate) mod proof;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use enginery_base::http::{Rejection, read_parts};
use enginery_base::secrets::{Secret, WEBHOOK_SECRET};
use enginery_model::digest;
use serde_json::Value;

use self::proof::{Proof, header};
use crate::store::Push;

/// GitHub's own limit. A git host's payload is checked as it comes, and not kept.
const MAX_GIT_BYTES: usize = 25 << 20;

const MAX_HUB_BYTES: usize = 1 << 20;

pub const SENDERS: [(&str, Sender); 5] = [
    ("github", Sender::Github),
    ("gitlab", Sender::Gitlab),
    ("gitea", Sender::Gitea),
    ("forgejo", Sender::Gitea),
    ("huggingface", Sender::Huggingface),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Sender {
    Github,
    Gitlab,
    Gitea,
    Huggingface,
}

/// A proven delivery's id and, from the Hub, what was pushed. `None` for an event that changes no job.
pub async fn read(
    sender: Sender,
    secret: Option<Secret>,
    headers: &HeaderMap,
    body: Body,
) -> Result<Option<(String, Option<Push>)>, Rejection> {
    let off = || {
        Rejection::new(StatusCode::NOT_FOUND, "webhooks are off")
            .hint(format!("start the daemon with {WEBHOOK_SECRET}"))
    };
    let unproven = || {
        let hint = format!(
            "give the sender the daemon's {WEBHOOK_SECRET} as its secret, and check the route's last word"
        );
        Rejection::new(StatusCode::UNAUTHORIZED, "the webhook's signature or secret is missing or wrong")
            .hint(hint)
    };
    let mut proof = Proof::begin(sender, headers, &secret.ok_or_else(off)?).ok_or_else(unproven)?;
    let is_hub = sender == Sender::Huggingface;
    let (mut contents, mut payload) = (digest::Running::default(), Vec::new());
    read_parts(body, if is_hub { MAX_HUB_BYTES } else { MAX_GIT_BYTES }, |part| {
        proof.read(part);
        contents.update(part);
        payload.extend(part.iter().filter(|_| is_hub));
    })
    .await?;
    if !proof.holds() {
        return Err(unproven());
    }

    let first = |names: &[&str]| names.iter().find_map(|name| header(headers, name));
    let event = first(&["x-forgejo-event", "x-gitea-event", "x-gitlab-event", "x-github-event"])
        .unwrap_or("push")
        .to_lowercase();
    let push = if is_hub { hub_push(&payload)? } else { None };
    let moves_refs = ["push", "create", "delete", "system hook"].iter().any(|word| event.contains(word));
    if (is_hub && push.is_none()) || !moves_refs {
        return Ok(None);
    }

    let id = first(&[
        "x-forgejo-delivery",
        "x-gitea-delivery",
        "x-github-delivery",
        "idempotency-key",
        "webhook-id",
    ]);
    Ok(Some((digest::of_value(&id.map_or_else(|| contents.finish(), String::from)), push)))
}

/// `None` for an event that is no commit to a model.
fn hub_push(payload: &[u8]) -> Result<Option<Push>, Rejection> {
    let malformed =
        || Rejection::invalid("the body is not a webhook of the Hub").hint("it needs `repo.name`, in JSON");
    let payload: Value = serde_json::from_slice(payload).map_err(|_| malformed())?;
    let repo = payload["repo"]["name"].as_str().ok_or_else(malformed)?.into();
    let is_commit = payload["repo"]["type"].as_str().is_none_or(|kind| kind == "model")
        && payload["event"]["scope"].as_str().is_none_or(|scope| ["repo", "repo.content"].contains(&scope));
    let revisions = payload["updatedRefs"].as_array().map(|all| {
        let pushed = all
            .iter()
            .filter(|one| one.get("newSha") != Some(&Value::Null))
            .filter_map(|one| one["ref"].as_str());
        let names = pushed
            .flat_map(|name| [Some(name), name.strip_prefix("refs/heads/"), name.strip_prefix("refs/tags/")]);
        names.flatten().map(String::from).collect()
    });
    Ok(is_commit.then_some(Push { repo, revisions }))
}
