//! Shows progress on standard error: a bar on a terminal, and elsewhere only a line for each step.

use std::time::Duration;

use bytesize::ByteSize;
use enginery_artifact::{BuildEvent, Progress};
use enginery_base::terminal::sanitize;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::sync::mpsc::UnboundedReceiver;

use super::{print, show};

/// The number of positions that a bar can take.
const RESOLUTION: f64 = 1000.0;
const SPINNER_INTERVAL: Duration = Duration::from_millis(120);

/// A line of progress, which disappears when it is dropped.
pub struct ProgressLine(ProgressBar);

impl ProgressLine {
    pub fn new() -> Self {
        let bar = ProgressBar::new(RESOLUTION as u64).with_finish(ProgressFinish::AndClear);
        bar.enable_steady_tick(SPINNER_INTERVAL);
        let bar = Self(bar);
        bar.show("", None, String::new());
        bar
    }

    /// Shows a step, with a bar if it is known how much of it is done.
    pub fn show(&self, step: &str, fraction_done: Option<f64>, detail: String) {
        let template = match fraction_done {
            Some(_) => "{spinner} {prefix:10} [{bar:30}] {percent:>3}% {msg}",
            None => "{spinner} {prefix:10} {msg}",
        };
        let style = ProgressStyle::with_template(template).expect("both templates are valid");
        self.0.set_style(style.progress_chars("=> "));
        self.0.set_prefix(sanitize(step));
        self.0.set_message(detail);
        self.0.set_position((fraction_done.unwrap_or(0.0) * RESOLUTION) as u64);
    }

    /// Prints a line that stays, above the bar.
    pub fn note(&self, line: &str) {
        self.0.suspend(|| print::note(line));
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum StepTimes {
    Shown,
    Hidden,
}

/// Shows a build's events until it ends.
pub async fn follow(mut events: UnboundedReceiver<BuildEvent>, step_times: StepTimes) {
    let bar = ProgressLine::new();
    let mut step = String::new();
    while let Some(event) = events.recv().await {
        match event {
            BuildEvent::Began(name) => {
                step = name;
                bar.show(&step, None, String::new());
            }
            BuildEvent::Progress(Progress { done, total, seconds_left }) => {
                let counts_bytes = ["fetch", "compile"].contains(&step.as_str());
                let detail = if counts_bytes {
                    format!("{} of {}", ByteSize(done), ByteSize(total))
                } else {
                    show::time_left(seconds_left)
                };
                bar.show(&step, Some(done as f64 / total.max(1) as f64), detail);
            }
            BuildEvent::Ended(step) if step_times == StepTimes::Shown => {
                bar.note(&format!("{} took {:.1} s", step.name, step.seconds))
            }
            BuildEvent::Log(line) => bar.note(&line),
            BuildEvent::Ended(_) | BuildEvent::Pinned(_) | BuildEvent::Misread { .. } => {}
        }
    }
}
