//! Decides a job's next step from what was observed. Nothing in this module does I/O or reads the clock.

mod candidate;
mod decide;
mod observed;
mod recovery;
mod retry;
mod step;

pub use self::decide::{is_superseded, needed_work, next_step};
pub use self::observed::{Fault, Observed, Residency, RollbackRequest, UnusableRelease};
pub use self::retry::{
    Attempts, FailureKind, MAX_ATTEMPTS, ReplacementBackoff, ReplicaFailure, backoff, retry_delay,
};
pub use self::step::{Fallback, JobStep, Rollback};
