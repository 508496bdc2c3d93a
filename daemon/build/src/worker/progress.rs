//! Reports the worker's steps, progress and log lines to its parent.

use enginery_base::child::send_to_parent;
use enginery_base::host;
use enginery_gate::ProgressObserver;

use crate::protocol::WorkerMessage;

pub fn log(line: String) {
    send_to_parent(&WorkerMessage::Log(line));
}

#[derive(Default)]
pub struct ProgressReporter {
    has_begun_step: bool,
}

impl ProgressObserver for ProgressReporter {
    fn step(&mut self, name: &'static str) {
        // Freed memory goes back to the system, so that it does not count towards the next step's peak.
        enginery_runtime::trim_heaps();
        let peak_bytes = host::take_peak_memory();
        if self.has_begun_step {
            send_to_parent(&WorkerMessage::PeakMemory(peak_bytes));
        }
        self.has_begun_step = true;
        send_to_parent(&WorkerMessage::Step(name.into()));
    }

    fn progress(&mut self, done: u64, total: u64) {
        send_to_parent(&WorkerMessage::Progress { done, total });
    }
}

/// Passes on progress but no steps, for work that repeats its steps within one step of the build.
pub struct WithoutSteps<'a>(pub &'a mut dyn ProgressObserver);

impl ProgressObserver for WithoutSteps<'_> {
    fn step(&mut self, _name: &'static str) {}

    fn progress(&mut self, done: u64, total: u64) {
        self.0.progress(done, total);
    }
}
