//! The daemon's SQLite database, and the types that it records.
//!
//! [`Store`] is the handle. Each of the other modules adds the queries for one subject to it. All times are in
//! milliseconds since the epoch.

mod apply;
mod blocker;
mod builds;
mod content;
mod database;
mod history;
mod holds;
mod job_record;
mod job_update;
mod jobs;
mod logs;
mod outbox;
mod recorded;
mod refutation;
mod release;
mod releases;
mod renames;
mod upgrade;
mod upstream;

pub use self::apply::NameClaim;
pub use self::blocker::Blocker;
pub use self::builds::{BuildRecord, BuildState, NewBuild, PinnedSpec};
pub use self::content::ReleaseContent;
pub use self::database::Store;
pub use self::history::JobHistory;
pub use self::job_record::JobRecord;
pub use self::logs::LogLine;
pub use self::outbox::{Announced, Backlog, OutboxMessage, QueuedMessage};
pub use self::recorded::{CurrentRelease, JobRows};
pub use self::release::{EarlierRelease, Provenance, Release, ReleaseCause, has_engine};
pub use self::upstream::{CheckResult, HubPush, UpstreamCheck};
