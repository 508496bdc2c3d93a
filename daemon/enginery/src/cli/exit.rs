//! How commands end.

use std::process::ExitCode;

use enginery_base::error::{Error, Result};

/// The exit code of a command that has printed its result, or an error that is still to be printed.
pub type CommandResult = Result<ExitCode>;

/// Returns the exit code of a command on several jobs, after one more of them has failed.
///
/// A wrong spec (code 1) stays wrong when the Hub is back, so no other code replaces it.
pub fn exit_code_after(previous_code: u8, error: &Error) -> u8 {
    if previous_code == 1 { 1 } else { error.exit_code() }
}
