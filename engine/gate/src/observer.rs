//! Progress reports from long-running work.

/// Receives the name of each step as it starts, and the progress within that step.
pub trait ProgressObserver {
    fn step(&mut self, name: &'static str);
    fn progress(&mut self, done: u64, total: u64);
}
