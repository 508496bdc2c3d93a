//! Results go to standard output; errors and progress to standard error.

use std::io::{self, Write};
use std::process::ExitCode;

use enginery_base::error::Error;
use enginery_base::terminal::{plain, plain_json};
use serde::Serialize;

pub fn raw(text: &str) {
    let mut out = io::stdout().lock();
    if out.write_all(text.as_bytes()).and_then(|()| out.flush()).is_err() {
        // The reader has left, as `head` does. This is the status of a death by SIGPIPE.
        std::process::exit(141);
    }
}

pub fn line(text: &str) {
    raw(&(plain(text) + "\n"));
}

pub fn json(value: &impl Serialize) {
    raw(&(plain_json(&serde_json::to_string_pretty(value).unwrap_or_default()) + "\n"));
}

/// For commands that print again and again.
pub fn json_line(value: &impl Serialize) {
    raw(&(plain_json(&serde_json::to_string(value).unwrap_or_default()) + "\n"));
}

pub fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{}", plain(text));
}

pub fn error(error: &Error) -> ExitCode {
    for problem in &error.problems {
        problem.message.lines().for_each(|line| note(&format!("error: {line}")));
        problem.hint.lines().for_each(|line| note(&format!("hint: {line}")));
    }
    error.exit_code().into()
}
