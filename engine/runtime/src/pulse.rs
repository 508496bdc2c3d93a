use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// Lets another thread tell a step that never ends from an engine that is idle or busy.
#[derive(Clone, Default)]
pub struct Pulse(Arc<AtomicU64>);

impl Pulse {
    /// One at a time.
    pub fn step<T>(&self, work: impl FnOnce() -> T) -> T {
        struct End<'a>(&'a AtomicU64);
        impl Drop for End<'_> {
            fn drop(&mut self) {
                self.0.fetch_add(1, Ordering::Relaxed);
            }
        }
        self.0.fetch_add(1, Ordering::Relaxed);
        let _end = End(&self.0);
        work()
    }

    /// A number that no other step has.
    pub fn under_way(&self) -> Option<u64> {
        Some(self.0.load(Ordering::Relaxed)).filter(|count| count % 2 == 1)
    }
}

#[test]
fn a_step_that_panics_has_ended() {
    let pulse = Pulse::default();
    assert!(std::panic::catch_unwind(|| pulse.step(|| panic!())).is_err());
    assert_eq!((pulse.under_way(), pulse.step(|| pulse.under_way().is_some())), (None, true));
}
