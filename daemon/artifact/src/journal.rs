//! What a build tells of itself: to SQLite in the daemon, to the terminal in the CLI.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use enginery_base::host;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::pin::Pin;

const PROGRESS_PAUSE: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Step {
    pub name: String,
    pub seconds: f64,
    /// Of the process that ran it, mapped files included. Null where the system does not tell.
    pub peak_memory_bytes: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Event {
    Began(String),
    Ended(Step),
    Progress(Progress),
    Log(String),
    Pinned(Pin),
}

/// Of the current step.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Progress {
    pub done: u64,
    pub total: u64,
    /// At the pace so far.
    pub seconds_left: Option<u64>,
}

#[derive(Clone)]
pub struct Journal {
    events: UnboundedSender<Event>,
    book: Arc<Mutex<Book>>,
}

#[derive(Default)]
struct Book {
    ended: Vec<Step>,
    current: Option<(String, Instant)>,
    peak: Option<u64>,
    last_progress: Option<Instant>,
    /// The first progress of this total in the current step: one that resumes does not start at zero.
    pace: Option<(Instant, u64, u64)>,
}

impl Journal {
    /// Runs `work` with a journal whose events `hear` gets in order, all of them before the result.
    pub async fn keep<Work: Future, Hearing: Future<Output = ()>>(
        work: impl FnOnce(Self) -> Work,
        hear: impl FnOnce(UnboundedReceiver<Event>) -> Hearing,
    ) -> Work::Output {
        let (events, receiver) = unbounded_channel();
        let journal = Self { events, book: Arc::default() };
        let work = async move {
            let result = work(journal.clone()).await;
            journal.finish();
            result
        };
        tokio::join!(work, hear(receiver)).0
    }

    pub fn send(&self, event: Event) {
        // A listener that has left misses nothing that the result lacks.
        let _ = self.events.send(event);
    }

    pub fn log(&self, line: impl Into<String>) {
        self.send(Event::Log(line.into()));
    }

    /// Ends the current step, and begins this one.
    pub fn step(&self, name: &str) {
        self.finish();
        self.book.lock().unwrap().current = Some((name.into(), Instant::now()));
        self.send(Event::Began(name.into()));
    }

    /// The current step's peak memory, where a child ran it.
    pub fn peak(&self, bytes: Option<u64>) {
        self.book.lock().unwrap().peak = bytes;
    }

    pub fn progress(&self, done: u64, total: u64) {
        let Book { last_progress: last, pace, .. } = &mut *self.book.lock().unwrap();
        let known = pace.filter(|(_, first, other)| *other == total && *first <= done);
        let (since, first, _) = *pace.insert(known.unwrap_or((Instant::now(), done, total)));
        if done == total || last.is_none_or(|last| last.elapsed() >= PROGRESS_PAUSE) {
            *last = Some(Instant::now());
            let left =
                since.elapsed().as_secs_f64() * total.saturating_sub(done) as f64 / (done - first) as f64;
            self.send(Event::Progress(Progress {
                done,
                total,
                seconds_left: left.is_finite().then_some(left.ceil() as u64),
            }));
        }
    }

    /// Ends the current step, and returns all so far.
    pub fn finish(&self) -> Vec<Step> {
        let mut book = self.book.lock().unwrap();
        book.pace = None;
        if let Some((name, began)) = book.current.take() {
            let peak_memory_bytes = book.peak.take().or_else(host::take_peak_memory);
            let step = Step { name, seconds: began.elapsed().as_millis() as f64 / 1000.0, peak_memory_bytes };
            book.ended.push(step.clone());
            self.send(Event::Ended(step));
        }
        book.ended.clone()
    }
}
