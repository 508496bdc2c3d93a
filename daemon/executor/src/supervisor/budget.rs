//! The memory that replicas may have together, by the plans' estimates.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub struct Budget {
    pub total: u64,
    used: Arc<AtomicU64>,
}

pub struct Lease {
    bytes: u64,
    used: Arc<AtomicU64>,
}

impl Budget {
    pub fn new(total: u64) -> Self {
        Self { total, used: Arc::default() }
    }

    /// By replicas that start, serve or drain.
    pub fn used(&self) -> u64 {
        self.used.load(Ordering::SeqCst)
    }

    pub fn lease(&self, bytes: u64) -> Option<Lease> {
        let within = |used: u64| used.checked_add(bytes).filter(|after| *after <= self.total);
        self.used.fetch_update(Ordering::SeqCst, Ordering::SeqCst, within).ok()?;
        Some(Lease { bytes, used: self.used.clone() })
    }
}

impl Lease {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.used.fetch_sub(self.bytes, Ordering::SeqCst);
    }
}
