//! Clients that chat without a pause. A request that fails, fails the test.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::JoinHandle;

use super::{Web, until};

pub struct Load {
    shared: Arc<(AtomicBool, AtomicUsize)>,
    clients: Vec<JoinHandle<Vec<String>>>,
}

impl Load {
    /// One client for each name.
    pub fn on(web: &Web, models: &[&'static str]) -> Self {
        let shared = Arc::<(AtomicBool, AtomicUsize)>::default();
        let clients = models.iter().map(|&model| {
            let (web, shared) = (web.clone(), shared.clone());
            std::thread::spawn(move || {
                let mut said = Vec::new();
                while !shared.0.load(Ordering::SeqCst) {
                    said.push(web.chat(model).said());
                    said.dedup();
                    shared.1.fetch_add(1, Ordering::SeqCst);
                    std::thread::sleep(std::time::Duration::from_millis(5));
                }
                said
            })
        });
        let load = Self { clients: clients.collect(), shared };
        load.goes_on();
        load
    }

    /// Waits for some more replies.
    pub fn goes_on(&self) {
        let before = self.shared.1.load(Ordering::SeqCst);
        until(|| self.shared.1.load(Ordering::SeqCst), |now| *now >= before + 10 * self.clients.len());
    }

    /// What each client heard, without repeats in a row.
    pub fn end(mut self) -> Vec<Vec<String>> {
        self.goes_on();
        self.shared.0.store(true, Ordering::SeqCst);
        self.clients.drain(..).map(|client| client.join().expect("no request fails")).collect()
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.shared.0.store(true, Ordering::SeqCst);
    }
}
