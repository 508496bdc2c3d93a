//! The objects of a build and of a release. No I/O, so the daemon and `enginery render` make the same.

use std::collections::BTreeMap;

use enginery_artifact::{Artifacts, Placement};
use enginery_model::digest;
use enginery_spec::Hardware;
use enginery_targets::tools::Tools;
use serde_json::{Value, json};

use super::inside::{POST, Post, TERMINATION_LOG};
use super::kind::Kind;
use super::order::Planned;
use super::pods::{Pods, Targets};

pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
pub const MANAGER: &str = "enginery";
pub const COMPONENT: &str = "app.kubernetes.io/component";
/// The component that takes requests.
pub const REPLICA: &str = "replica";
/// The label that all objects of one build or release share.
pub const GROUP: &str = "enginery/group";
const JOB: &str = "enginery/job";
/// Of an object as it was applied.
pub const DIGEST: &str = "enginery/digest";
pub const BUILDS_SECRET: &str = "enginery-builds";
pub const REPLICAS_SECRET: &str = "enginery-replicas";
pub const PORT: u16 = 8642;
const WORK: &str = "/work";
/// Beside the plan's disk: reference results, tokenizers and logs.
const SPARE_BYTES: u64 = 512 << 20;

/// What vLLM and its kin take of the host for each device, roughly.
const TOOL_BYTES: u64 = 4 << 30;

/// What all objects have in common.
pub struct Site {
    pub namespace: Option<String>,
    pub targets: Targets,
    pub store: Artifacts,
    /// As the images have them.
    pub tools: Tools,
    /// Objects without one are for others to apply.
    pub owner: Option<Value>,
}

/// Of one pod.
#[derive(Clone, Copy)]
pub struct Needs {
    pub hardware: Hardware,
    pub memory: u64,
    pub disk: u64,
    pub devices: usize,
    /// A vendor's, whose memory the plan can only guess.
    pub has_tool: bool,
}

pub struct Release<'a> {
    pub job: &'a str,
    /// The delivery's name in the store.
    pub delivery: String,
    pub image: &'a str,
    pub pods: &'a Pods,
    pub placement: &'a Placement,
    pub replicas: usize,
    /// Of one replica.
    pub memory: u64,
    pub disk: u64,
    pub post: Post,
}

/// What a label and a host name can hold of a job's name.
pub fn slug(job: &str, length: usize) -> String {
    let plain = job.chars().map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' });
    Some(plain.take(length).collect::<String>().trim_matches('-'))
        .filter(|slug| !slug.is_empty())
        .unwrap_or("job")
        .into()
}

/// Short enough for what a LeaderWorkerSet adds to it.
pub fn name(verb: &str, job: &str, what: &impl serde::Serialize) -> String {
    format!("{verb}-{}-{:.10}", slug(job, 24), digest::of_value(&(job, what)))
}

/// Takes out what is null or empty, and notes the digest of the rest.
pub fn sealed(mut object: Value) -> Value {
    fn prune(value: &mut Value) {
        match value {
            Value::Object(all) => {
                all.retain(|key, value| {
                    !value.is_null() && *value != json!([]) && (*value != json!({}) || key == "emptyDir")
                });
                all.values_mut().for_each(prune);
            }
            Value::Array(all) => all.iter_mut().for_each(prune),
            _ => {}
        }
    }
    prune(&mut object);
    object["metadata"]["annotations"][DIGEST] = digest::of_value(&object).into();
    object
}

impl Site {
    /// A digest of `pods` and `tools`.
    pub fn config(&self) -> String {
        digest::of_value(&(&self.targets, &self.tools))
    }

    pub fn object(&self, kind: Kind, name: &str) -> Value {
        let manager = if self.owner.is_some() { MANAGER } else { "enginery-render" };
        let metadata = json!({
            "name": name, "namespace": self.namespace, "labels": { MANAGED_BY: manager },
            "ownerReferences": self.owner.as_ref().map(|owner| [owner]),
        });
        json!({ "apiVersion": kind.resource().api_version, "kind": kind.to_string(), "metadata": metadata })
    }

    pub fn member(&self, kind: Kind, (group, job): (&str, &str), component: &str) -> Value {
        let mut object = self.object(kind, group);
        let labels = &mut object["metadata"]["labels"];
        (labels[GROUP], labels[JOB], labels[COMPONENT]) =
            (group.into(), slug(job, 63).into(), component.into());
        object
    }

    /// `order` is a name in the store, or a file in the pod. The daemon decides what is tried again.
    pub fn job(&self, name: &str, planned: &Planned, order: &str) -> Value {
        let names = (name, planned.order.job.name.as_str());
        let mut job = self.member(Kind::Job, names, "build");
        let mut template = self.template(
            &job,
            (&planned.order.conditions.image, &planned.pods, planned.needs),
            &["build", "--order", order],
            None,
        );
        template["spec"]["restartPolicy"] = "Never".into();
        job["spec"] = json!({ "backoffLimit": 0, "template": template });
        job
    }

    /// A Service, and a Deployment or a LeaderWorkerSet.
    pub fn release(&self, release: &Release) -> [(Kind, Value); 2] {
        let Release { pods, placement, post, .. } = release;
        let (names, nodes) = ((post.group.as_str(), release.job), post.nodes);
        let needs = Needs {
            hardware: placement.hardware,
            memory: release.memory.div_ceil(nodes as u64),
            disk: release.disk,
            devices: placement.parallelism.world() / nodes,
            has_tool: post.tool.is_some(),
        };
        let kind = if nodes > 1 { Kind::LeaderWorkerSet } else { Kind::Deployment };
        let listen = format!("0.0.0.0:{PORT}");
        let words = ["serve", &release.delivery, "--listen", &listen, "--allow-host", "*"];
        let [mut leader, worker] = [REPLICA, "worker"].map(|component| {
            self.template(
                &self.member(kind, names, component),
                (release.image, pods, needs),
                &words,
                Some(post),
            )
        });
        // It listens only once the engine is checked and loaded, and ends by itself if that stops.
        let container = &mut leader["spec"]["containers"][0];
        container["ports"] = json!([{ "name": "http", "containerPort": PORT, "protocol": "TCP" }]);
        container["readinessProbe"] = json!({
            "httpGet": { "path": "/readyz", "port": "http" },
            "periodSeconds": 2, "timeoutSeconds": 5, "failureThreshold": 5,
        });

        let selector = json!({ GROUP: post.group, COMPONENT: REPLICA });
        let (mut service, mut set) =
            (self.member(Kind::Service, names, REPLICA), self.member(kind, names, REPLICA));
        service["spec"] =
            json!({ "selector": selector, "ports": [{ "name": "http", "port": 80, "targetPort": "http" }] });
        let rolling = json!({ "maxUnavailable": 0, "maxSurge": 1 });
        set["spec"] = match kind {
            Kind::Deployment => json!({
                "replicas": release.replicas, "selector": { "matchLabels": selector }, "template": leader,
                "strategy": { "type": "RollingUpdate", "rollingUpdate": rolling },
                "progressDeadlineSeconds": 86_400, "revisionHistoryLimit": 1,
            }),
            _ => {
                // The set's controller makes a Service of the set's own name.
                service["metadata"]["name"] = format!("{}-api", post.group).into();
                json!({
                    "replicas": release.replicas,
                    "rolloutStrategy": { "type": "RollingUpdate", "rollingUpdateConfiguration": rolling },
                    "leaderWorkerTemplate": {
                        "size": nodes, "restartPolicy": "RecreateGroupOnPodRestart",
                        "leaderTemplate": leader, "workerTemplate": worker,
                    },
                })
            }
        };
        [(Kind::Service, sealed(service)), (kind, sealed(set))]
    }

    /// With the labels of `object`. Without a `post`, it is a build's.
    fn template(
        &self,
        object: &Value,
        (image, pods, needs): (&str, &Pods, Needs),
        words: &[&str],
        post: Option<&Post>,
    ) -> Value {
        let own = [
            ("HOME", WORK.into()),
            ("USER", "enginery".into()),
            ("ENGINERY_STATE", format!("{WORK}/state")),
            ("HF_HOME", format!("{WORK}/hub")),
            (TERMINATION_LOG, "/dev/termination-log".into()),
        ];
        let mut env: BTreeMap<&str, String> = own.into();
        env.extend(pods.env.iter().map(|(name, value)| (name.as_str(), value.clone())));
        // Kubernetes would put a secret's value in place of a `$(NAME)` in a spec's text.
        env.extend(post.map(|post| (POST, json!(post).to_string().replace('$', r"\u0024"))));
        let env: Vec<_> = env.iter().map(|(name, value)| json!({ "name": name, "value": value })).collect();

        let has_store =
            |path: &&String| self.store.folder.as_ref().is_some_and(|folder| folder.starts_with(path));
        let claims =
            pods.volumes.iter().filter(|(path, _)| post.is_none() || has_store(path)).map(|(path, claim)| {
                (
                    path.as_str(),
                    json!({ "persistentVolumeClaim": { "claimName": claim, "readOnly": post.is_some() } }),
                )
            });
        // Ranks talk through shared memory, of which a container has 64 MB.
        let scratch =
            [(WORK, json!({ "emptyDir": {} })), ("/dev/shm", json!({ "emptyDir": { "medium": "Memory" } }))];
        let (mut mounts, mut sources) = (Vec::new(), Vec::new());
        for (path, source) in scratch.into_iter().chain(claims) {
            // A pod with two volumes of one claim never starts.
            let index = sources.iter().position(|other| *other == source).unwrap_or(sources.len());
            sources.extend((index == sources.len()).then_some(source));
            mounts.push(json!({ "name": format!("volume-{index}"), "mountPath": path }));
        }
        let volumes = sources.into_iter().enumerate().map(|(index, mut volume)| {
            volume["name"] = format!("volume-{index}").into();
            volume
        });
        let volumes: Vec<_> = volumes.collect();

        let store =
            self.store.folder.as_ref().map_or(self.store.name.clone(), |folder| folder.display().to_string());
        let container = json!({
            "name": "enginery", "image": image, "command": ["enginery"], "args": ([words, &["--store", &store]].concat()),
            "env": env, "envFrom": [{ "secretRef": { "name": if post.is_some() { REPLICAS_SECRET } else { BUILDS_SECRET } } }],
            "resources": resources(pods, needs), "volumeMounts": mounts,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": { "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } },
        });
        let spec = json!({
            "containers": [container], "volumes": volumes, "nodeSelector": pods.node_selector, "tolerations": pods.tolerations,
            "imagePullSecrets": pods.pull_secrets.iter().map(|name| json!({ "name": name })).collect::<Vec<_>>(),
            "serviceAccountName": pods.service_account, "runtimeClassName": pods.runtime_class,
            "priorityClassName": pods.priority_class,
            "automountServiceAccountToken": false, "enableServiceLinks": false,
            // A replica drains for a minute.
            "terminationGracePeriodSeconds": if post.is_some() { 70 } else { 5 },
            "securityContext": {
                "runAsNonRoot": pods.user != Some(0), "runAsUser": pods.user,
                "seccompProfile": { "type": "RuntimeDefault" },
            },
        });
        json!({ "metadata": { "labels": object["metadata"]["labels"] }, "spec": spec })
    }
}

fn resources(pods: &Pods, needs: Needs) -> Value {
    let size = |bytes: u64| format!("{}Mi", bytes.div_ceil(1 << 20));
    let least = if needs.has_tool { TOOL_BYTES * needs.devices as u64 } else { 0 };
    let (cpu, memory) = (
        pods.cpu.unwrap_or(4).to_string(),
        (needs.memory.max(least) as f64 * pods.memory_factor.unwrap_or(1.25)) as u64,
    );
    // Without a limit, an engine starts a thread for each of the node's cores.
    let mut all = json!({
        "requests": { "cpu": cpu, "memory": size(memory), "ephemeral-storage": size(needs.disk.saturating_add(SPARE_BYTES)) },
        "limits": { "cpu": cpu, "memory": (!needs.has_tool).then(|| size(memory.saturating_mul(2))) },
    });
    if let Some(resource) = pods.resource(needs.hardware).filter(|_| needs.devices > 0) {
        ["requests", "limits"]
            .into_iter()
            .for_each(|bound| all[bound][resource] = needs.devices.to_string().into());
    }
    all
}
