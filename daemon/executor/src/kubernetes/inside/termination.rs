//! Passes a pod's error to the daemon, by way of Kubernetes' termination message.

use enginery_base::error::Error;
use enginery_base::secrets::env_var;
use enginery_model::Problem;

/// The environment variable that names the file from which Kubernetes takes the message.
pub const TERMINATION_LOG_VARIABLE: &str = "ENGINERY_TERMINATION_LOG";
/// Kubernetes cuts a longer message, which would then be no JSON.
const MAX_MESSAGE_BYTES: usize = 4096;
const MAX_PROBLEMS: usize = 3;

/// Writes the error, with its class, where the daemon finds it. Outside a pod it does nothing.
pub fn write_termination_message(error: &Error) {
    let Some(path) = env_var(TERMINATION_LOG_VARIABLE) else {
        return;
    };
    for max_chars in [2000, 500, 100] {
        let message = serde_json::json!(shorten(error, max_chars)).to_string();
        if message.len() <= MAX_MESSAGE_BYTES {
            // If this fails, the daemon quotes the pod's log, which has the error too.
            let _ = std::fs::write(path, message);
            return;
        }
    }
}

fn shorten(error: &Error, max_chars: usize) -> Error {
    let shorten_problem = |problem: &Problem| {
        Problem::new(format!("{:.max_chars$}", problem.message), format!("{:.max_chars$}", problem.hint))
    };
    Error {
        class: error.class,
        problems: error.problems.iter().take(MAX_PROBLEMS).map(shorten_problem).collect(),
    }
}
