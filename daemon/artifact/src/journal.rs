//! A build's steps, progress and log, as a stream of events. The daemon stores them, and the CLI prints them.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use enginery_base::host;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::pin::HubPin;

/// Progress is reported at most this often.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// A step of a build that has ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BuildStep {
    pub name: String,
    pub seconds: f64,
    /// The peak of the process that ran the step, with its mapped files. This is null where the system does not tell.
    pub peak_memory_bytes: Option<u64>,
}

/// Something that happened in a build. A pod writes these into its log, for the daemon to read.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BuildEvent {
    /// The step of this name has begun.
    Began(String),
    Ended(BuildStep),
    Progress(Progress),
    Log(String),
    /// A revision on the Hub has been resolved. Later builds of the job keep to it.
    Pinned(HubPin),
    /// An earlier version compiled the engine with this id and digest from a misread config, so it is a wrong model.
    Misread {
        engine: String,
        sha256: String,
    },
}

/// How far the current step is.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Progress {
    pub done: u64,
    pub total: u64,
    /// An estimate from the rate so far.
    pub seconds_left: Option<u64>,
}

/// The sending end of a build's events. It also times the steps.
#[derive(Clone)]
pub struct Journal {
    events: UnboundedSender<BuildEvent>,
    steps: Arc<Mutex<StepTimer>>,
}

#[derive(Default)]
struct StepTimer {
    ended: Vec<BuildStep>,
    current: Option<RunningStep>,
    /// The current step's peak memory, if a child process has reported one.
    child_peak_bytes: Option<u64>,
    last_progress_at: Option<Instant>,
    first_progress: Option<ProgressSample>,
}

struct RunningStep {
    name: String,
    began_at: Instant,
}

/// The point from which the rate is measured. A download that resumes does not start at zero.
#[derive(Clone, Copy)]
struct ProgressSample {
    time: Instant,
    done: u64,
    total: u64,
}

impl ProgressSample {
    /// Returns `None` while nothing has been done since this sample.
    fn estimate_seconds_left(&self, done: u64) -> Option<u64> {
        let remaining = self.total.saturating_sub(done);
        let seconds = self.time.elapsed().as_secs_f64() * remaining as f64 / (done - self.done) as f64;
        if seconds.is_finite() { Some(seconds.ceil() as u64) } else { None }
    }
}

impl Journal {
    /// Runs `work` with a new journal, and `consume` with that journal's events. The result is returned only once
    /// `consume` has had them all.
    pub async fn run<Work: Future, Consumer: Future<Output = ()>>(
        work: impl FnOnce(Self) -> Work,
        consume: impl FnOnce(UnboundedReceiver<BuildEvent>) -> Consumer,
    ) -> Work::Output {
        let (sender, receiver) = unbounded_channel();
        let journal = Self { events: sender, steps: Arc::default() };
        let work = async move {
            let result = work(journal.clone()).await;
            journal.end_step();
            result
        };
        let (result, ()) = tokio::join!(work, consume(receiver));
        result
    }

    pub fn send(&self, event: BuildEvent) {
        // A consumer may have left. The build goes on, as its result has all that matters.
        let _ = self.events.send(event);
    }

    pub fn log(&self, line: impl Into<String>) {
        self.send(BuildEvent::Log(line.into()));
    }

    /// Ends the current step, and begins the one of this name.
    pub fn begin_step(&self, name: &str) {
        self.end_step();
        self.steps.lock().unwrap().current =
            Some(RunningStep { name: name.into(), began_at: Instant::now() });
        self.send(BuildEvent::Began(name.into()));
    }

    /// Records the current step's peak memory, where a child process ran it.
    pub fn set_peak_memory(&self, bytes: Option<u64>) {
        self.steps.lock().unwrap().child_peak_bytes = bytes;
    }

    pub fn progress(&self, done: u64, total: u64) {
        let mut steps = self.steps.lock().unwrap();
        // Another total, or a count that has gone back, means that other work has begun within the step.
        let first = match steps.first_progress {
            Some(first) if first.total == total && first.done <= done => first,
            _ => ProgressSample { time: Instant::now(), done, total },
        };
        steps.first_progress = Some(first);

        let is_due = steps.last_progress_at.is_none_or(|last| last.elapsed() >= PROGRESS_INTERVAL);
        if is_due || done == total {
            steps.last_progress_at = Some(Instant::now());
            self.send(BuildEvent::Progress(Progress {
                done,
                total,
                seconds_left: first.estimate_seconds_left(done),
            }));
        }
    }

    /// Ends the current step, and returns all steps so far.
    pub fn end_step(&self) -> Vec<BuildStep> {
        let mut steps = self.steps.lock().unwrap();
        steps.first_progress = None;
        if let Some(RunningStep { name, began_at }) = steps.current.take() {
            let peak_memory_bytes = steps.child_peak_bytes.take().or_else(host::take_peak_memory);
            let step = BuildStep {
                name,
                seconds: began_at.elapsed().as_millis() as f64 / 1000.0,
                peak_memory_bytes,
            };
            steps.ended.push(step.clone());
            self.send(BuildEvent::Ended(step));
        }
        steps.ended.clone()
    }
}
