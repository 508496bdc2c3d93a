//! What a pod's status means: each kind of failure gets its own message and its class. Nothing here does I/O.

use std::net::IpAddr;
use std::time::Duration;

use enginery_base::error::{Error, ErrorClass};
use serde_json::Value;

use super::kind::Kind;
use super::labels::{CONTAINER, GROUP_LABEL};
use super::object::Object;

/// The time that a pod gets for its image, its volumes, the download and the load together.
pub const START_TIMEOUT: Duration = Duration::from_secs(3600);
/// A controller gets at least this long to create a pod.
pub const MIN_POD_CREATION_TIME: Duration = Duration::from_secs(30);
/// Time-outs pass without any event, so a task that waits for a pod also looks this often.
pub const RECHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A busy kubelet may fail to create a container and then succeed, so that is an error only after this time.
const CONTAINER_CREATION_TIME: Duration = Duration::from_secs(60);
/// These are the reasons that a container's end has when its node went down.
const NODE_LOST_REASONS: [&str; 2] = ["Unknown", "ContainerStatusUnknown"];
const QUOTED_LOG_LINES: usize = 5;
/// A container that a signal ended has this plus the signal's number as its exit code.
const SIGNAL_EXIT_BASE: i64 = 128;

/// Returns a JSON string's text, and an empty one for any other value.
fn as_text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

impl Object {
    /// Finds the status of Enginery's container, among any that a service mesh has added.
    fn container(&self) -> &Value {
        let mut statuses = self.status["containerStatuses"].as_array().into_iter().flatten();
        statuses.find(|status| status["name"] == CONTAINER).unwrap_or(&Value::Null)
    }

    /// Returns the pod's address, if it takes requests.
    pub fn ready_address(&self) -> Option<IpAddr> {
        if self.condition("Ready", "True").is_none() || self.is_terminating() {
            return None;
        }
        as_text(&self.status["podIP"]).parse().ok()
    }

    fn is_running(&self) -> bool {
        self.container()["state"]["running"].is_object()
    }

    pub fn has_started(&self) -> bool {
        self.is_running() || self.has_ended()
    }

    /// This is meant for a build's pod, which is never restarted.
    pub fn has_ended(&self) -> bool {
        self.is_terminating()
            || self.container()["state"]["terminated"].is_object()
            || self.status["phase"] == "Failed"
    }

    /// Counts how often the container has ended.
    pub fn exit_count(&self) -> u64 {
        let restarts = self.container()["restartCount"].as_u64().unwrap_or(0);
        let awaits_restart = !self.is_running() && self.last_exit().is_some();
        if awaits_restart { restarts + 1 } else { restarts }
    }

    fn last_exit(&self) -> Option<&Value> {
        let container = self.container();
        container["state"].get("terminated").or(container["lastState"].get("terminated"))
    }

    /// Says why the scheduler has found no node, if it has not.
    pub fn scheduling_error(&self) -> Option<Error> {
        let cause = as_text(&self.condition("PodScheduled", "False")?["message"]);
        Some(Error::new(
            ErrorClass::Wait,
            format!("no node can take the pod {}: {cause:.1000}", self.name()),
            "it starts once a node has room; check `node_selector`, `tolerations` and `cpu` under `pods`, or free some devices",
        ))
    }

    /// Says what keeps the pod from starting. Waiting for a node is an error only after `scheduling_timeout`.
    pub fn start_error(&self, scheduling_timeout: Duration) -> Option<Error> {
        if let Some(error) = self.scheduling_error() {
            return if self.age() >= scheduling_timeout { Some(error) } else { None };
        }
        let waiting = &self.container()["state"]["waiting"];
        let cause = as_text(&waiting["message"]);
        match as_text(&waiting["reason"]) {
            "ErrImagePull" | "ImagePullBackOff" | "RegistryUnavailable" => {
                Some(self.pull_error(ErrorClass::Unreachable, cause))
            }
            "InvalidImageName" | "ErrImageNeverPull" => Some(self.pull_error(ErrorClass::Denied, cause)),
            "CreateContainerConfigError" | "CreateContainerError"
                if self.age() >= scheduling_timeout.min(CONTAINER_CREATION_TIME) =>
            {
                Some(self.container_error(ErrorClass::Wait, cause))
            }
            // Its next crash may be five minutes away, so the last one is reported now.
            "CrashLoopBackOff" if self.exit_count() > 2 => self.crash_error(),
            _ => None,
        }
    }

    fn pull_error(&self, class: ErrorClass, cause: &str) -> Error {
        let image = as_text(&self.container()["image"]);
        Error::new(
            class,
            format!("the pod {} cannot pull the image {image}: {cause:.1000}", self.name()),
            "check `image` and `pull_secrets` under `pods`, and the registry",
        )
    }

    fn container_error(&self, class: ErrorClass, cause: &str) -> Error {
        Error::new(
            class,
            format!("the pod {} cannot start: {cause:.1000}", self.name()),
            "the image must have `enginery` on its PATH and a user that is not root; see `image` and `user` under `pods`",
        )
    }

    /// Says why the cluster has ended the pod, if it has.
    pub fn eviction_error(&self) -> Option<Error> {
        let exit_reason = as_text(&self.container()["state"]["terminated"]["reason"]);
        let cause = if self.status["phase"] == "Failed" && self.status["reason"].is_string() {
            // The node has evicted the pod, or has refused it.
            as_text(&self.status["message"])
        } else if let Some(disruption) = self.condition("DisruptionTarget", "True") {
            as_text(&disruption["message"])
        } else if NODE_LOST_REASONS.contains(&exit_reason) {
            "its node went down"
        } else {
            return None;
        };
        Some(Error::new(
            ErrorClass::Retry,
            format!("the pod {} was evicted: {cause:.1000}", self.name()),
            "if this repeats, look at the node's memory and disk, or set `priority_class` under `pods`",
        ))
    }

    /// Says why the container last ended, if that was by a fault of its own.
    pub fn crash_error(&self) -> Option<Error> {
        let exit = self.last_exit()?;
        let reason = as_text(&exit["reason"]);
        let exit_code = exit["exitCode"].as_i64().unwrap_or(-1);
        let termination_message = as_text(&exit["message"]).trim();
        if reason == "OOMKilled" {
            // It is not tried again, as the same limit would end it again.
            return Some(Error::new(
                ErrorClass::Denied,
                format!("the pod {} ran out of memory", self.name()),
                "raise `memory_factor` under `pods` in the daemon's config, and restart the daemon",
            ));
        }
        if ["StartError", "ContainerCannotRun"].contains(&reason) {
            return Some(self.container_error(ErrorClass::Denied, termination_message));
        }
        if exit_code == 0 || NODE_LOST_REASONS.contains(&reason) || self.eviction_error().is_some() {
            return None;
        }
        // Enginery leaves its own errors there as JSON. Otherwise Kubernetes has put in the end of the log.
        if let Ok(error) = serde_json::from_str(termination_message) {
            return Some(error);
        }
        if self.is_terminating() {
            return None;
        }
        Some(self.unexplained_exit_error(exit_code, termination_message))
    }

    fn unexplained_exit_error(&self, exit_code: i64, log: &str) -> Error {
        let lines: Vec<_> = log.lines().collect();
        let last_lines = lines[lines.len().saturating_sub(QUOTED_LOG_LINES)..].join(" | ");
        let message = format!("the pod {} ended with status {exit_code}: {last_lines}", self.name());
        let hint = if exit_code == SIGNAL_EXIT_BASE + i64::from(libc::SIGILL) {
            "the image was built for another processor than this node's"
        } else {
            "if nobody killed it, see its log"
        };
        Error::new(ErrorClass::Retry, message.trim_end_matches([' ', ':']), hint)
    }

    /// The error for a Job, a Deployment or a LeaderWorkerSet that has had no pod for too long.
    pub fn no_pod_error(&self, kind: Kind) -> Error {
        let mut message = format!("the {kind} {} has no pod", self.name());
        if let Some(failure) = self.condition("ReplicaFailure", "True") {
            message.push_str(&format!(": {:.1000}", as_text(&failure["message"])));
        }
        let hint = format!("`kubectl describe {kind} {}` says why, as with a quota or a policy", self.name());
        Error::new(ErrorClass::Wait, message, hint)
    }
}

pub fn start_timeout_error(group: &str) -> Error {
    let hint = format!("see `kubectl describe pods -l {GROUP_LABEL}={group}`");
    Error::new(ErrorClass::Wait, format!("the pods of {group} have not started within an hour"), hint)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// `state` is `state` for a container that is down now, and `lastState` for one that was restarted since.
    fn pod_that_ended(state: &str, reason: &str) -> Object {
        let container =
            json!({ "name": CONTAINER, state: { "terminated": { "reason": reason, "exitCode": 255 } } });
        Object { status: json!({ "containerStatuses": [container] }), ..Object::default() }
    }

    #[test]
    fn an_error_is_a_crash() {
        let pod = pod_that_ended("state", "Error");
        assert!(pod.crash_error().is_some());
        assert!(pod.eviction_error().is_none());
    }

    #[test]
    fn a_node_s_reboot_is_no_crash() {
        let down = pod_that_ended("state", "Unknown");
        assert!(down.crash_error().is_none());
        assert!(down.eviction_error().is_some());

        let restarted = pod_that_ended("lastState", "Unknown");
        assert!(restarted.crash_error().is_none());
        assert!(restarted.eviction_error().is_none());
    }
}
