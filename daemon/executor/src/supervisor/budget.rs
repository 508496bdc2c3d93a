//! The memory that replicas may have together, by the plans' estimates.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub struct MemoryBudget {
    pub total: u64,
    used: Arc<AtomicU64>,
}

/// A share of the budget, which goes back when this is dropped.
pub struct MemoryLease {
    bytes: u64,
    used: Arc<AtomicU64>,
}

impl MemoryBudget {
    pub fn new(total: u64) -> Self {
        Self { total, used: Arc::default() }
    }

    /// Returns the bytes that are leased to replicas that start, serve or drain.
    pub fn used(&self) -> u64 {
        self.used.load(Ordering::SeqCst)
    }

    /// Returns `None` if the budget has not that much left.
    pub fn lease(&self, bytes: u64) -> Option<MemoryLease> {
        let add_if_it_fits = |used: u64| used.checked_add(bytes).filter(|after| *after <= self.total);
        self.used.fetch_update(Ordering::SeqCst, Ordering::SeqCst, add_if_it_fits).ok()?;
        Some(MemoryLease { bytes, used: self.used.clone() })
    }
}

impl MemoryLease {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for MemoryLease {
    fn drop(&mut self) {
        self.used.fetch_sub(self.bytes, Ordering::SeqCst);
    }
}
