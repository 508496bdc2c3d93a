//! What a build's pod is told, and what it needs of a node.

use std::collections::BTreeMap;
use std::sync::Arc;

use enginery_artifact::{Conditions, Journal, Pin, Placement, Report, engine};
use enginery_base::error::{Class, Error, Result};
use enginery_base::state::claims::Claims;
use enginery_build::{Builder, History, Regate};
use enginery_model::{Problem, digest};
use enginery_plan::Plan;
use enginery_spec::{EnginePin, Hardware, Job, Origin, Runtime};
use enginery_targets::devices::Device;
use enginery_targets::tools::Tool;
use serde::{Deserialize, Serialize};

use super::objects::{Needs, Site};
use super::pods::Pods;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub version: String,
    /// For one replica, on the hardware that was planned for.
    pub job: Job,
    pub pins: BTreeMap<String, Pin>,
    pub rebuilt_at: Option<i64>,
    /// The release that `validate.eval` compares with.
    pub baseline: Option<(Arc<Report>, EnginePin)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub regate: Option<Regate>,
    pub conditions: Conditions,
    pub tool: Option<Tool>,
    /// `target.device`, which the pod may not know.
    pub device: Option<(String, Device)>,
}

/// An order, and where it can run.
pub struct Planned {
    pub order: Order,
    pub plan: Plan,
    pub pods: Pods,
    pub needs: Needs,
}

impl Order {
    /// The same for all orders that would give the same report, whichever job they are of.
    pub fn key(&self) -> String {
        let Self { version, job, pins, rebuilt_at, baseline, regate, conditions, device, tool: _ } = self;
        // A model card has the whole spec.
        let card = job.spec.publish.as_ref().map(|_| (&job.name, &job.spec));
        let baseline = baseline.as_ref().map(|(report, pin)| (pin, report.load.kv_cache));
        let key =
            digest::of_value(&(version, job.inputs(), pins, rebuilt_at, baseline, conditions, device, card));
        match regate {
            Some(regate) => digest::of_value(&(key, regate)),
            None => key,
        }
    }
}

impl Site {
    pub async fn plan(
        &self,
        builder: &Builder,
        job: &Job,
        history: &History,
        journal: &Journal,
    ) -> Result<Planned> {
        let mut job = job.clone();
        job.spec.parallelism.data = None;
        let (runtime, target) = (job.runtime(), &mut job.spec.target);
        if target.device.is_none() && target.hardware.is_none_or(|own| own == Hardware::Auto) {
            target.hardware = self.targets.best(runtime).or(target.hardware);
        }
        let (_, plan) = builder.plan(&job, history, &Claims::default(), journal).await?;
        job.spec.target.hardware = Some(plan.placement.hardware);
        job.stamp_by_contents(&builder.digests).await?;

        let device = job.spec.target.device_key().and_then(|key| builder.catalog.0.get_key_value(&key));
        let pods = self.targets.of(&plan.placement, device.map(|(name, _)| name.as_str()));
        let (tool, nodes) = (self.tools.get(job.runtime()).cloned(), pods.nodes(&plan.placement));
        let problems = self.misfits(&job, &plan, &pods, nodes);
        let (Some(conditions), true) = (self.conditions(&plan.placement, &pods), problems.is_empty()) else {
            return Err(Error { class: Class::Denied, problems });
        };
        let release =
            history.release.clone().filter(|release| job.cases.is_some() && release.export.is_none());
        let baseline = release.map(|release| {
            engine::pin(&builder.state.engine(&release.engine)).map(|(pin, _)| (release, pin))
        });
        let order = Order {
            version: VERSION.into(),
            pins: plan.pins.iter().map(|pin| (pin.origin(), pin.clone())).collect(),
            rebuilt_at: history.rebuilt_at,
            baseline: baseline.transpose()?,
            regate: history.regate.clone(),
            device: device.map(|(name, device)| (name.clone(), device.clone())),
            job,
            conditions,
            tool,
        };
        Ok(Planned { needs: needs(&order, &plan), order, plan, pods })
    }

    /// `None` without an image.
    pub fn conditions(&self, placement: &Placement, pods: &Pods) -> Option<Conditions> {
        let Pods { node_selector, cpu, env, runtime_class, .. } = pods;
        let (resource, tool) = (pods.resource(placement.hardware), self.tools.get(placement.runtime));
        let settings = digest::of_value(&(node_selector, cpu, env, runtime_class, resource, tool));
        Some(Conditions { image: pods.image.clone()?, nodes: pods.nodes(placement), settings })
    }

    fn misfits(&self, job: &Job, plan: &Plan, pods: &Pods, nodes: usize) -> Vec<Problem> {
        let (runtime, hardware, ranks) =
            (job.runtime(), plan.placement.hardware, plan.placement.parallelism.world());
        let lacks = |key: &str, example: &str| {
            job.place.problem(
                format!("`pods` gives no `{key}` for {runtime} on {hardware}"),
                format!(
                    "add `{runtime}/{hardware}: {{{key}: {example}}}` under `pods` in the daemon's config"
                ),
            )
        };
        let mut all = Vec::new();
        all.extend(pods.image.is_none().then(|| lacks("image", "NAME:TAG")));
        all.extend(
            (hardware != Hardware::Cpu && pods.resource(hardware).is_none())
                .then(|| lacks("resource", "VENDOR/gpu")),
        );
        all.extend(self.store.folder.as_ref().filter(|folder| !pods.reaches(folder)).map(|folder| {
            let message = format!("pods cannot reach the artifact store {}", folder.display());
            job.place.problem(message, "use s3://BUCKET, or name its volume under `pods.default.volumes`")
        }));
        for origin in job.origins() {
            if let Origin::Folder { path, .. } = origin
                && !pods.reaches(path)
            {
                let hint = "put it on the Hub, or on a volume that the daemon has at the same path as `pods.default.volumes` gives";
                all.push(job.place.problem(format!("pods cannot reach the folder {}", path.display()), hint));
            }
        }
        if nodes > 1 && runtime != Runtime::Vllm && self.runs(job) {
            let most = pods.devices_per_node.unwrap_or_default();
            let cause =
                format!("calls for {ranks} devices, but a node has {most}, and only vllm spans nodes");
            all.push(job.refusal(
                "parallelism",
                &cause,
                &format!("split it over at most {most}, or set `target.runtime: vllm`"),
            ));
        }
        if nodes > 1 && job.spec.validate.min_tokens_per_second.is_some() {
            all.push(job.refusal(
                "validate.min_tokens_per_second",
                "cannot be measured in the build of a model that spans nodes",
                "remove it",
            ));
        }
        all
    }

    /// Whether a pod would run the engine itself, in its gate or as a replica.
    pub fn runs(&self, job: &Job) -> bool {
        let runtime = job.runtime();
        runtime.is_embedded()
            || (job.spec.serve.is_some()
                && runtime != Runtime::Mindspeed
                && self.tools.get(runtime).is_some())
    }
}

fn needs(order: &Order, plan: &Plan) -> Needs {
    let (runtime, has_tool) = (order.job.runtime(), order.tool.is_some());
    let tool = plan.tool.filter(|_| has_tool);
    let devices = match runtime {
        Runtime::Embedded => plan.placement.parallelism.world(),
        Runtime::Mindspeed => 0,
        _ if !has_tool || order.conditions.nodes > 1 => 0,
        _ if order.job.spec.serve.is_some() => plan.placement.parallelism.world(),
        // Of the compilers, only TensorRT's needs a device.
        _ => usize::from(runtime == Runtime::TensorrtLlm && tool.is_some()),
    };
    let disk = [
        plan.download_bytes,
        plan.engine_bytes,
        plan.calibration.as_ref().map_or(0, |calibration| calibration.disk_bytes),
        tool.map_or(0, |tool| tool.disk_bytes),
        order.baseline.as_ref().map_or(0, |(release, _)| release.bytes),
    ];
    Needs {
        hardware: plan.placement.hardware,
        memory: plan.memory_beside_tool(has_tool)[0],
        disk: disk.iter().sum(),
        devices,
        has_tool,
    }
}
