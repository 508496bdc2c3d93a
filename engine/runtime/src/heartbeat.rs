//! A counter by which a watchdog sees that a step of the model hangs.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// Lets another thread tell a step that never ends from an engine that is idle or busy. The counter goes up when a step
/// starts and again when it ends, so it is odd during a step.
#[derive(Clone, Default)]
pub struct Heartbeat(Arc<AtomicU64>);

/// Counts the end of a step when it is dropped, so that a step that panics ends too.
struct StepGuard<'a>(&'a AtomicU64);

impl Drop for StepGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

impl Heartbeat {
    /// Runs `work` as one step. Steps must not overlap.
    pub fn step<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.fetch_add(1, Ordering::Relaxed);
        let _guard = StepGuard(&self.0);
        work()
    }

    /// A number that identifies the step in progress, or `None` between steps.
    pub fn current_step(&self) -> Option<u64> {
        let count = self.0.load(Ordering::Relaxed);
        if count % 2 == 1 { Some(count) } else { None }
    }
}

#[test]
fn a_step_that_panics_has_ended() {
    let heartbeat = Heartbeat::default();
    assert!(std::panic::catch_unwind(|| heartbeat.step(|| panic!())).is_err());
    assert_eq!(heartbeat.current_step(), None);
    assert!(heartbeat.step(|| heartbeat.current_step()).is_some());
}
