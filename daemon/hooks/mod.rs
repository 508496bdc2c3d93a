//! `/hooks`: webhooks from git hosts and the Hub. A payload only says where to look again.

mod proof;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use enginery_model::digest;
pub use proof::standard_signer;
use proof::{Proof, header};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use crate::error::Error;
use crate::http::{Rejection, read_parts};
use crate::reconcile::Daemon;
use crate::secrets::{Secret, WEBHOOK_SECRET};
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

#[derive(Serialize, JsonSchema)]
pub struct Receipt {
    /// The delivery has come before, and has no effect.
    repeat: bool,
    /// What the daemon does about it.
    detail: String,
}

pub fn router(secret: Option<Secret>) -> Router<Arc<Daemon>> {
    SENDERS.into_iter().fold(Router::new(), |router, (name, sender)| {
        let secret = secret.clone();
        let answer =
            async move |State(daemon): State<Arc<Daemon>>, headers: HeaderMap, body: Body| -> Response {
                let response = receive(&daemon, (name, sender), secret, &headers, body).await.into_response();
                daemon.metrics.delivery(name, response.status());
                response
            };
        router.route(&format!("/hooks/{name}"), post(answer))
    })
}

async fn receive(
    daemon: &Arc<Daemon>,
    (name, sender): (&str, Sender),
    secret: Option<Secret>,
    headers: &HeaderMap,
    body: Body,
) -> Result<Json<Receipt>, Rejection> {
    let Some((id, push)) = read(sender, secret, headers, body).await? else {
        return Ok(Json(Receipt { repeat: false, detail: "this event changes no job".into() }));
    };
    // In a task of its own: a sender that hangs up must not leave a record without its effect.
    let (daemon, name) = (daemon.clone(), name.to_owned());
    let receipt =
        tokio::spawn(async move { act(&daemon, &name, &id, push).await }).await.map_err(Error::from)?;
    receipt.map(Json).map_err(|error| Rejection::from(error).status(StatusCode::SERVICE_UNAVAILABLE))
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

/// A restart reads the source and takes up the looks, so nothing that was recorded is lost.
async fn act(daemon: &Daemon, sender: &str, id: &str, push: Option<Push>) -> Result<Receipt, Error> {
    let recorded = daemon.store.deliver(sender, id, push.as_ref()).await;
    let recorded = recorded.inspect_err(|_| daemon.builder.state.trim_ballast())?;
    let detail = match recorded {
        None => "nothing is done again".into(),
        Some(jobs) if push.is_some() => {
            daemon.upstream.notify_one();
            format!("jobs that follow this revision: {jobs}")
        }
        Some(_) => {
            daemon.reading.look_again();
            "the source is read again".into()
        }
    };
    Ok(Receipt { repeat: recorded.is_none(), detail })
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
