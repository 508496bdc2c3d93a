//! An engine that was built elsewhere, from the artifact store, the Hub or a folder. It is copied into the
//! state folder, so that its release needs none of them again.

mod misfits;
mod place;
pub mod stored;

use enginery_gate::Limits;
use enginery_model::Files;
use enginery_model::files::{COMPANIONS, MAX_COMPANION_BYTES};

pub use self::place::Place;
use super::engine::{self, Manifest, REPORT};
use super::recipe::Recipe;
use super::{Journal, Report};
use crate::error::{Class, Error, Result};
use crate::hub::Pin;
use crate::spec::{EnginePin, Job};
use crate::state::claims::Claims;
use crate::state::{Staging, State};
use crate::tools::Versions;

pub struct Prebuilt {
    pin: EnginePin,
    pub manifest: Manifest,
    /// Its name in the state folder: its id, unless other bytes have that.
    pub name: String,
    /// Of the gate that it passed where it was built.
    pub report: Option<Report>,
    /// Those that a plan reads.
    pub files: Files,
    /// Of one that was published.
    pub on_hub: Option<Pin>,
    /// `None` if the state folder has it whole.
    missing: Option<(Place, Staging)>,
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

impl Prebuilt {
    pub async fn locate(
        pin: EnginePin,
        place: Place,
        job: &Job,
        state: &State,
        claims: &Claims,
    ) -> Result<Self> {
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
        Ok(Self {
            pin,
            manifest,
            name,
            report,
            files,
            on_hub,
            missing: (!is_local).then_some((place, staging)),
        })
    }

    pub fn is_missing(&self) -> bool {
        self.missing.is_some()
    }

    /// Brings the weights, which have about this many `bytes`.
    pub async fn fetch(&mut self, bytes: u64, state: &State, journal: &Journal) -> Result<()> {
        let Some((place, staging)) = self.missing.take() else { return Ok(()) };
        let rest = self.manifest.files.keys().filter(|name| !COMPANIONS.contains(&name.as_str()));
        place
            .copy_all(&self.pin, &self.manifest, rest.collect(), staging.folder.path(), bytes, journal)
            .await?;
        settle(staging, self.manifest.clone(), &self.name, state).await
    }

    /// The limits that its gate had, for the keys that the spec leaves out.
    pub fn limits(&self) -> Option<Limits> {
        let limits = self.report.as_ref()?.limits.clone();
        Some(Limits { tokens: None, ..limits })
    }

    /// The name and the recipe of the engine that a tool of these versions makes of it. A tool's files suit only
    /// its own version.
    pub fn for_tool(&self, tool: Option<Versions>) -> (String, Recipe) {
        let (own, recipe) = (&self.manifest.recipe, self.manifest.recipe.with_tool(tool.clone()));
        match tool.is_none() || recipe == *own {
            true => (self.name.clone(), own.clone()),
            // A build of that recipe here may have other bytes.
            false => (format!("{}-{:.8}", recipe.id(), self.pin.digest), recipe),
        }
    }
}
