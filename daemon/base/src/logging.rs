//! The process's log on standard error, as text or as JSON lines.

use std::io::{IsTerminal, stderr};
use std::sync::OnceLock;

use tracing_subscriber::EnvFilter;

#[derive(Debug, Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

static FORMAT: OnceLock<Format> = OnceLock::new();

pub fn start(format: Format) {
    let filter = EnvFilter::try_from_env("ENGINERY_LOG").unwrap_or_else(|_| "error,enginery=info".into());
    let log = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(stderr)
        .with_target(false)
        .log_internal_errors(false);
    match FORMAT.get_or_init(|| format) {
        Format::Text => {
            log.with_ansi(stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none()).init()
        }
        Format::Json => log.json().flatten_event(true).init(),
    }
}

pub fn is_json() -> bool {
    FORMAT.get() == Some(&Format::Json)
}

/// A line of a job's own log.
pub fn of_job(job: &str, build: Option<i64>, line: &str) {
    match (line.strip_prefix("error: "), line.strip_prefix("warning: ")) {
        _ if !is_json() => tracing::info!("{job}: {}", crate::terminal::plain(line)),
        (Some(line), _) => tracing::error!(job, build, "{line}"),
        (_, Some(line)) => tracing::warn!(job, build, "{line}"),
        _ => tracing::info!(job, build, "{line}"),
    }
}
