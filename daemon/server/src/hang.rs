//! A device or a rank can hang while the server in front of it still answers every probe.

use enginery_base::error::{Class, Error};
use enginery_runtime::Pulse;

use crate::LOOK;

/// Seconds for one step: far more than a single slow core needs for its 512 tokens.
pub fn patience(weights_bytes: u64, sequence_length: usize) -> u64 {
    120 + 300 * weights_bytes / 1_000_000_000 + sequence_length as u64 / 32
}

/// Looks are counted, and not seconds, so that a machine that was suspended ends nothing.
pub async fn watch(pulse: Pulse, patience: u64) -> Error {
    let (mut last, mut looks) = (None, 0);
    while looks * LOOK.as_secs() < patience {
        tokio::time::sleep(LOOK).await;
        let step = pulse.under_way();
        looks = if step.is_some() && step == last { looks + 1 } else { 0 };
        last = step;
    }
    let message = format!("one step of the engine has not ended in {patience} seconds");
    Error::new(Class::Retry, message, "check the devices, and the host's memory and swap")
}
