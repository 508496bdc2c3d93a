//! `enginery render`: a job's objects for a cluster without a daemon.
//!
//! The job's new pods wait for its build, so they replace the old ones only once the gate has passed.

use bytesize::ByteSize;
use enginery_artifact::Journal;
use enginery_base::error::Result;
use enginery_build::{BuildConfig, BuildHistory, Builder};
use enginery_spec::{Job, Serve};
use serde_json::{Value, json};

use super::build_plan::{PlannedBuild, plan_build};
use super::cluster_config::{ClusterConfig, Membership};
use super::delivery;
use super::inside::ReplicaConfig;
use super::kind::Kind;
use super::labels::{CONTAINER, group_name, slug};
use super::objects::{ReleaseObjects, ReleaseSettings, build_job, finalize, release_objects};

/// A ConfigMap holds 1 MiB, with its metadata.
const MAX_REQUEST_BYTES: u64 = 1000 << 10;
/// A job's name of up to this length can be the name of its Service as it is.
const MAX_PLAIN_NAME_LENGTH: usize = 35;

/// Returns the objects that build the job and, if a pod can run its engine, those that serve it.
pub async fn render(
    cluster_config: &ClusterConfig,
    config: &BuildConfig,
    job: &Job,
    journal: &Journal,
) -> Result<Vec<Value>> {
    refuse_daemon_keys(job)?;
    let builder = Builder::new(config.clone(), 1);
    let build = plan_build(cluster_config, config, &builder, job, &BuildHistory::default(), journal).await?;
    let mut objects = build_objects(cluster_config, job, &build)?;
    if let Some(serve) = &job.spec.serve
        && cluster_config.runs_engine(job)
    {
        let release = serving_objects(cluster_config, job, serve, &build);
        objects.extend([release.service, release.workload]);
    }
    Ok(objects)
}

fn refuse_daemon_keys(job: &Job) -> Result<()> {
    let spec = &job.spec;
    let mut keys = Vec::new();
    if spec.suspend {
        keys.push("suspend");
    }
    if spec.model.follow.is_some() {
        keys.push("model.follow");
    }
    if spec.validate.eval.is_some() {
        keys.push("validate.eval");
    }
    if spec.serve.as_ref().is_some_and(|serve| serve.idle_unload.is_some()) {
        keys.push("serve.idle_unload");
    }
    if keys.is_empty() {
        return Ok(());
    }
    let refuse =
        |key| job.key_problem(key, "has no effect without a daemon", "remove it, or use `enginery run`");
    Err(keys.into_iter().map(refuse).collect::<Vec<_>>().into())
}

/// Makes the ConfigMap that holds the build request, and the Job that reads it.
fn build_objects(cluster_config: &ClusterConfig, job: &Job, build: &PlannedBuild) -> Result<Vec<Value>> {
    let request_json = json!(build.request).to_string();
    let request_bytes = request_json.len() as u64;
    if request_bytes > MAX_REQUEST_BYTES {
        let message =
            format!("the spec and its texts take {}, more than a ConfigMap holds", ByteSize(request_bytes));
        let hint = "shorten `validate.file`, or take the calibration's text from the Hub";
        return Err(job.location.problem(message, hint).into());
    }
    // A Job cannot be edited, so its name depends on all that is in it. Any change then gives a new Job.
    let unnamed_job = build_job(cluster_config, "", build, "");
    let name = group_name("build", &job.name, &(build.request.key(), unnamed_job));

    let mut config_map = cluster_config.new_group_object(
        Kind::ConfigMap,
        Membership { group: &name, job: &job.name },
        "build",
    );
    config_map["data"] = json!({ "order.json": request_json });
    // A client-side apply would copy the object into an annotation, which holds only 256 KiB.
    config_map["metadata"]["annotations"]["argocd.argoproj.io/sync-options"] = "ServerSideApply=true".into();

    let mut kubernetes_job = build_job(cluster_config, &name, build, "/order/order.json");
    let job_spec = &mut kubernetes_job["spec"];
    let pod = &mut job_spec["template"]["spec"];
    append(&mut pod["volumes"], json!({ "name": "order", "configMap": { "name": name } }));
    append(&mut pod["containers"][0]["volumeMounts"], json!({ "name": "order", "mountPath": "/order" }));
    // Here Kubernetes retries. An eviction does not count as an attempt, and Enginery's own errors are final.
    job_spec["backoffLimit"] = 4.into();
    job_spec["podFailurePolicy"] = json!({ "rules": [
        { "action": "Ignore", "onPodConditions": [{ "type": "DisruptionTarget", "status": "True" }] },
        { "action": "FailJob", "onExitCodes": { "containerName": CONTAINER, "operator": "In", "values": [1, 2] } },
    ] });
    Ok(vec![finalize(config_map), finalize(kubernetes_job)])
}

fn serving_objects(
    cluster_config: &ClusterConfig,
    job: &Job,
    serve: &Serve,
    build: &PlannedBuild,
) -> ReleaseObjects {
    let PlannedBuild { request, plan, pods, .. } = build;
    // The name must stay the same from build to build, since clients address the Service by it.
    let group = if slug(&job.name, MAX_PLAIN_NAME_LENGTH) == job.name {
        format!("serve-{}", job.name)
    } else {
        group_name("serve", &job.name, &())
    };
    let memory_bytes = plan.pod_memory(request.tool.is_some()).replica_bytes;
    let settings = ReleaseSettings {
        job: &job.name,
        delivery: delivery::name_by_key(&request.key()),
        image: &request.conditions.image,
        pods,
        placement: &plan.placement,
        replicas: job.replicas(),
        memory_bytes,
        disk_bytes: plan.contents.bytes + plan.kind.tool_needs().map_or(0, |tool| tool.disk_bytes),
        replica_config: ReplicaConfig {
            group,
            names: [&job.name].into_iter().chain(&serve.aliases).cloned().collect(),
            defaults: serve.defaults.clone(),
            tokenization: serve.tokenization(),
            tool: request.tool.clone(),
            nodes: request.conditions.nodes,
        },
    };
    let mut objects = release_objects(cluster_config, &settings);
    // Argo CD applies this after the build, or the waiting pods could take the devices that their build needs.
    objects.workload["metadata"]["annotations"]["argocd.argoproj.io/sync-wave"] = "1".into();
    // The Service goes on sending connections for a moment after a pod is told to stop, so the pod waits.
    for pointer in ["/spec/template", "/spec/leaderWorkerTemplate/leaderTemplate"] {
        if let Some(template) = objects.workload.pointer_mut(pointer) {
            template["spec"]["containers"][0]["lifecycle"] =
                json!({ "preStop": { "sleep": { "seconds": 5 } } });
        }
    }
    objects
}

fn append(list: &mut Value, item: Value) {
    list.as_array_mut().expect("a pod always has volumes").push(item);
}
