//! Delivers one target's letters, each at least once.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use reqwest::{RequestBuilder, StatusCode};

use super::{Kind, Target};
use crate::error::{Result, root_cause};
use crate::hooks::standard_signer;
use crate::host::now;
use crate::store::{Store, Waiting};

pub const ANSWER_TIME: Duration = Duration::from_secs(20);
const MAX_PAUSE_MILLISECONDS: i64 = 300_000;
/// A commit may be gone for good. Webhooks are never given up.
const STATUS_LIFE_MILLISECONDS: i64 = 86_400_000;

struct Failure {
    cause: String,
    status: Option<StatusCode>,
    /// Milliseconds that the target asks for.
    pause: i64,
}

pub async fn run(target: Arc<Target>, store: Store) {
    let mut delivered = None;
    loop {
        let rest = step(&target, &store, &mut delivered).await.unwrap_or_else(|error| {
            tracing::warn!("{}: {error}", target.name);
            Duration::from_secs(5)
        });
        if !rest.is_zero() {
            let _ = tokio::time::timeout(rest, target.wake.notified()).await;
        }
    }
}

/// `delivered` keeps a letter that cannot be removed, as on a full disk, from going out again.
async fn step(target: &Target, store: &Store, delivered: &mut Option<i64>) -> Result<Duration> {
    let Some(letter) = store.next_letter(&target.name).await? else { return Ok(Duration::MAX) };
    // A time further off than any pause means that the clock was set back.
    if let early @ 1..=MAX_PAUSE_MILLISECONDS = letter.due_at - now() {
        return Ok(Duration::from_millis(early as u64));
    }
    let sent = if *delivered == Some(letter.id) { Ok(()) } else { send(target, &letter).await };
    if let Err(Failure { cause, status, pause }) = sent {
        let is_refused = matches!(status, Some(StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY));
        if !matches!(target.kind, Kind::Statuses(..))
            || !(is_refused || now() - letter.created_at > STATUS_LIFE_MILLISECONDS)
        {
            let pause = (1000 << letter.attempts.min(10)).max(pause).min(MAX_PAUSE_MILLISECONDS);
            tracing::warn!("{}: {cause}; trying again in {} s", target.name, pause / 1000);
            store.delay_letter(letter.id, now() + pause, &cause).await?;
            // The other streams go to the same host, and would meet the same limit.
            if status == Some(StatusCode::TOO_MANY_REQUESTS) {
                tokio::time::sleep(Duration::from_millis(pause as u64)).await;
            }
            return Ok(Duration::ZERO);
        }
        tracing::warn!("{}: {cause}; this status is given up", target.name);
    }
    *delivered = Some(letter.id);
    store.drop_letter(letter.id).await.map(|()| Duration::ZERO)
}

async fn send(target: &Target, letter: &Waiting) -> Result<(), Failure> {
    let failed = |cause: String| Failure { cause, status: None, pause: 0 };
    let request = request(target, &letter.body).map_err(|cause| failed(cause.to_string()))?;
    let reply = request
        .send()
        .await
        .map_err(|cause| failed(format!("no answer: {}", root_cause(&cause.without_url()))))?;
    if reply.status().is_success() {
        return Ok(());
    }
    let pause = reply.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse::<u16>().ok());
    Err(Failure {
        cause: format!("the answer is {}", reply.status()),
        status: Some(reply.status()),
        pause: 1000 * i64::from(pause.unwrap_or(0)),
    })
}

fn request(target: &Target, body: &str) -> serde_json::Result<RequestBuilder> {
    let post = |url: &reqwest::Url| {
        target.client.post(url.clone()).header(CONTENT_TYPE, "application/json").body(body.to_owned())
    };
    Ok(match &target.kind {
        Kind::Slack(url) => post(url),
        Kind::Statuses(forge, identity) => {
            forge.request(&target.client, &serde_json::from_str(body)?, identity)
        }
        Kind::Webhook(url, secret) => {
            let (event, time): (serde_json::Value, _) =
                (serde_json::from_str(body)?, (now() / 1000).to_string());
            let id = event["id"].as_str().unwrap_or_default();
            let mut signer = standard_signer(secret, id, &time);
            signer.update(body.as_bytes());
            let signature = format!("v1,{}", STANDARD.encode(signer.sign()));
            post(url)
                .header("webhook-id", id)
                .header("webhook-timestamp", time)
                .header("webhook-signature", signature)
        }
    })
}
