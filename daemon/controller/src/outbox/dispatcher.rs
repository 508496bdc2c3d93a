//! Delivers one target's queued messages, each at least once.

use std::sync::Arc;
use std::time::Duration;

use enginery_base::clock::now;
use enginery_base::error::{Result, root_cause};
use reqwest::StatusCode;
use reqwest::header::{HeaderMap, RETRY_AFTER};

use super::target::NotificationTarget;
use crate::store::{QueuedMessage, Store};

const DELAY_AFTER_STORE_ERROR: Duration = Duration::from_secs(5);
const MAX_BACKOFF_MILLISECONDS: i64 = 300_000;
/// The longest wait that a target can ask for. GitHub's quotas renew every hour, and it may ban whoever asks sooner.
const MAX_DELAY_MILLISECONDS: i64 = 3_660_000;
/// A commit status is given up when it is rejected at this attempt or a later one. One rejection is not enough, because
/// GitLab answers 400 both to a wrong status and when it fails to save one.
const ATTEMPTS_FOR_REJECTED_STATUS: u32 = 3;
/// A commit status is given up at this age, because its commit may be gone for good.
const MAX_STATUS_AGE_MILLISECONDS: i64 = 86_400_000;

pub struct Dispatcher {
    target: Arc<NotificationTarget>,
    store: Store,
    /// The id of the last message that was delivered or given up. If that message cannot be deleted, as on a full disk,
    /// this keeps it from being sent again.
    last_finished_id: Option<i64>,
}

struct DeliveryFailure {
    cause: String,
    status: Option<StatusCode>,
    /// How many milliseconds the target has asked us to wait.
    requested_delay: Option<i64>,
}

impl Dispatcher {
    pub fn new(target: Arc<NotificationTarget>, store: Store) -> Self {
        Self { target, store, last_finished_id: None }
    }

    /// Delivers messages as they become due. It never returns.
    pub async fn run(mut self) {
        loop {
            let delay = self.dispatch_next().await.unwrap_or_else(|error| {
                tracing::warn!("{}: {error}", self.target.name);
                DELAY_AFTER_STORE_ERROR
            });
            if !delay.is_zero() {
                let _ = tokio::time::timeout(delay, self.target.wake.notified()).await;
            }
        }
    }

    /// Tries to deliver the next message if it is due. Returns how long there is nothing to do.
    async fn dispatch_next(&mut self) -> Result<Duration> {
        let Some(message) = self.store.next_message(&self.target.name).await? else {
            return Ok(Duration::MAX);
        };
        // A time further off than any delay means that the clock was set back, so such a message is due too.
        let due_in = message.due_at - now();
        if (1..=MAX_DELAY_MILLISECONDS).contains(&due_in) {
            return Ok(Duration::from_millis(due_in as u64));
        }
        if self.last_finished_id != Some(message.id)
            && let Err(failure) = self.send(&message).await
        {
            if !self.should_give_up(&message, &failure) {
                self.retry_later(&message, &failure).await?;
                return Ok(Duration::ZERO);
            }
            tracing::warn!("{}: {}; this status is given up", self.target.name, failure.cause);
        }
        self.last_finished_id = Some(message.id);
        self.store.delete_message(message.id).await?;
        Ok(Duration::ZERO)
    }

    async fn send(&self, message: &QueuedMessage) -> Result<(), DeliveryFailure> {
        let failed = |cause: String| DeliveryFailure { cause, status: None, requested_delay: None };
        let request = self.target.request(&message.body).map_err(|cause| failed(cause.to_string()))?;
        let reply = request
            .send()
            .await
            .map_err(|cause| failed(format!("no answer: {}", root_cause(&cause.without_url()))))?;
        if reply.status().is_success() {
            return Ok(());
        }
        let status = reply.status();
        Err(DeliveryFailure {
            cause: format!("the answer is {status}"),
            status: Some(status),
            requested_delay: requested_delay(reply.headers(), now()),
        })
    }

    /// Only commit statuses are ever given up. Webhooks and Slack messages are retried without end.
    fn should_give_up(&self, message: &QueuedMessage, failure: &DeliveryFailure) -> bool {
        if !self.target.takes_commit_statuses() {
            return false;
        }
        let is_rejected =
            matches!(failure.status, Some(StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY));
        let is_expired = now() - message.created_at > MAX_STATUS_AGE_MILLISECONDS;
        is_expired || (is_rejected && message.attempts + 1 >= ATTEMPTS_FOR_REJECTED_STATUS)
    }

    async fn retry_later(&self, message: &QueuedMessage, failure: &DeliveryFailure) -> Result<()> {
        let DeliveryFailure { cause, status, requested_delay } = failure;
        let backoff = (1000 << message.attempts.min(10)).min(MAX_BACKOFF_MILLISECONDS);
        let delay = requested_delay.unwrap_or(0).clamp(backoff, MAX_DELAY_MILLISECONDS);
        tracing::warn!("{}: {cause}; trying again in {} s", self.target.name, delay / 1000);
        self.store.postpone_message(message.id, now() + delay, cause).await?;
        // The target's other messages would meet the same rate limit, so the whole dispatcher waits.
        if requested_delay.is_some() || *status == Some(StatusCode::TOO_MANY_REQUESTS) {
            tokio::time::sleep(Duration::from_millis(delay as u64)).await;
        }
        Ok(())
    }
}

/// Returns how many milliseconds a reply's headers ask us to wait. GitHub may report a spent quota without
/// `Retry-After`, and give only the time at which the quota renews.
fn requested_delay(headers: &HeaderMap, now: i64) -> Option<i64> {
    let number = |name: &str| headers.get(name)?.to_str().ok()?.parse::<u32>().ok().map(i64::from);
    if let Some(seconds) = number(RETRY_AFTER.as_str()) {
        return Some(1000 * seconds);
    }
    if number("x-ratelimit-remaining") != Some(0) {
        return None;
    }
    Some(1000 * number("x-ratelimit-reset")? - now)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delay_for(headers: &[(&str, &str)]) -> Option<i64> {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        requested_delay(&headers.collect(), 1_800_000_000_000)
    }

    #[test]
    fn a_delay_is_read_as_github_gives_it() {
        let quota = |left| [("x-ratelimit-remaining", left), ("x-ratelimit-reset", "1800003000")];
        assert_eq!(delay_for(&quota("0")), Some(3_000_000));
        assert_eq!(delay_for(&quota("7")), None);
        assert_eq!(delay_for(&[("retry-after", "900")]), Some(900_000));
    }
}
