//! The daemon's error type. An error has a class, which decides what happens next, and a hint for each problem.

use std::path::Path;
use std::{fmt, io};

use enginery_model::Problem;
pub use enginery_model::nearest;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// SQLite's result codes that point to the disk: `READONLY`, `IOERR`, `FULL` and `CANTOPEN`.
const SQLITE_DISK_CODES: [u32; 4] = [8, 10, 13, 14];

/// Decides whether a failed step is retried, and the exit code of a command.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ErrorClass {
    /// The same spec would fail again, so the step is not retried.
    Stall,
    /// A token or a setting of the process is wrong, so a restart may help.
    Denied,
    /// The failure may be a one-off, so the step is retried a few times.
    Retry,
    /// Disk or memory is short, or a file cannot be written. The step is retried until that ends.
    Wait,
    /// The Hub or the daemon does not answer. The step is retried until it does.
    Unreachable,
    /// The command line, or a file that it names, is wrong.
    Usage,
}

impl ErrorClass {
    /// Whether the cause lies outside the job, so that waiting can end it.
    pub fn is_transient(self) -> bool {
        matches!(self, Self::Wait | Self::Unreachable)
    }
}

/// One or more problems, each with a message and a hint.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Error {
    pub class: ErrorClass,
    pub problems: Vec<Problem>,
}

impl Error {
    pub fn new(class: ErrorClass, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { class, problems: vec![Problem::new(message, hint)] }
    }

    pub fn stall(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(ErrorClass::Stall, message, hint)
    }

    pub fn usage(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(ErrorClass::Usage, message, hint)
    }

    /// Returns a function for `map_err` that classifies an I/O error and names the file that it is about.
    pub fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| {
            use io::ErrorKind::*;
            let (class, hint) = match cause.kind() {
                StorageFull | QuotaExceeded => (ErrorClass::Wait, "free some disk space"),
                NotFound | NotADirectory | IsADirectory => (ErrorClass::Retry, "check the path"),
                PermissionDenied => (ErrorClass::Wait, "check the permissions"),
                ReadOnlyFilesystem => (ErrorClass::Wait, "mount it for writing, or choose another folder"),
                _ => (ErrorClass::Retry, "if this repeats, check the disk"),
            };
            Self::new(class, format!("{}: {cause}", path.display()), hint)
        }
    }

    /// Returns the hints of all problems, one on each line, without consecutive repeats.
    pub fn hint(&self) -> String {
        let mut hints: Vec<&str> = self.problems.iter().map(|problem| problem.hint.as_str()).collect();
        hints.dedup();
        hints.join("\n")
    }

    pub fn exit_code(&self) -> u8 {
        match self.class {
            ErrorClass::Stall | ErrorClass::Denied | ErrorClass::Retry | ErrorClass::Wait => 1,
            ErrorClass::Usage => 2,
            ErrorClass::Unreachable => 3,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let messages: Vec<&str> = self.problems.iter().map(|problem| problem.message.as_str()).collect();
        f.write_str(&messages.join("\n"))
    }
}

impl From<Vec<Problem>> for Error {
    fn from(problems: Vec<Problem>) -> Self {
        Self { class: ErrorClass::Stall, problems }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        vec![problem].into()
    }
}

impl From<enginery_model::Error> for Error {
    fn from(error: enginery_model::Error) -> Self {
        match error {
            enginery_model::Error::Problem(problem) => problem.into(),
            enginery_model::Error::Io { path, source } => Self::io(&path)(source),
        }
    }
}

impl From<sqlx::Error> for Error {
    fn from(cause: sqlx::Error) -> Self {
        let hint = "check that the state folder is writable and that its disk has room";
        let extended_code = cause.as_database_error().and_then(|cause| cause.code()?.parse::<u32>().ok());
        // The low byte of an extended code is the primary code.
        let is_disk_error = extended_code.is_some_and(|code| SQLITE_DISK_CODES.contains(&(code & 0xff)));
        let class = if is_disk_error { ErrorClass::Wait } else { ErrorClass::Retry };
        Self::new(class, format!("the database failed: {cause}"), hint)
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(cause: tokio::task::JoinError) -> Self {
        Self::new(ErrorClass::Retry, cause.to_string(), "this is a fault in Enginery; report it")
    }
}

/// Returns the message of the innermost cause. It says what went wrong, while the outer ones say what was being done.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let mut innermost = error;
    while let Some(source) = innermost.source() {
        innermost = source;
    }
    innermost.to_string()
}
