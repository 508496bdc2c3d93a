//! What a pod's status means: each failure with its own words and its class. No I/O.

use std::net::IpAddr;
use std::time::Duration;

use enginery_base::error::{Class, Error};
use serde_json::Value;

use super::mirror::Object;

/// For an image, volumes, a download and the load together.
pub const START_PATIENCE: Duration = Duration::from_secs(3600);

/// The reasons for the end of a container whose node went down.
const LOST: [&str; 2] = ["Unknown", "ContainerStatusUnknown"];

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

impl Object {
    pub fn condition(&self, kind: &str, status: &str) -> Option<&Value> {
        self.status["conditions"]
            .as_array()?
            .iter()
            .find(|own| own["type"] == kind && own["status"] == status)
    }

    /// Ours, among any that a mesh has added.
    fn container(&self) -> &Value {
        let mut all = self.status["containerStatuses"].as_array().into_iter().flatten();
        all.find(|own| own["name"] == "enginery").unwrap_or(&Value::Null)
    }

    /// Of a pod that takes requests.
    pub fn address(&self) -> Option<IpAddr> {
        self.condition("Ready", "True").filter(|_| !self.is_leaving())?;
        text(&self.status["podIP"]).parse().ok()
    }

    pub fn has_started(&self) -> bool {
        self.container()["state"]["running"].is_object() || self.has_ended()
    }

    /// For a pod that is not started again.
    pub fn has_ended(&self) -> bool {
        self.is_leaving()
            || self.container()["state"]["terminated"].is_object()
            || self.status["phase"] == "Failed"
    }

    /// How often its container has ended.
    pub fn exits(&self) -> u64 {
        let own = self.container();
        let is_down = !own["state"]["running"].is_object() && self.exit().is_some();
        own["restartCount"].as_u64().unwrap_or(0) + u64::from(is_down)
    }

    fn exit(&self) -> Option<&Value> {
        ["state", "lastState"].into_iter().find_map(|key| self.container()[key].get("terminated"))
    }

    /// Why the scheduler has found no node.
    pub fn unschedulable(&self) -> Option<Error> {
        let why = text(&self.condition("PodScheduled", "False")?["message"]);
        let hint = "it starts once a node has room; check `node_selector`, `tolerations` and `cpu` under `pods`, or free some devices";
        Some(Error::new(Class::Wait, format!("no node can take the pod {}: {why:.1000}", self.name()), hint))
    }

    /// What keeps it from starting. It may wait for a node for the time `patience`.
    pub fn obstacle(&self, patience: Duration) -> Option<Error> {
        if let Some(error) = self.unschedulable() {
            return (self.age() >= patience).then_some(error);
        }
        let (name, waiting) = (self.name(), &self.container()["state"]["waiting"]);
        let (image, why) = (text(&self.container()["image"]), text(&waiting["message"]));
        let unpulled = |class| {
            let hint = "check `image` and `pull_secrets` under `pods`, and the registry";
            Error::new(class, format!("the pod {name} cannot pull the image {image}: {why:.1000}"), hint)
        };
        match text(&waiting["reason"]) {
            "ErrImagePull" | "ImagePullBackOff" | "RegistryUnavailable" => Some(unpulled(Class::Unreachable)),
            "InvalidImageName" | "ErrImageNeverPull" => Some(unpulled(Class::Denied)),
            // A busy kubelet gives these too, and tries again.
            "CreateContainerConfigError" | "CreateContainerError"
                if self.age() >= patience.min(Duration::from_secs(60)) =>
            {
                Some(Error { class: Class::Wait, ..unstartable(name, why) })
            }
            // Its next crash may be five minutes away.
            "CrashLoopBackOff" if self.exits() > 2 => self.crash(),
            _ => None,
        }
    }

    pub fn eviction(&self) -> Option<Error> {
        // A node that refuses a pod gives such a reason too.
        let by_node =
            Some(&self.status).filter(|status| status["phase"] == "Failed" && status["reason"].is_string());
        let is_lost = LOST.contains(&text(&self.container()["state"]["terminated"]["reason"]));
        let why = by_node.or(self.condition("DisruptionTarget", "True")).map(|own| text(&own["message"]));
        let why = why.or(is_lost.then_some("its node went down"))?;
        let hint =
            "if this repeats, look at the node's memory and disk, or set `priority_class` under `pods`";
        Some(Error::new(Class::Retry, format!("the pod {} was evicted: {why:.1000}", self.name()), hint))
    }

    /// Why its container last ended by a fault of its own.
    pub fn crash(&self) -> Option<Error> {
        let (name, exit) = (self.name(), self.exit()?);
        let (code, words) = (exit["exitCode"].as_i64().unwrap_or(-1), text(&exit["message"]).trim());
        match text(&exit["reason"]) {
            // The same limit would end it again.
            "OOMKilled" => Some(Error::new(
                Class::Denied,
                format!("the pod {name} ran out of memory"),
                "raise `memory_factor` under `pods` in the daemon's config, and restart the daemon",
            )),
            "StartError" | "ContainerCannotRun" => Some(unstartable(name, words)),
            reason if code == 0 || LOST.contains(&reason) || self.eviction().is_some() => None,
            _ => serde_json::from_str(words).ok().or_else(|| {
                let last: Vec<_> = words.lines().rev().take(5).collect();
                let last = last.into_iter().rev().collect::<Vec<_>>().join(" | ");
                let hint = match code - 128 == i64::from(libc::SIGILL) {
                    true => "the image was built for another processor than this node's",
                    false => "if nobody killed it, see its log",
                };
                (!self.is_leaving()).then(|| {
                    Error::new(
                        Class::Retry,
                        format!("the pod {name} ended with status {code}: {last}")
                            .trim_end_matches([' ', ':']),
                        hint,
                    )
                })
            }),
        }
    }

    /// For a Job or a set that has had no pod for too long.
    pub fn barren(&self, kind: impl std::fmt::Display) -> Error {
        let why =
            self.condition("ReplicaFailure", "True").map(|own| format!(": {:.1000}", text(&own["message"])));
        Error::new(
            Class::Wait,
            format!("the {kind} {} has no pod{}", self.name(), why.unwrap_or_default()),
            format!("`kubectl describe {kind} {}` says why, as with a quota or a policy", self.name()),
        )
    }
}

fn unstartable(pod: &str, why: &str) -> Error {
    let hint = "the image must have `enginery` on its PATH and a user that is not root; see `image` and `user` under `pods`";
    Error::new(Class::Denied, format!("the pod {pod} cannot start: {why:.1000}"), hint)
}

pub fn too_slow(group: &str) -> Error {
    let hint = format!("see `kubectl describe pods -l {}={group}`", super::objects::GROUP);
    Error::new(Class::Wait, format!("the pods of {group} have not started within an hour"), hint)
}

#[test]
fn a_node_s_reboot_is_no_crash() {
    let ended = |key: &str, reason: &str| {
        let mut pod = Object::default();
        let own = serde_json::json!({ "name": "enginery", key: { "terminated": { "reason": reason, "exitCode": 255 } } });
        pod.status["containerStatuses"] = vec![own].into();
        (pod.crash().is_some(), pod.eviction().is_some())
    };
    assert_eq!(ended("state", "Error"), (true, false));
    assert_eq!(ended("state", "Unknown"), (false, true));
    assert_eq!(ended("lastState", "Unknown"), (false, false));
}
