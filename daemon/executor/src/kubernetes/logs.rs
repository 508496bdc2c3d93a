//! Carries a build's events from its pod's log into the job's journal.

use std::time::Duration;

use enginery_artifact::{BuildEvent, Journal};
use enginery_base::error::root_cause;
use futures_util::{AsyncBufReadExt, TryStreamExt};
use kube::api::LogParams;
use tokio_util::sync::CancellationToken;

use super::api::ApiClient;
use super::labels::CONTAINER;

const RECONNECT_PAUSE: Duration = Duration::from_secs(10);

/// Follows the log, and connects again whenever the stream breaks off. It returns after a reading that began once the
/// pod had ended, so that no line is missed.
pub async fn relay_log(api: &ApiClient, pod: &str, journal: &Journal, pod_ended: &CancellationToken) {
    let mut latest_timestamp = String::new();
    let mut has_warned = false;
    loop {
        let is_last_reading = pod_ended.is_cancelled();
        let outcome = read_log(api, pod, journal, &mut latest_timestamp).await;
        // Streams break off now and then, so only a log that has never been readable is worth a warning.
        if let Err(cause) = outcome
            && latest_timestamp.is_empty()
            && !has_warned
        {
            journal.log(format!("warning: the log of the pod {pod} cannot be read: {cause:.300}"));
            has_warned = true;
        }
        if is_last_reading {
            return;
        }
        let _ = tokio::time::timeout(RECONNECT_PAUSE, pod_ended.cancelled()).await;
    }
}

/// Reads the log from its start, but leaves out the lines up to `latest_timestamp`, which an earlier reading has relayed.
async fn read_log(
    api: &ApiClient,
    pod: &str,
    journal: &Journal,
    latest_timestamp: &mut String,
) -> Result<(), String> {
    let parameters = LogParams {
        container: Some(CONTAINER.into()),
        follow: true,
        timestamps: true,
        ..LogParams::default()
    };
    let log = api.pods().log_stream(pod, &parameters).await.map_err(|cause| root_cause(&cause))?;
    let mut lines = std::pin::pin!(log.lines());
    let relayed_until = latest_timestamp.clone();
    while let Some(line) = lines.try_next().await.map_err(|cause| root_cause(&cause))? {
        // The kubelet writes its own errors among the lines, without a timestamp.
        if line.starts_with(|first: char| !first.is_ascii_digit()) {
            return Err(line);
        }
        let Some((timestamp, text)) = line.split_once(' ') else {
            continue;
        };
        // The timestamps have a fixed width, so they can be compared as text.
        if timestamp <= relayed_until.as_str() {
            continue;
        }
        if timestamp > latest_timestamp.as_str() {
            *latest_timestamp = timestamp.into();
        }
        match serde_json::from_str(text) {
            // The daemon has resolved the pins itself, and takes none from a log.
            Ok(BuildEvent::Pinned(_)) => {}
            Ok(event) => journal.send(event),
            Err(_) => journal.log(text),
        }
    }
    Ok(())
}
