//! Plans a build for a pod: its request, its pod's settings, and what it needs of a node.

use enginery_artifact::{Journal, engine};
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::state::StateFolder;
use enginery_base::state::claims::Claims;
use enginery_build::{BuildConfig, BuildHistory, Builder};
use enginery_model::Problem;
use enginery_plan::Plan;
use enginery_spec::{Hardware, Job, Origin, Runtime};

use super::build_request::{BaselineRelease, BuildRequest, VERSION};
use super::cluster_config::ClusterConfig;
use super::pod_config::PodConfig;
use super::pod_template::PodNeeds;

pub struct PlannedBuild {
    pub request: BuildRequest,
    pub plan: Plan,
    pub pods: PodConfig,
    pub needs: PodNeeds,
}

/// Plans the job here, from metadata, and checks that the cluster's config can build it.
pub async fn plan_build(
    cluster_config: &ClusterConfig,
    config: &BuildConfig,
    builder: &Builder,
    job: &Job,
    history: &BuildHistory,
    journal: &Journal,
) -> Result<PlannedBuild> {
    let mut job = job.clone();
    // The number of replicas does not change a build, so it must not change the request.
    job.spec.parallelism.data = None;
    let target = &job.spec.target;
    let leaves_hardware_open =
        target.device.is_none() && matches!(target.hardware, None | Some(Hardware::Auto));
    if leaves_hardware_open && let Some(hardware) = cluster_config.pods.first_accelerator(job.runtime()) {
        job.spec.target.hardware = Some(hardware);
    }
    let (_, plan) = builder.plan(&job, history, &Claims::default(), journal).await?;
    job.spec.target.hardware = Some(plan.placement.hardware);
    // A pod sees a folder through another mount, where only the files' contents are the same.
    job.stamp_by_contents(&config.digests).await?;

    let device = job.spec.target.device_key().and_then(|key| config.catalog.0.get_key_value(&key));
    let pods = cluster_config.pods.resolve(&plan.placement, device.map(|(name, _)| name.as_str()));
    let mut problems = check_pod_config(cluster_config, &job, &plan, &pods);
    problems.extend(check_multi_node(cluster_config, &job, &plan, &pods));
    if !problems.is_empty() {
        return Err(Error { class: ErrorClass::Denied, problems });
    }

    let request = BuildRequest {
        version: VERSION.into(),
        pins: plan.download.pins.iter().map(|pin| (pin.origin(), pin.clone())).collect(),
        rebuilt_at: history.rebuilt_at,
        baseline: eval_baseline(&job, history, &config.state)?,
        regate: history.regate.clone(),
        conditions: cluster_config
            .gate_conditions(&plan.placement, &pods)
            .expect("a missing image is refused above"),
        tool: cluster_config.tools.get(job.runtime()).cloned(),
        device: device.map(|(name, device)| (name.clone(), device.clone())),
        job,
    };
    let needs = build_pod_needs(&request, &plan);
    Ok(PlannedBuild { request, plan, pods, needs })
}

/// Returns the release that `validate.eval` compares with.
fn eval_baseline(job: &Job, history: &BuildHistory, state: &StateFolder) -> Result<Option<BaselineRelease>> {
    match &history.release {
        Some(release) if job.cases.is_some() && release.can_be_baseline() => {
            let pin = engine::read_pin(&state.engine(&release.engine))?;
            Ok(Some(BaselineRelease { report: release.clone(), pin }))
        }
        _ => Ok(None),
    }
}

/// Checks that `pods` gives the build an image, its devices, and a way to its files.
fn check_pod_config(
    cluster_config: &ClusterConfig,
    job: &Job,
    plan: &Plan,
    pods: &PodConfig,
) -> Vec<Problem> {
    let runtime = job.runtime();
    let hardware = plan.placement.hardware;
    let missing_key = |key: &str, example: &str| {
        job.location.problem(
            format!("`pods` gives no `{key}` for {runtime} on {hardware}"),
            format!("add `{runtime}/{hardware}: {{{key}: {example}}}` under `pods` in the daemon's config"),
        )
    };
    let mut problems = Vec::new();
    if pods.image.is_none() {
        problems.push(missing_key("image", "NAME:TAG"));
    }
    if hardware != Hardware::Cpu && pods.device_resource(hardware).is_none() {
        problems.push(missing_key("resource", "VENDOR/gpu"));
    }
    if let Some(folder) = &cluster_config.store.folder
        && !pods.mounts(folder)
    {
        problems.push(job.location.problem(
            format!("pods cannot reach the artifact store {}", folder.display()),
            "use s3://BUCKET, or name its volume under `pods.default.volumes`",
        ));
    }
    for origin in job.origins() {
        if let Origin::Folder { path, .. } = origin
            && !pods.mounts(path)
        {
            problems.push(job.location.problem(
                format!("pods cannot reach the folder {}", path.display()),
                "put it on the Hub, or on a volume that the daemon has at the same path as `pods.default.volumes` gives",
            ));
        }
    }
    problems
}

/// Refuses what cannot be done for a model that needs more devices than one node has.
fn check_multi_node(
    cluster_config: &ClusterConfig,
    job: &Job,
    plan: &Plan,
    pods: &PodConfig,
) -> Vec<Problem> {
    let mut problems = Vec::new();
    if pods.nodes_per_replica(&plan.placement) <= 1 {
        return problems;
    }
    if job.runtime() != Runtime::Vllm && cluster_config.runs_engine(job) {
        let ranks = plan.placement.parallelism.world_size();
        let per_node = pods.devices_per_node.unwrap_or_default();
        problems.push(job.key_problem(
            "parallelism",
            &format!("calls for {ranks} devices, but a node has {per_node}, and only vllm spans nodes"),
            &format!("split it over at most {per_node}, or set `target.runtime: vllm`"),
        ));
    }
    if job.spec.validate.min_tokens_per_second.is_some() {
        problems.push(job.key_problem(
            "validate.min_tokens_per_second",
            "cannot be measured in the build of a model that spans nodes",
            "remove it",
        ));
    }
    problems
}

fn build_pod_needs(request: &BuildRequest, plan: &Plan) -> PodNeeds {
    let has_tool = request.tool.is_some();
    let compiler_needs = if has_tool { plan.kind.tool_needs() } else { None };
    let ranks = plan.placement.parallelism.world_size();
    let runtime = request.job.runtime();
    let devices = match runtime {
        Runtime::Embedded => ranks,
        Runtime::Mindspeed => 0,
        // Such a build starts no server.
        _ if !has_tool || request.conditions.nodes > 1 => 0,
        _ if request.job.spec.serve.is_some() => ranks,
        // Of the vendors' compilers, only TensorRT's needs a device.
        Runtime::TensorrtLlm if compiler_needs.is_some() => 1,
        _ => 0,
    };
    let disk_bytes = plan.download.total_bytes
        + plan.contents.bytes
        + plan.calibration.as_ref().map_or(0, |calibration| calibration.disk_bytes)
        + compiler_needs.map_or(0, |compiler| compiler.disk_bytes)
        + request.baseline.as_ref().map_or(0, |baseline| baseline.report.bytes);
    let memory_bytes = plan.pod_memory(has_tool).build_bytes;
    PodNeeds { hardware: plan.placement.hardware, memory_bytes, disk_bytes, devices, has_tool }
}
