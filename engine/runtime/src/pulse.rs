use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// Lets another thread tell a step that never ends from an engine that is idle or busy.
#[derive(Clone, Default)]
pub struct Pulse(Arc<AtomicU64>);

impl Pulse {
    /// One at a time.
    pub fn step<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.fetch_add(1, Ordering::Relaxed);
        let result = work();
        self.0.fetch_add(1, Ordering::Relaxed);
        result
    }

    /// A number that no other step has.
    pub fn under_way(&self) -> Option<u64> {
        Some(self.0.load(Ordering::Relaxed)).filter(|count| count % 2 == 1)
    }
}
