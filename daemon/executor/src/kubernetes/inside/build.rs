use std::sync::Arc;
use std::time::{Duration, Instant};

use enginery_artifact::engine::MAX_MANIFEST_BYTES;
use enginery_artifact::{Artifacts, Event, Journal, MAX_NOTE_BYTES, Report};
use enginery_base::child;
use enginery_base::engine_files::MANIFEST;
use enginery_base::error::{Class, Error, Result};
use enginery_base::state::claims::Claims;
use enginery_build::prebuilt::stored;
use enginery_build::{Builder, History, Setting};
use enginery_model::digest;
use enginery_model::files::read_text;
use enginery_spec::Job;
use enginery_targets::tools::Tools;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::kubernetes::delivery::Delivery;
use crate::kubernetes::order::{Order, VERSION};

/// A node keeps a few megabytes of a pod's log.
const PROGRESS_PAUSE: Duration = Duration::from_secs(1);

/// `name` is the order's file, or its name in the store. Its events go to standard output.
pub async fn build(mut builder: Builder, name: &str) -> Result<Report> {
    let store = builder
        .artifacts
        .clone()
        .ok_or_else(|| Error::usage("an order needs an artifact store", "name it with --store"))?;
    let order = read(&store, name).await?;
    builder.setting = if order.conditions.nodes > 1 { Setting::SpanningPod } else { Setting::Pod };
    builder.uses_pods = true;
    builder.tools = Tools::only(order.job.runtime(), order.tool.clone());
    Arc::make_mut(&mut builder.catalog).0.extend(order.device.clone());

    let work = |journal: Journal| async move {
        let mut history = History {
            pins: order.pins.clone(),
            rebuilt_at: order.rebuilt_at,
            regate: order.regate.clone(),
            ..History::default()
        };
        if let Some((release, pin)) = &order.baseline {
            journal.step("fetch");
            stored::fetch(&store, pin, &release.engine, &builder.state, &journal).await?;
            history.release = Some(release.clone());
        }
        confirm_folders(&order.job, &builder).await?;
        let mut report = builder.build(&order.job, history, &Claims::default(), &journal).await?;
        confirm_folders(&order.job, &builder).await?;
        journal.step("store");
        let (mut manifests, mut bytes) = (std::collections::BTreeMap::new(), 0);
        // A refused engine too, so that other limits cost no second compile. What was made here replaces a damaged copy.
        let is_new = report.steps.iter().any(|step| ["compile", "tool"].contains(&step.name.as_str()));
        store.put(&builder.state.engine(&report.engine), &report, is_new).await?;
        for attached in report.attached.all() {
            store.put_files(&builder.state.engine(&attached.id), &attached.sha256).await?;
        }
        for name in report.folders() {
            let folder = builder.state.engine(name);
            manifests.insert(name.clone(), read_text(&folder.join(MANIFEST), MANIFEST, MAX_MANIFEST_BYTES)?);
            bytes += enginery_base::host::size(&folder);
        }
        report.steps.extend(journal.finish().pop());
        let delivery = Delivery {
            choices: report.choices.take(),
            report,
            manifests,
            bytes,
            conditions: order.conditions.clone(),
        };
        delivery.put(&store, &order.key()).await.map(|()| delivery.report)
    };
    Journal::keep(work, tell).await
}

/// Other weights would pass their own gate, and be served as those that were ordered.
async fn confirm_folders(ordered: &Job, builder: &Builder) -> Result<()> {
    let mut here = ordered.clone();
    here.stamp_by_contents(&builder.digests).await?;
    let other = here.origins().zip(ordered.origins()).find(|(here, ordered)| here != ordered);
    other.map_or(Ok(()), |(folder, _)| {
        let message = format!("the pod finds other files in {folder} than were planned");
        Err(Error::new(
            Class::Retry,
            message,
            "check that `volumes` under `pods` names the volume that has them",
        ))
    })
}

async fn read(store: &Artifacts, name: &str) -> Result<Order> {
    let text = match name.strip_prefix("orders/") {
        Some(digest) => {
            store.read(name).await?.filter(|text| digest::of_bytes(text.as_bytes()) == digest).ok_or_else(
                || {
                    Error::new(
                        Class::Retry,
                        format!("{}/{name} is missing or damaged", store.name),
                        "check that the pods reach the daemon's store",
                    )
                },
            )?
        }
        None => read_text(name.as_ref(), name, MAX_NOTE_BYTES)?,
    };
    let order = serde_json::from_str(&text).ok().filter(|order: &Order| order.version == VERSION);
    order.ok_or_else(|| {
        let message = format!("the image has Enginery {VERSION}, and the order is not of that version");
        Error::new(Class::Denied, message, "set `image` under `pods` to one of the daemon's own version")
    })
}

async fn tell(mut events: UnboundedReceiver<Event>) {
    let mut last = Instant::now();
    while let Some(event) = events.recv().await {
        match event {
            Event::Pinned(_) => continue,
            Event::Progress(_) if last.elapsed() < PROGRESS_PAUSE => continue,
            Event::Progress(_) => last = Instant::now(),
            _ => {}
        }
        child::send(&event);
    }
}
