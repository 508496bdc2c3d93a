//! A build's events, from its pod's log into the job's journal.

use std::time::Duration;

use enginery_artifact::{Event, Journal};
use enginery_base::error::root_cause;
use futures_util::{AsyncBufReadExt, TryStreamExt};
use kube::api::LogParams;
use tokio_util::sync::CancellationToken;

use super::mirror::Mirror;

const PAUSE: Duration = Duration::from_secs(10);

/// Returns after a reading that began once the pod had `ended`.
pub async fn relay(mirror: &Mirror, pod: &str, journal: &Journal, ended: &CancellationToken) {
    let (mut latest, mut has_warned) = (String::new(), false);
    loop {
        let is_last = ended.is_cancelled();
        if let Err(cause) = read(mirror, pod, journal, &mut latest).await
            && latest.is_empty()
            && !std::mem::replace(&mut has_warned, true)
        {
            journal.log(format!("warning: the log of the pod {pod} cannot be read: {cause:.300}"));
        }
        if is_last {
            return;
        }
        let _ = tokio::time::timeout(PAUSE, ended.cancelled()).await;
    }
}

/// Leaves out the lines up to the time `latest`, which an earlier reading has had.
async fn read(mirror: &Mirror, pod: &str, journal: &Journal, latest: &mut String) -> Result<(), String> {
    let parameters = LogParams {
        container: Some("enginery".into()),
        follow: true,
        timestamps: true,
        ..LogParams::default()
    };
    let log = mirror.pods().log_stream(pod, &parameters).await.map_err(|cause| root_cause(&cause))?;
    let (mut lines, known) = (std::pin::pin!(log.lines()), latest.clone());
    while let Some(line) = lines.try_next().await.map_err(|cause| root_cause(&cause))? {
        // The kubelet writes its own errors among the lines, without a time.
        if line.starts_with(|first: char| !first.is_ascii_digit()) {
            return Err(line);
        }
        let Some((time, text)) = line.split_once(' ').filter(|(time, _)| **time > *known) else { continue };
        if *time > **latest {
            *latest = time.into();
        }
        match serde_json::from_str(text) {
            // The daemon has chosen those itself.
            Ok(Event::Pinned(_)) => {}
            Ok(event) => journal.send(event),
            Err(_) => journal.log(text),
        }
    }
    Ok(())
}
