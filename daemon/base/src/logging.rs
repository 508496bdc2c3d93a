//! The process's log on standard error, as text or as JSON lines.

use std::io::{IsTerminal, stderr};
use std::sync::OnceLock;

use tracing_subscriber::EnvFilter;

#[derive(Debug, Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

static FORMAT: OnceLock<LogFormat> = OnceLock::new();

/// Starts logging. `ENGINERY_LOG` can set the filter.
pub fn start(format: LogFormat) {
    let filter = EnvFilter::try_from_env("ENGINERY_LOG").unwrap_or_else(|_| "error,enginery=info".into());
    let subscriber = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(stderr)
        .with_target(false)
        .log_internal_errors(false);
    match FORMAT.get_or_init(|| format) {
        LogFormat::Text => {
            let use_color = stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
            subscriber.with_ansi(use_color).init();
        }
        LogFormat::Json => subscriber.json().flatten_event(true).init(),
    }
}

pub fn is_json() -> bool {
    FORMAT.get() == Some(&LogFormat::Json)
}

/// Copies a line of a job's log into the process's log. In JSON, a prefix such as `error: ` becomes the level.
pub fn log_job_line(job: &str, build: Option<i64>, line: &str) {
    if !is_json() {
        tracing::info!("{job}: {}", crate::terminal::sanitize(line));
    } else if let Some(message) = line.strip_prefix("error: ") {
        tracing::error!(job, build, "{message}");
    } else if let Some(message) = line.strip_prefix("warning: ") {
        tracing::warn!(job, build, "{message}");
    } else {
        tracing::info!(job, build, "{line}");
    }
}
