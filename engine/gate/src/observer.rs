//! Progress reports from long-running work.

/// Is told which step runs and how far it has come.
// RENAME: ProgressObserver
pub trait Observer {
    fn step(&mut self, name: &'static str);
    fn progress(&mut self, done: u64, total: u64);
}
