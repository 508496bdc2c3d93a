//! A job's objects for a cluster without a daemon. Its new pods wait for its build, so they replace the old ones only
//! once the gate has passed.

use bytesize::ByteSize;
use enginery_artifact::Journal;
use enginery_base::error::Result;
use enginery_build::{Builder, History};
use enginery_spec::Job;
use serde_json::{Value, json};

use super::delivery;
use super::inside::Post;
use super::kind::Kind;
use super::objects::{self, Release, Site, sealed};

/// A ConfigMap holds 1 MiB.
const MAX_ORDER_BYTES: u64 = 1000 << 10;

pub async fn render(site: &Site, builder: &Builder, job: &Job, journal: &Journal) -> Result<Vec<Value>> {
    let (spec, serve) = (&job.spec, job.spec.serve.as_ref());
    let of_daemon = [
        ("suspend", spec.suspend),
        ("model.follow", spec.model.follow.is_some()),
        ("validate.eval", spec.validate.eval.is_some()),
        ("serve.idle_unload", serve.is_some_and(|serve| serve.idle_unload.is_some())),
    ];
    let refused = of_daemon.into_iter().filter(|(_, is_given)| *is_given);
    let refused: Vec<_> = refused
        .map(|(key, _)| {
            job.refusal(key, "has no effect without a daemon", "remove it, or use `enginery run`")
        })
        .collect();
    if !refused.is_empty() {
        return Err(refused.into());
    }

    let planned = site.plan(builder, job, &History::default(), journal).await?;
    let order = json!(planned.order).to_string();
    if order.len() as u64 > MAX_ORDER_BYTES {
        let message = format!(
            "the spec and its texts take {}, more than a ConfigMap holds",
            ByteSize(order.len() as u64)
        );
        return Err(job
            .place
            .problem(message, "shorten `validate.file`, or take the calibration's text from the Hub")
            .into());
    }
    // A Job cannot be changed, so what changes the build gives a new one.
    let name = objects::name("build", &job.name, &(planned.order.key(), site.job("", &planned, "")));
    let (mut map, mut build) = (
        site.member(Kind::ConfigMap, (&name, &job.name), "build"),
        site.job(&name, &planned, "/order/order.json"),
    );
    map["data"] = json!({ "order.json": order });
    // A client-side apply copies the object into an annotation, which holds 256 KiB.
    map["metadata"]["annotations"]["argocd.argoproj.io/sync-options"] = "ServerSideApply=true".into();
    let pod = &mut build["spec"]["template"]["spec"];
    push(&mut pod["volumes"], json!({ "name": "order", "configMap": { "name": name } }));
    push(&mut pod["containers"][0]["volumeMounts"], json!({ "name": "order", "mountPath": "/order" }));
    // A refusal is final, and an eviction is no attempt.
    build["spec"]["backoffLimit"] = 4.into();
    build["spec"]["podFailurePolicy"] = json!({ "rules": [
        { "action": "Ignore", "onPodConditions": [{ "type": "DisruptionTarget", "status": "True" }] },
        { "action": "FailJob", "onExitCodes": { "containerName": "enginery", "operator": "In", "values": [1, 2] } },
    ] });
    let mut all = vec![sealed(map), sealed(build)];

    if let Some(serve) = serve.filter(|_| site.runs(job)) {
        let (plan, tool, slug) = (&planned.plan, planned.order.tool.clone(), objects::slug(&job.name, 35));
        let release = Release {
            job: &job.name,
            delivery: delivery::of_key(&planned.order.key()),
            image: &planned.order.conditions.image,
            pods: &planned.pods,
            placement: &plan.placement,
            replicas: job.replicas(),
            memory: plan.memory_beside_tool(tool.is_some())[1],
            disk: plan.engine_bytes + plan.tool.map_or(0, |tool| tool.disk_bytes),
            post: Post {
                group: if slug == job.name {
                    format!("serve-{slug}")
                } else {
                    objects::name("serve", &job.name, &())
                },
                names: [&job.name].into_iter().chain(&serve.aliases).cloned().collect(),
                defaults: serve.defaults.clone(),
                tokenization: serve.tokenization(),
                nodes: planned.order.conditions.nodes,
                tool,
            },
        };
        let [(_, service), (_, mut set)] = site.release(&release);
        // Or waiting pods could take the devices that their build needs.
        set["metadata"]["annotations"]["argocd.argoproj.io/sync-wave"] = "1".into();
        // The Service goes on sending connections for a moment after a pod is told to stop.
        for template in ["/spec/template", "/spec/leaderWorkerTemplate/leaderTemplate"] {
            if let Some(template) = set.pointer_mut(template) {
                template["spec"]["containers"][0]["lifecycle"] =
                    json!({ "preStop": { "sleep": { "seconds": 5 } } });
            }
        }
        all.extend([service, set]);
    }
    Ok(all)
}

fn push(list: &mut Value, item: Value) {
    list.as_array_mut().expect("a pod has volumes").push(item);
}
