//! Results go to standard output; errors and progress to standard error.

use std::io::{self, Write};
use std::process::ExitCode;

use enginery_base::error::Error;
use enginery_base::terminal::{sanitize, sanitize_json};
use serde::Serialize;

/// The exit code of a process that SIGPIPE has ended.
const BROKEN_PIPE_EXIT: i32 = 141;

/// Prints text as it is, with any control characters. The text must not come from a model or a spec.
pub fn raw(text: &str) {
    let mut out = io::stdout().lock();
    if out.write_all(text.as_bytes()).and_then(|()| out.flush()).is_err() {
        // The reader has left, as `head` does.
        std::process::exit(BROKEN_PIPE_EXIT);
    }
}

/// Prints a result, without the control characters that could steer a terminal.
pub fn line(text: &str) {
    raw(&(sanitize(text) + "\n"));
}

pub fn json(value: &impl Serialize) {
    raw(&(sanitize_json(&serde_json::to_string_pretty(value).unwrap_or_default()) + "\n"));
}

/// Prints JSON on one line, for commands that print again and again.
pub fn json_line(value: &impl Serialize) {
    raw(&(sanitize_json(&serde_json::to_string(value).unwrap_or_default()) + "\n"));
}

/// Prints a command's result as JSON or as text, and returns the exit code for success.
pub fn result(as_json: bool, value: &impl Serialize, text: &str) -> ExitCode {
    if as_json {
        json(value);
    } else {
        line(text);
    }
    ExitCode::SUCCESS
}

/// Prints a line that is not part of the result.
pub fn note(text: &str) {
    // If standard error is closed, there is nowhere left to report that.
    let _ = writeln!(io::stderr(), "{}", sanitize(text));
}

/// Prints each problem with its hint, and returns the exit code for the error.
pub fn error(error: &Error) -> ExitCode {
    for problem in &error.problems {
        for line in problem.message.lines() {
            note(&format!("error: {line}"));
        }
        for line in problem.hint.lines() {
            note(&format!("hint: {line}"));
        }
    }
    error.exit_code().into()
}
