//! Reads a webhook from a git host or the Hub. A payload is never trusted as data: it only says what to check again.

mod sender;
pub(crate) mod signature;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use enginery_base::http::{Rejection, read_chunks};
use enginery_base::secrets::{Secret, WEBHOOK_SECRET};
use enginery_model::digest;
use serde_json::Value;

pub use self::sender::{SENDERS, WebhookSender};
use self::signature::{Verifier, header};
use crate::store::HubPush;

/// This is GitHub's own limit. A git host's payload is verified as it streams in, and is not kept.
const MAX_GIT_BYTES: usize = 25 << 20;
const MAX_HUB_BYTES: usize = 1 << 20;

/// The headers that name a delivery's event, by precedence.
const EVENT_HEADERS: [&str; 4] = ["x-forgejo-event", "x-gitea-event", "x-gitlab-event", "x-github-event"];
/// The headers that carry a delivery's id, by precedence.
const DELIVERY_HEADERS: [&str; 5] =
    ["x-forgejo-delivery", "x-gitea-delivery", "x-github-delivery", "idempotency-key", "webhook-id"];
/// An event whose name contains one of these can move a branch or a tag.
const REF_EVENTS: [&str; 4] = ["push", "create", "delete", "system hook"];

/// A verified delivery of an event that may change a job.
pub struct WebhookDelivery {
    /// This is the same if the sender repeats the delivery.
    pub id: String,
    /// What was pushed, if the delivery is from the Hub.
    pub hub_push: Option<HubPush>,
}

/// Verifies a delivery. Returns `None` for an event that changes no job.
pub async fn read_delivery(
    sender: WebhookSender,
    secret: Option<Secret>,
    headers: &HeaderMap,
    body: Body,
) -> Result<Option<WebhookDelivery>, Rejection> {
    let Some(secret) = secret else {
        let rejection = Rejection::new(StatusCode::NOT_FOUND, "webhooks are off");
        return Err(rejection.hint(format!("start the daemon with {WEBHOOK_SECRET}")));
    };
    let mut verifier = Verifier::from_headers(sender, headers, &secret).ok_or_else(unauthorized)?;
    let is_hub = sender == WebhookSender::Huggingface;
    let max_bytes = if is_hub { MAX_HUB_BYTES } else { MAX_GIT_BYTES };
    let mut body_digest = digest::Hasher::default();
    let mut hub_payload = Vec::new();
    read_chunks(body, max_bytes, |part| {
        verifier.update(part);
        body_digest.update(part);
        if is_hub {
            hub_payload.extend_from_slice(part);
        }
    })
    .await?;
    if !verifier.verify() {
        return Err(unauthorized());
    }

    let push = if is_hub { parse_hub_push(&hub_payload)? } else { None };
    let event = first_header(headers, &EVENT_HEADERS).unwrap_or("push").to_lowercase();
    let moves_refs = REF_EVENTS.iter().any(|word| event.contains(word));
    if (is_hub && push.is_none()) || !moves_refs {
        return Ok(None);
    }
    // Without an id, a repeated delivery is recognized by its body.
    let id = match first_header(headers, &DELIVERY_HEADERS) {
        Some(id) => id.to_owned(),
        None => body_digest.finish(),
    };
    Ok(Some(WebhookDelivery { id: digest::of_value(&id), hub_push: push }))
}

fn unauthorized() -> Rejection {
    let hint = format!(
        "give the sender the daemon's {WEBHOOK_SECRET} as its secret, and check the route's last word"
    );
    Rejection::new(StatusCode::UNAUTHORIZED, "the webhook's signature or secret is missing or wrong")
        .hint(hint)
}

fn first_header<'a>(headers: &'a HeaderMap, names: &[&str]) -> Option<&'a str> {
    names.iter().find_map(|name| header(headers, name))
}

/// Returns `None` for an event that is not a commit to a model.
fn parse_hub_push(payload: &[u8]) -> Result<Option<HubPush>, Rejection> {
    let malformed =
        || Rejection::invalid("the body is not a webhook of the Hub").hint("it needs `repo.name`, in JSON");
    let payload: Value = serde_json::from_slice(payload).map_err(|_| malformed())?;
    let repo = payload["repo"]["name"].as_str().ok_or_else(malformed)?.into();
    let is_model = payload["repo"]["type"].as_str().is_none_or(|kind| kind == "model");
    let is_commit =
        payload["event"]["scope"].as_str().is_none_or(|scope| ["repo", "repo.content"].contains(&scope));
    if !is_model || !is_commit {
        return Ok(None);
    }
    let revisions = payload["updatedRefs"].as_array().map(|refs| pushed_revisions(refs));
    Ok(Some(HubPush { repo, revisions }))
}

/// Returns the full and the short name of each ref that was pushed to.
fn pushed_revisions(updated_refs: &[Value]) -> Vec<String> {
    let mut revisions = Vec::new();
    for updated in updated_refs {
        let is_deleted = updated.get("newSha") == Some(&Value::Null);
        if !is_deleted && let Some(name) = updated["ref"].as_str() {
            revisions.push(name.to_owned());
            let short_name = name.strip_prefix("refs/heads/").or(name.strip_prefix("refs/tags/"));
            revisions.extend(short_name.map(String::from));
        }
    }
    revisions
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_push_names_each_ref_in_full_and_in_short_unless_it_was_deleted() {
        let refs = [
            json!({ "ref": "refs/heads/main", "newSha": "ab" }),
            json!({ "ref": "refs/tags/v1", "newSha": null }),
        ];
        assert_eq!(pushed_revisions(&refs), ["refs/heads/main", "main"]);
    }
}
