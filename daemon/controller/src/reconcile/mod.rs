//! Makes every job build and serve what its spec asks for.
//!
//! The design is level-triggered: an event only wakes a job's controller. That task ([`job`]) observes the job
//! ([`observer`]), lets a pure function pick the next step ([`policy`]), carries the step out, and observes again.
//! The other modules are the parts that all jobs share. [`Daemon`] starts them, and is the binary's handle to them.

mod announce;
mod daemon;
mod job;
mod memory;
mod observer;
mod phase;
mod policy;
mod registry;
mod rollback_slot;
mod source_reader;
mod source_state;
mod status;
mod tasks;
mod upkeep;
mod uploads;
mod upstream;

pub use self::daemon::{Daemon, DaemonSetup};
pub use self::phase::Phase;
pub use self::source_state::SourceStatus;
pub use self::status::JobStatus;
