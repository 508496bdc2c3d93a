//! Continuous batching: one thread runs the tokens of all requests through the model together.
//!
//! - A *task* is a request inside the scheduler.
//! - A *lane* is one sequence of a task in one slot of the KV cache: its prompt, one of its replies, or a beam.
//! - A *step* admits waiting tasks, fills a batch from the lanes, decodes it, and samples from the logits.

mod draft_model;
#[cfg(test)]
mod fake_backend;
mod lane;
mod prefix_cache;
mod scheduler;
mod sequence;
mod speculation;
mod task;
#[cfg(test)]
mod tests;

pub use draft_model::DraftModel;
pub use scheduler::Scheduler;
pub use task::Task;
