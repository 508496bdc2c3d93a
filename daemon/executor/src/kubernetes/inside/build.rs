//! A build's pod: it reads its request, builds, and leaves the engine and a delivery in the artifact store.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use enginery_artifact::engine::MAX_MANIFEST_BYTES;
use enginery_artifact::{ArtifactStore, BuildEvent, Journal, MAX_NOTE_BYTES, Report};
use enginery_base::engine_files::MANIFEST;
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::state::StateFolder;
use enginery_base::state::claims::Claims;
use enginery_base::{child, host};
use enginery_build::prebuilt::stored;
use enginery_build::{BuildConfig, BuildHistory, BuildSetting, Builder};
use enginery_model::digest;
use enginery_model::files::read_text;
use enginery_spec::Job;
use enginery_targets::tools::VendorTools;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::kubernetes::build_request::{BuildRequest, REQUESTS_FOLDER, VERSION};
use crate::kubernetes::delivery::Delivery;

/// Progress is printed rarely, since a node keeps only a few megabytes of a pod's log.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

/// Carries out a build request, and prints its events on standard output. `location` is the request's name in the
/// artifact store, or a file.
pub async fn run_build(mut config: BuildConfig, location: &str) -> Result<Report> {
    let Some(store) = config.artifacts.clone() else {
        return Err(Error::usage("an order needs an artifact store", "name it with --store"));
    };
    let request = read_request(&store, location).await?;
    config.setting =
        if request.conditions.nodes > 1 { BuildSetting::MultiNodePod } else { BuildSetting::Pod };
    config.uses_pods = true;
    config.tools = VendorTools::only(request.job.runtime(), request.tool.clone());
    Arc::make_mut(&mut config.catalog).0.extend(request.device.clone());

    let work = |journal: Journal| async move {
        let report = build_engine(&config, &store, &request, &journal).await?;
        deliver(report, &request, &config.state, &store, &journal).await
    };
    Journal::run(work, print_events).await
}

async fn read_request(store: &ArtifactStore, location: &str) -> Result<BuildRequest> {
    let text = match location.strip_prefix(REQUESTS_FOLDER) {
        Some(digest) => match store.read_note(location).await? {
            Some(text) if digest::of_bytes(text.as_bytes()) == digest => text,
            _ => {
                let message = format!("{}/{location} is missing or damaged", store.location);
                return Err(Error::new(
                    ErrorClass::Retry,
                    message,
                    "check that the pods reach the daemon's store",
                ));
            }
        },
        None => read_text(location.as_ref(), location, MAX_NOTE_BYTES)?,
    };
    match serde_json::from_str::<BuildRequest>(&text) {
        Ok(request) if request.version == VERSION => Ok(request),
        _ => Err(Error::new(
            ErrorClass::Denied,
            format!("the image has Enginery {VERSION}, and the order is not of that version"),
            "set `image` under `pods` to one of the daemon's own version",
        )),
    }
}

async fn build_engine(
    config: &BuildConfig,
    store: &ArtifactStore,
    request: &BuildRequest,
    journal: &Journal,
) -> Result<Report> {
    let mut history = BuildHistory {
        pins: request.pins.clone(),
        rebuilt_at: request.rebuilt_at,
        regate: request.regate.clone(),
        ..BuildHistory::default()
    };
    if let Some(baseline) = &request.baseline {
        journal.begin_step("fetch");
        stored::fetch(store, &baseline.pin, &baseline.report.engine, &config.state, journal).await?;
        history.release = Some(baseline.report.clone());
    }
    require_planned_files(&request.job, config).await?;
    let builder = Builder::new(config.clone(), 1);
    let report = builder.build(&request.job, history, &Claims::default(), journal).await?;
    require_planned_files(&request.job, config).await?;
    Ok(report)
}

/// Checks that the job's folders hold here what the daemon saw in them. Other weights would pass their own gate, and
/// would then be served as the planned ones.
async fn require_planned_files(planned: &Job, config: &BuildConfig) -> Result<()> {
    let mut local = planned.clone();
    local.stamp_by_contents(&config.digests).await?;
    for (local_origin, planned_origin) in local.origins().zip(planned.origins()) {
        if local_origin != planned_origin {
            return Err(Error::new(
                ErrorClass::Retry,
                format!("the pod finds other files in {local_origin} than were planned"),
                "check that `volumes` under `pods` names the volume that has them",
            ));
        }
    }
    Ok(())
}

/// Uploads the report's folders, and then the delivery. A refused engine is uploaded too, so that a build with other
/// limits need not compile it again.
async fn deliver(
    mut report: Report,
    request: &BuildRequest,
    state: &StateFolder,
    store: &ArtifactStore,
    journal: &Journal,
) -> Result<Report> {
    journal.begin_step("store");
    // Files that were made here replace the store's, which may be damaged.
    let was_made_here = report.steps.iter().any(|step| ["compile", "tool"].contains(&step.name.as_str()));
    store.put_engine(&state.engine(&report.engine), &report, was_made_here).await?;
    for attachment in report.attached.all() {
        store.put_files(&state.engine(&attachment.id), &attachment.sha256).await?;
    }

    let mut manifests = BTreeMap::new();
    let mut bytes = 0;
    for name in report.folders() {
        let folder = state.engine(name);
        manifests.insert(name.clone(), read_text(&folder.join(MANIFEST), MANIFEST, MAX_MANIFEST_BYTES)?);
        bytes += host::total_file_size(&folder);
    }
    let store_step = journal.end_step().pop();
    report.steps.extend(store_step);
    let choices = report.choices.take();
    let delivery = Delivery { report, manifests, bytes, conditions: request.conditions.clone(), choices };
    delivery.save(store, &request.key()).await?;
    Ok(delivery.report)
}

async fn print_events(mut events: UnboundedReceiver<BuildEvent>) {
    let mut last_progress_at = Instant::now();
    while let Some(event) = events.recv().await {
        match event {
            // The daemon has resolved the pins itself.
            BuildEvent::Pinned(_) => continue,
            BuildEvent::Progress(_) if last_progress_at.elapsed() < PROGRESS_INTERVAL => continue,
            BuildEvent::Progress(_) => last_progress_at = Instant::now(),
            BuildEvent::Began(_) | BuildEvent::Ended(_) | BuildEvent::Log(_) | BuildEvent::Misread { .. } => {
            }
        }
        child::send_to_parent(&event);
    }
}
