//! Delivers one target's letters, each at least once.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use enginery_base::clock::now;
use enginery_base::error::{Result, root_cause};
use reqwest::header::{CONTENT_TYPE, HeaderMap, RETRY_AFTER};
use reqwest::redirect::{Action, Attempt};
use reqwest::{RequestBuilder, StatusCode};

use super::address::Address;
use super::{Kind, Target};
use crate::store::{Store, Waiting};
use crate::webhooks::proof::standard_signer;

pub const ANSWER_TIME: Duration = Duration::from_secs(20);
const MAX_BACKOFF_MILLISECONDS: i64 = 300_000;
/// GitHub's quotas renew every hour, and it may ban whoever asks sooner.
const MAX_PAUSE_MILLISECONDS: i64 = 3_660_000;
/// GitLab answers 400 to a status that is wrong, and also when it fails to save one.
const REFUSALS: u32 = 3;
/// A commit may be gone for good. Webhooks are never given up.
const STATUS_LIFE_MILLISECONDS: i64 = 86_400_000;

struct Failure {
    cause: String,
    status: Option<StatusCode>,
    /// Milliseconds that the target asks for.
    pause: Option<i64>,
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
            || !((is_refused && letter.attempts + 1 >= REFUSALS)
                || now() - letter.created_at > STATUS_LIFE_MILLISECONDS)
        {
            let is_limited = pause.is_some() || status == Some(StatusCode::TOO_MANY_REQUESTS);
            let backoff = (1000 << letter.attempts.min(10)).min(MAX_BACKOFF_MILLISECONDS);
            let pause = pause.unwrap_or(0).clamp(backoff, MAX_PAUSE_MILLISECONDS);
            tracing::warn!("{}: {cause}; trying again in {} s", target.name, pause / 1000);
            store.delay_letter(letter.id, now() + pause, &cause).await?;
            // The other streams go to the same host, and would meet the same limit.
            if is_limited {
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
    let failed = |cause: String| Failure { cause, status: None, pause: None };
    let request = request(target, &letter.body).map_err(|cause| failed(cause.to_string()))?;
    let reply = request
        .send()
        .await
        .map_err(|cause| failed(format!("no answer: {}", root_cause(&cause.without_url()))))?;
    if reply.status().is_success() {
        return Ok(());
    }
    let (status, pause) = (reply.status(), pause(reply.headers(), now()));
    Err(Failure { cause: format!("the answer is {status}"), status: Some(status), pause })
}

/// GitHub answers 307 for a repository that was renamed. Other redirects would turn the POST into a GET, which would
/// seem to succeed, and other hosts must not see the token.
pub fn redirect(attempt: Attempt) -> Action {
    let keeps_post =
        matches!(attempt.status(), StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT);
    let is_near =
        matches!(attempt.previous(), [first] | [first, _] if first.origin() == attempt.url().origin());
    if keeps_post && is_near { attempt.follow() } else { attempt.stop() }
}

/// GitHub tells of a spent quota with a 403 too, and then only with the time at which it renews.
fn pause(headers: &HeaderMap, now: i64) -> Option<i64> {
    let number = |name: &str| headers.get(name)?.to_str().ok()?.parse::<u32>().ok().map(i64::from);
    let renewal = number("x-ratelimit-reset").filter(|_| number("x-ratelimit-remaining") == Some(0));
    number(RETRY_AFTER.as_str()).map(|seconds| 1000 * seconds).or(renewal.map(|at| 1000 * at - now))
}

fn request(target: &Target, body: &str) -> serde_json::Result<RequestBuilder> {
    let post = |address: &Address| {
        target.client.post(address.url()).header(CONTENT_TYPE, "application/json").body(body.to_owned())
    };
    Ok(match &target.kind {
        Kind::Slack(address) => post(address),
        Kind::Statuses(forge, identity) => {
            forge.request(&target.client, &serde_json::from_str(body)?, identity)
        }
        Kind::Webhook(address, secret) => {
            let (event, time): (serde_json::Value, _) =
                (serde_json::from_str(body)?, (now() / 1000).to_string());
            let id = event["id"].as_str().unwrap_or_default();
            let mut signer = standard_signer(secret, id, &time);
            signer.update(body.as_bytes());
            let signature = format!("v1,{}", STANDARD.encode(signer.sign()));
            post(address)
                .header("webhook-id", id)
                .header("webhook-timestamp", time)
                .header("webhook-signature", signature)
        }
    })
}

#[test]
fn a_pause_is_read_as_github_gives_it() {
    let pause = |headers: &[(&str, &str)]| {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        pause(&headers.collect(), 1_800_000_000_000)
    };
    let quota = |left| [("x-ratelimit-remaining", left), ("x-ratelimit-reset", "1800003000")];
    assert_eq!([pause(&quota("0")), pause(&quota("7"))], [Some(3_000_000), None]);
    assert_eq!(pause(&[("retry-after", "900")]), Some(900_000));
}
