//! A bar on a terminal; elsewhere, a line for each step.

use std::time::Duration;

use bytesize::ByteSize;
use enginery_artifact::{Event, Progress};
use enginery_base::terminal::plain;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::sync::mpsc::UnboundedReceiver;

use super::{print, show};

const RESOLUTION: f64 = 1000.0;

pub struct Bar(ProgressBar);

impl Bar {
    pub fn new() -> Self {
        let bar = ProgressBar::new(RESOLUTION as u64).with_finish(ProgressFinish::AndClear);
        bar.enable_steady_tick(Duration::from_millis(120));
        let bar = Self(bar);
        bar.show("", None, String::new());
        bar
    }

    pub fn show(&self, step: &str, share: Option<f64>, detail: String) {
        let template = match share {
            Some(_) => "{spinner} {prefix:10} [{bar:30}] {percent:>3}% {msg}",
            None => "{spinner} {prefix:10} {msg}",
        };
        self.0.set_style(ProgressStyle::with_template(template).expect("it is valid").progress_chars("=> "));
        self.0.set_prefix(plain(step));
        self.0.set_message(detail);
        self.0.set_position((share.unwrap_or(0.0) * RESOLUTION) as u64);
    }

    pub fn note(&self, line: &str) {
        self.0.suspend(|| print::note(line));
    }
}

/// Shows a build's events, with each step's time if `timed`.
pub async fn follow(mut events: UnboundedReceiver<Event>, timed: bool) {
    let (bar, mut step) = (Bar::new(), String::new());
    while let Some(event) = events.recv().await {
        match event {
            Event::Began(name) => {
                step = name;
                bar.show(&step, None, String::new());
            }
            Event::Progress(Progress { done, total, seconds_left }) => {
                let in_bytes = ["fetch", "compile"].contains(&step.as_str());
                let detail = if in_bytes {
                    format!("{} of {}", ByteSize(done), ByteSize(total))
                } else {
                    show::time_left(seconds_left)
                };
                bar.show(&step, Some(done as f64 / total.max(1) as f64), detail);
            }
            Event::Ended(step) if timed => bar.note(&format!("{} took {:.1} s", step.name, step.seconds)),
            Event::Log(line) => bar.note(&line),
            Event::Ended(_) | Event::Pinned(_) | Event::Misread { .. } => {}
        }
    }
}
