//! Progress reports from long-running work.

/// Is told which step runs and how far it has come.
pub trait ProgressObserver {
    fn step(&mut self, name: &'static str);
    fn progress(&mut self, done: u64, total: u64);
}
