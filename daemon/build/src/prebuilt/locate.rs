//! Reads the manifest, the report and the small files of a prebuilt engine for its plan, and later its weights.

use enginery_artifact::engine::{self, Manifest};
use enginery_artifact::{EngineKind, Journal, Report};
use enginery_base::engine_files::REPORT;
use enginery_base::error::Result;
use enginery_base::state::claims::Claims;
use enginery_base::state::{Staging, StateFolder};
use enginery_model::Files;
use enginery_model::files::COMPANIONS;
use enginery_plan::Prebuilt;
use enginery_spec::{EnginePin, Job, Runtime};

use super::copy::{EngineCopier, install_copy};
use super::location::EngineLocation;

/// An engine whose small files are staged, and whose weights are yet to be copied.
pub struct PendingCopy {
    location: EngineLocation,
    staging: Staging,
}

/// Reads what a plan needs of the engine. There is no pending copy if the state folder has the engine already.
pub async fn locate(
    pin: EnginePin,
    location: EngineLocation,
    job: &Job,
    state: &StateFolder,
    claims: &Claims,
) -> Result<(Prebuilt, Option<PendingCopy>)> {
    let name = engine::choose_folder_name(&pin, state);
    claims.add(state, &name).await;
    let staging = state.create_staging()?;
    let copier = EngineCopier { location: &location, pin: &pin, destination: staging.folder.path() };

    let local_folder = state.engine(&name);
    let verified_folder = local_folder.clone();
    let is_local = tokio::task::spawn_blocking(move || engine::verify(&verified_folder, None)).await?.is_ok();
    let folder = if is_local { &local_folder } else { staging.folder.path() };
    let manifest =
        if is_local { copier.read_pinned_manifest(folder)? } else { copy_small_files(&copier).await? };
    require_same_runtime(job, &pin, &manifest)?;

    let local_report = Report::read(folder).ok().flatten();
    let report = choose_report(&copier, job, &manifest, local_report).await?;
    if let Some(report) = &report {
        if let Some(refusal) = report.verdict.refusal() {
            return Err(refusal.into());
        }
        if report.engine_sha256 != manifest.weights_sha256() {
            return Err(copier.damage_error(&format!("{REPORT} is about other weights")));
        }
    }

    let files = Files::in_folder(folder)?;
    let hub_pin = match &location {
        EngineLocation::Hub { pin, .. } => Some(pin.clone()),
        EngineLocation::Folder(_) | EngineLocation::Store(_) | EngineLocation::NoStore => None,
    };
    let prebuilt = Prebuilt { pin, manifest, name, report, files, hub_pin, is_missing: !is_local };
    let pending_copy = if is_local { None } else { Some(PendingCopy { location, staging }) };
    Ok((prebuilt, pending_copy))
}

async fn copy_small_files(copier: &EngineCopier<'_>) -> Result<Manifest> {
    let manifest = copier.copy_manifest().await?;
    for name in manifest.files.keys() {
        if COMPANIONS.contains(&name.as_str()) {
            copier.copy_small_file(&manifest, name).await?;
        }
    }
    Ok(manifest)
}

fn require_same_runtime(job: &Job, pin: &EnginePin, manifest: &Manifest) -> Result<()> {
    let built_for = match manifest.recipe.kind() {
        EngineKind::Embedded => Runtime::Embedded,
        EngineKind::Export(export) => export.runtime,
    };
    if built_for == job.runtime() {
        return Ok(());
    }
    let cause = format!("is {}, but the engine {} is for {built_for}", job.runtime(), pin.id);
    let hint = format!("set it to {built_for}, or name the checkpoint as the model");
    Err(job.key_problem("target.runtime", &cause, &hint).into())
}

/// A store may have several reports of one engine. The one for this job's KV cache and gate text is preferred.
async fn choose_report(
    copier: &EngineCopier<'_>,
    job: &Job,
    manifest: &Manifest,
    local_report: Option<Report>,
) -> Result<Option<Report>> {
    match copier.location {
        EngineLocation::NoStore => Ok(local_report),
        EngineLocation::Folder(_) | EngineLocation::Hub { .. } => copier.copy_report(&[REPORT]).await,
        EngineLocation::Store(_) => {
            let kv_cache = match manifest.recipe.kind() {
                EngineKind::Embedded => job.kv_cache(&manifest.weights_type()),
                EngineKind::Export(export) => export.load_settings().kv_cache,
            };
            let preferred_name = Report::stored_name_for(kv_cache, job.gate_text_sha256().as_deref());
            if local_report
                .as_ref()
                .is_some_and(|report| report.verdict.passed && report.stored_name() == preferred_name)
            {
                return Ok(local_report);
            }
            match copier.copy_report(&[&preferred_name, REPORT]).await?.or(local_report) {
                Some(report) => Ok(Some(report)),
                None => Err(copier.damage_error(&format!("{REPORT} is missing"))),
            }
        }
    }
}

/// Copies the weights, which have about `weights_bytes`, and installs the engine in the state folder.
pub async fn fetch_weights(
    prebuilt: &Prebuilt,
    copy: PendingCopy,
    weights_bytes: u64,
    state: &StateFolder,
    journal: &Journal,
) -> Result<()> {
    let PendingCopy { location, staging } = copy;
    let manifest = &prebuilt.manifest;
    let copier = EngineCopier { location: &location, pin: &prebuilt.pin, destination: staging.folder.path() };
    let names = manifest.files.keys().filter(|name| !COMPANIONS.contains(&name.as_str())).collect();
    copier.copy_files(manifest, names, weights_bytes, journal).await?;
    install_copy(staging, manifest.clone(), &prebuilt.name, state).await
}
