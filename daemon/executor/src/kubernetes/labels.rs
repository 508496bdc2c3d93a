//! The names, labels and annotations by which the daemon finds its objects again. Pods outlive a daemon and its upgrades,
//! so none of these may change.

use enginery_model::digest;

pub const MANAGED_BY_LABEL: &str = "app.kubernetes.io/managed-by";
/// The value of [`MANAGED_BY_LABEL`], and the field manager of the daemon's writes.
pub const MANAGER: &str = "enginery";
pub const COMPONENT_LABEL: &str = "app.kubernetes.io/component";
/// The component that takes requests.
pub const REPLICA_COMPONENT: &str = "replica";
/// All objects of one build, or of one release, have the same value of this label. Together they are a group.
pub const GROUP_LABEL: &str = "enginery/group";
pub const JOB_LABEL: &str = "enginery/job";
/// The digest of an object as it was applied.
pub const DIGEST_ANNOTATION: &str = "enginery/digest";
/// The name that a Job's build request has in the artifact store.
pub const REQUEST_ANNOTATION: &str = "enginery/order";
/// The key under which a Job's pod leaves its delivery.
pub const KEY_ANNOTATION: &str = "enginery/key";
/// The digest of the daemon's config when a Job was made.
pub const CONFIG_ANNOTATION: &str = "enginery/config";
/// How many seconds a Job's pod may wait for a node.
pub const PATIENCE_ANNOTATION: &str = "enginery/patience";
/// The name of Enginery's container in each pod.
pub const CONTAINER: &str = "enginery";

/// Turns a job's name into what a label and a host name can hold.
pub fn slug(job: &str, max_length: usize) -> String {
    let to_allowed = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
    let slug: String = job.chars().map(to_allowed).take(max_length).collect();
    match slug.trim_matches('-') {
        "" => "job".into(),
        trimmed => trimmed.into(),
    }
}

/// Names a group after its job and a digest of `identity`. The name leaves room for what a LeaderWorkerSet adds to it.
pub fn group_name(verb: &str, job: &str, identity: &impl serde::Serialize) -> String {
    format!("{verb}-{}-{:.10}", slug(job, 24), digest::of_value(&(job, identity)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slug_is_a_valid_host_name() {
        assert_eq!(slug("Llama_3.2-1B", 63), "llama-3-2-1b");
        assert_eq!(slug("abc.def", 4), "abc");
        assert_eq!(slug("__", 63), "job");
    }
}
