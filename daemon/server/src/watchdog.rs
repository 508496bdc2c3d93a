//! Ends a replica whose engine hangs. A device or a rank can hang while the server in front of it still answers every probe.

use std::time::Duration;

use enginery_base::error::{Error, ErrorClass};
use enginery_runtime::Heartbeat;

/// How often a replica checks for faults that raise no event. Each check costs an idle host a wake-up.
pub const POLL_INTERVAL: Duration = Duration::from_secs(5);

/// The time after which a step counts as hung. It is far more than one slow core needs for a step of 512 tokens.
pub fn step_timeout_seconds(weights_bytes: u64, sequence_length: usize) -> u64 {
    // This allows two minutes, plus five minutes for each GB of weights, plus a second for every 32 positions.
    120 + 300 * weights_bytes / 1_000_000_000 + sequence_length as u64 / 32
}

/// Returns once a single step has run for `timeout_seconds`. It counts polls and reads no clock, so that suspending the
/// machine does not look like a hang.
pub async fn wait_for_hang(heartbeat: Heartbeat, timeout_seconds: u64) -> Error {
    let mut previous_step = None;
    let mut polls_in_same_step = 0;
    while polls_in_same_step * POLL_INTERVAL.as_secs() < timeout_seconds {
        tokio::time::sleep(POLL_INTERVAL).await;
        let step = heartbeat.current_step();
        if step.is_some() && step == previous_step {
            polls_in_same_step += 1;
        } else {
            polls_in_same_step = 0;
        }
        previous_step = step;
    }
    let message = format!("one step of the engine has not ended in {timeout_seconds} seconds");
    Error::new(ErrorClass::Retry, message, "check the devices, and the host's memory and swap")
}
