//! An engine that was built elsewhere, from the artifact store, the Hub or a folder. It is copied into the
//! state folder, so that its release needs none of them again.

mod place;
pub mod stored;

use enginery_artifact::engine::{self, Manifest};
use enginery_artifact::{Journal, Report};
use enginery_base::engine_files::REPORT;
use enginery_base::error::{Class, Error, Result};
use enginery_base::state::claims::Claims;
use enginery_base::state::{Staging, State};
use enginery_model::Files;
use enginery_model::files::{COMPANIONS, MAX_COMPANION_BYTES};
use enginery_plan::Prebuilt;
use enginery_spec::{EnginePin, Job};

pub use self::place::Place;

/// An engine whose small files are staged, and whose weights are still at their place.
pub struct PendingCopy {
    place: Place,
    staging: Staging,
}

/// Gives a whole copy its name in the state folder.
async fn settle(staging: Staging, manifest: Manifest, name: &str, state: &State) -> Result<()> {
    let (files, own, state) = (manifest.files.clone(), name.to_owned(), state.clone());
    let published =
        tokio::task::spawn_blocking(move || engine::publish(staging.folder.path(), manifest, &own, &state));
    if published.await??.files != files {
        return Err(Error::new(
            Class::Retry,
            format!("another build has just taken the name {name}"),
            "build again",
        ));
    }
    Ok(())
}

pub async fn locate(
    pin: EnginePin,
    place: Place,
    job: &Job,
    state: &State,
    claims: &Claims,
) -> Result<(Prebuilt, Option<PendingCopy>)> {
    let name = engine::name_for(&pin, state);
    claims.add(state, &name).await;

    let (staging, local) = (state.stage()?, state.engine(&name));
    let (staged, checked) = (staging.folder.path(), local.clone());
    let is_local = tokio::task::spawn_blocking(move || engine::verify(&checked, None)).await?.is_ok();
    if !is_local {
        place.copy_manifest(&pin, staged).await?;
    }
    let folder = if is_local { &local } else { staged };
    let manifest = place.manifest_in(folder, &pin)?;
    for name in manifest.files.keys().filter(|name| !is_local && COMPANIONS.contains(&name.as_str())) {
        place.copy_checked(&pin, &manifest, name, staged, MAX_COMPANION_BYTES, &|_, _| ()).await?;
    }

    let export = manifest.recipe.export.as_ref();
    let (runtime, asked) = (export.map(|export| export.runtime).unwrap_or_default(), job.runtime());
    if runtime != asked {
        let cause = format!("is {asked}, but the engine {} is for {runtime}", pin.id);
        return Err(job
            .refusal(
                "target.runtime",
                &cause,
                &format!("set it to {runtime}, or name the checkpoint as the model"),
            )
            .into());
    }
    let kv_cache =
        export.map_or_else(|| job.kv_cache(&manifest.weights_type()), |export| export.load().kv_cache);
    let wanted = Report::file_name(kv_cache, job.text_sha256().as_deref());
    let own = Report::read(folder).ok().flatten();
    let report = match &place {
        Place::Store(Some(_))
            if own.as_ref().is_some_and(|own| own.verdict.passed && own.stored_name() == wanted) =>
        {
            own
        }
        Place::Store(Some(_)) => {
            let missing = || place.damaged(&pin, &format!("{REPORT} is missing"));
            let found = place.report(&pin, &[&wanted, REPORT], staged).await?;
            Some(found.or(own).ok_or_else(missing)?)
        }
        Place::Store(None) => own,
        Place::Folder(_) | Place::Hub { .. } => place.report(&pin, &[REPORT], staged).await?,
    };
    if let Some(refusal) = report.as_ref().and_then(|report| report.verdict.refusal()) {
        return Err(refusal.into());
    }
    if report.as_ref().is_some_and(|report| report.engine_sha256 != manifest.sha256()) {
        return Err(place.damaged(&pin, &format!("{REPORT} is about other weights")));
    }
    let files = Files::in_folder(folder)?;
    let on_hub = if let Place::Hub { pin, .. } = &place { Some(pin.clone()) } else { None };
    let prebuilt = Prebuilt { pin, manifest, name, report, files, on_hub, is_missing: !is_local };
    Ok((prebuilt, (!is_local).then_some(PendingCopy { place, staging })))
}

/// Brings the weights, which have about this many `bytes`.
pub async fn fetch(
    prebuilt: &Prebuilt,
    copy: PendingCopy,
    bytes: u64,
    state: &State,
    journal: &Journal,
) -> Result<()> {
    let PendingCopy { place, staging } = copy;
    let rest = prebuilt.manifest.files.keys().filter(|name| !COMPANIONS.contains(&name.as_str()));
    place
        .copy_all(&prebuilt.pin, &prebuilt.manifest, rest.collect(), staging.folder.path(), bytes, journal)
        .await?;
    settle(staging, prebuilt.manifest.clone(), &prebuilt.name, state).await
}
