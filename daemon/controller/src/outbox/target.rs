//! A receiver of notifications, and the HTTP request that delivers a message to it.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use enginery_base::clock::now;
use enginery_base::error::Result;
use enginery_base::http;
use enginery_base::secrets::Secret;
use reqwest::header::CONTENT_TYPE;
use reqwest::redirect::{Action, Attempt, Policy};
use reqwest::{RequestBuilder, StatusCode};
use serde_json::Value;
use tokio::sync::Notify;

use super::forge::Forge;
use super::identity::DaemonIdentity;
use super::secret_url::SecretUrl;
use crate::webhooks::signature::standard_signer;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);

pub struct NotificationTarget {
    /// Messages are queued under this name and not under the URL, so those that wait follow a corrected URL.
    pub name: String,
    pub kind: TargetKind,
    /// Wakes the target's dispatcher.
    pub wake: Notify,
    client: reqwest::Client,
}

pub enum TargetKind {
    Webhook { url: SecretUrl, signing_secret: Secret },
    Slack(SecretUrl),
    CommitStatuses(Box<Forge>, DaemonIdentity),
}

impl NotificationTarget {
    pub fn new(name: String, kind: TargetKind) -> Result<Self> {
        let client =
            http::client(|builder| builder.redirect(Policy::custom(redirect)).timeout(REQUEST_TIMEOUT))?;
        Ok(Self { name, kind, wake: Notify::new(), client })
    }

    pub fn takes_commit_statuses(&self) -> bool {
        matches!(self.kind, TargetKind::CommitStatuses(..))
    }

    /// Returns the request that delivers a queued message.
    pub fn request(&self, body: &str) -> serde_json::Result<RequestBuilder> {
        match &self.kind {
            TargetKind::Slack(url) => Ok(self.post_json(url, body)),
            TargetKind::CommitStatuses(forge, identity) => {
                Ok(forge.request(&self.client, &serde_json::from_str(body)?, identity))
            }
            TargetKind::Webhook { url, signing_secret } => {
                let event: Value = serde_json::from_str(body)?;
                let time = (now() / 1000).to_string();
                let id = event["id"].as_str().unwrap_or_default();
                let mut signer = standard_signer(signing_secret, id, &time);
                signer.update(body.as_bytes());
                let signature = format!("v1,{}", STANDARD.encode(signer.sign()));
                Ok(self
                    .post_json(url, body)
                    .header("webhook-id", id)
                    .header("webhook-timestamp", time)
                    .header("webhook-signature", signature))
            }
        }
    }

    fn post_json(&self, url: &SecretUrl, body: &str) -> RequestBuilder {
        self.client.post(url.current()).header(CONTENT_TYPE, "application/json").body(body.to_owned())
    }
}

/// Follows up to two redirects that keep the method and the host, as GitHub answers 307 for a renamed repository.
/// Other redirects would turn the POST into a GET, which would seem to succeed, and other hosts must not see the token.
fn redirect(attempt: Attempt) -> Action {
    let keeps_post =
        matches!(attempt.status(), StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT);
    let stays_on_host =
        matches!(attempt.previous(), [first] | [first, _] if first.origin() == attempt.url().origin());
    if keeps_post && stays_on_host { attempt.follow() } else { attempt.stop() }
}
