//! Counts failures, and says when to try again. All times and delays are in milliseconds.

use enginery_artifact::LaunchSettings;
use enginery_base::error::{Error, ErrorClass};

/// After this many failed attempts, a job shows as failed.
pub const MAX_ATTEMPTS: u32 = 5;
pub const MAX_BACKOFF_MILLISECONDS: i64 = 60_000;
/// A replica's failures are forgotten once it has had none for this long.
const FAILURE_MEMORY_MILLISECONDS: i64 = 300_000;

/// Returns 1 s after the first failure, and twice as long after each further one.
pub fn backoff(failures: u32) -> i64 {
    (500 << failures.min(10)).min(MAX_BACKOFF_MILLISECONDS)
}

/// Returns how long after a failed attempt the next one starts, or `None` if there is to be no other.
pub fn retry_delay(class: ErrorClass, attempt: u32) -> Option<i64> {
    match class {
        ErrorClass::Stall | ErrorClass::Denied | ErrorClass::Usage => None,
        ErrorClass::Retry if attempt >= MAX_ATTEMPTS => None,
        ErrorClass::Retry | ErrorClass::Wait | ErrorClass::Unreachable => Some(backoff(attempt)),
    }
}

/// Whether `time` lies between shortly before `since` and `now`. A later time means that the clock was set back.
fn is_recent(time: i64, since: i64, now: i64) -> bool {
    (since - FAILURE_MEMORY_MILLISECONDS..=now).contains(&time)
}

/// The recent failures of replicas with the same launch settings.
#[derive(Debug, Clone)]
pub struct ReplicaFailure {
    pub launch: LaunchSettings,
    /// The error of the last failure.
    pub error: Error,
    /// A count of 1 is a single crash: the replica restarts at once, and the job does not show as failed.
    pub count: u32,
    pub failed_at: i64,
    pub retry_at: i64,
}

#[derive(Clone, Copy)]
pub enum FailureKind {
    /// The job's last replica died after it had served.
    Crash,
    /// The replicas never became ready.
    FailedStart { began_at: i64 },
}

impl ReplicaFailure {
    /// Adds a failure to `failures`, and drops those that are no longer recent.
    pub fn record(
        failures: &mut Vec<Self>,
        launch: LaunchSettings,
        error: Error,
        kind: FailureKind,
        now: i64,
    ) {
        // A failed start counts as at least two failures, so that it gets a backoff and shows as failed at once.
        let (min_count, failing_since) = match kind {
            FailureKind::Crash => (1, now),
            // However long the start took, that time does not count as time without a failure.
            FailureKind::FailedStart { began_at } => (2, began_at),
        };
        failures.retain(|failure| is_recent(failure.failed_at, failing_since, now));
        let previous = failures.extract_if(.., |failure| failure.launch == launch).next();
        // A lack of memory or of a node is not the release's fault, so it does not add to the count of crashes.
        let previous_count = match previous {
            Some(previous) if previous.error.class.is_transient() == error.class.is_transient() => {
                previous.count
            }
            _ => 0,
        };
        let count = (previous_count + 1).max(min_count);
        let retry_at = if count == 1 { now } else { now + backoff(count - 1) };
        failures.push(Self { launch, error, count, failed_at: now, retry_at });
    }
}

/// Slows down the replacement of single replicas that keep dying while others serve.
#[derive(Default)]
pub struct ReplacementBackoff {
    /// How many replacements there were in a row.
    count: u32,
    last_at: i64,
}

impl ReplacementBackoff {
    /// Returns the time from which the next replacement may start, or 0 if it need not wait.
    pub fn next_at(&self, now: i64) -> i64 {
        if is_recent(self.last_at, now, now) { self.last_at + backoff(self.count) } else { 0 }
    }

    /// Counts a replacement that has just ended.
    pub fn record(&mut self, began_at: i64, now: i64) {
        self.count = if is_recent(self.last_at, began_at, now) { self.count + 1 } else { 1 };
        self.last_at = now;
    }
}

/// The attempts to repair a release, or to gate it again, from the spec that it came from.
#[derive(Debug, Clone)]
pub struct Attempts {
    /// The build that made the release.
    pub build: i64,
    /// The job's goal when the last attempt began. `enginery rebuild` changes the goal, and so resets the attempts.
    pub goal: Option<String>,
    pub is_running: bool,
    pub failures: u32,
    /// The error of the last attempt that failed.
    pub error: Option<Error>,
    pub retry_at: Option<i64>,
}

impl Attempts {
    /// Returns the `earlier` attempts with one more, which is running.
    pub fn begin(build: i64, goal: Option<String>, earlier: Option<&Self>) -> Self {
        Self {
            build,
            goal,
            is_running: true,
            failures: earlier.map_or(0, |earlier| earlier.failures),
            error: earlier.and_then(|earlier| earlier.error.clone()),
            retry_at: None,
        }
    }

    pub fn record_failure(&mut self, error: Error, now: i64) {
        self.is_running = false;
        self.failures += 1;
        self.retry_at = retry_delay(error.class, self.failures).map(|delay| now + delay);
        self.error = Some(error);
    }

    /// Whether these attempts still count for the release of `build`, now that the job has this `goal`.
    pub fn apply_to(&self, build: i64, goal: &Option<String>) -> bool {
        self.build == build && (self.is_running || self.goal == *goal)
    }
}

/// Returns the time from which an attempt may start after these, or `None` if none is to start. The first attempt gets
/// 0, which means at once.
pub fn next_attempt_at(attempts: Option<&Attempts>) -> Option<i64> {
    match attempts {
        None => Some(0),
        Some(attempts) if attempts.is_running => None,
        Some(attempts) => attempts.retry_at,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delays_in_seconds(class: ErrorClass) -> Vec<i64> {
        (1..=8).map(|attempt| retry_delay(class, attempt).unwrap_or(0) / 1000).collect()
    }

    #[test]
    fn only_transient_faults_are_retried_without_end() {
        assert_eq!(delays_in_seconds(ErrorClass::Stall), [0; 8]);
        assert_eq!(delays_in_seconds(ErrorClass::Retry), [1, 2, 4, 8, 0, 0, 0, 0]);
        assert_eq!(delays_in_seconds(ErrorClass::Unreachable), [1, 2, 4, 8, 16, 32, 60, 60]);
    }

    #[test]
    fn replacements_slow_down_until_the_replicas_last() {
        let start = 1_000_000;
        let mut replacements = ReplacementBackoff::default();
        assert_eq!(replacements.next_at(start), 0);
        replacements.record(start, start);
        assert_eq!(replacements.next_at(start), start + 1000);
        replacements.record(start + 1000, start + 1000);
        assert_eq!(replacements.next_at(start + 1000), start + 3000);
        assert_eq!(replacements.next_at(start + 400_000), 0);
        // The clock was set back.
        assert_eq!(replacements.next_at(start - 1), 0);
    }
}
