//! An engine that was built elsewhere, from the artifact store or a folder. It is copied into the
//! state folder, so that its release needs neither again.

use std::fs;
use std::path::{Path, PathBuf};

use enginery_compiler::Request;
use enginery_gate::{Limits, Name, Skip};
use enginery_model::files::{GGUF, MAX_COMPANION_BYTES};
use enginery_model::{Files, Problem, digest};

use super::engine::{self, MANIFEST, Manifest, REPORT};
use super::{Journal, Report};
use crate::artifacts::Artifacts;
use crate::claims::Claims;
use crate::error::{Class, Error, Result};
use crate::spec::quantization::size;
use crate::spec::{EnginePin, Job};
use crate::state::{Staging, State};

pub struct Prebuilt {
    pin: EnginePin,
    pub manifest: Manifest,
    /// Its name in the state folder: its id, unless other bytes have that.
    pub name: String,
    /// Of the gate that it passed where it was built.
    pub report: Option<Report>,
    /// All but the weights.
    pub files: Files,
    /// `None` if the state folder has it whole.
    missing: Option<(Place, Staging)>,
}

#[derive(Clone)]
pub enum Place {
    Folder(PathBuf),
    Store(Option<Artifacts>),
}

impl Prebuilt {
    pub async fn locate(
        pin: EnginePin,
        place: Place,
        job: &Job,
        state: &State,
        claims: &Claims,
    ) -> Result<Self> {
        let is_taken = |name: &str| engine::pin(&state.engine(name)).is_ok_and(|(there, _)| there != pin);
        let other = format!("{}-{:.8}", pin.id, pin.digest);
        let name = if is_taken(&pin.id) || state.engine(&other).exists() { other } else { pin.id.clone() };
        claims.add(state, &name).await;

        let (staging, local) = (state.stage()?, state.engine(&name));
        let (staged, checked) = (staging.folder.path(), local.clone());
        let is_local = tokio::task::spawn_blocking(move || engine::verify(&checked, None)).await?.is_ok();
        if !is_local && !place.copy(&pin, MANIFEST, staged, MAX_COMPANION_BYTES, &|_, _| ()).await? {
            return Err(place.lacks(&pin));
        }
        let folder = if is_local { &local } else { staged };
        let (found, manifest) =
            engine::pin(folder).map_err(|_| place.damaged(&pin, &format!("{MANIFEST} cannot be read")))?;
        if found != pin {
            return Err(place.damaged(&pin, &format!("{MANIFEST} does not have the pinned digest")));
        }
        for name in manifest.files.keys().filter(|name| !is_local && *name != GGUF) {
            place.copy_checked(&pin, &manifest, name, staged, MAX_COMPANION_BYTES, &|_, _| ()).await?;
        }

        let wanted = Report::file_name(job.kv_cache(&manifest.weights_type()), job.text_sha256().as_deref());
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
            Place::Folder(_) => place.report(&pin, &[REPORT], staged).await?,
        };
        if let Some(refusal) = report.as_ref().and_then(|report| report.verdict.refusal()) {
            return Err(refusal.into());
        }
        if report.as_ref().is_some_and(|report| report.engine_sha256 != manifest.sha256()) {
            return Err(place.damaged(&pin, &format!("{REPORT} is about other weights")));
        }
        let files = Files::in_folder(folder)?;
        Ok(Self { pin, manifest, name, report, files, missing: (!is_local).then_some((place, staging)) })
    }

    pub fn is_missing(&self) -> bool {
        self.missing.is_some()
    }

    /// Brings the weights, which have about this many `bytes`.
    pub async fn fetch(&mut self, bytes: u64, state: &State, journal: &Journal) -> Result<()> {
        let Some((place, staging)) = self.missing.take() else { return Ok(()) };
        let progress = |done, total| journal.progress(done, total);
        let limit = 2 * bytes + MAX_COMPANION_BYTES;
        place.copy_checked(&self.pin, &self.manifest, GGUF, staging.folder.path(), limit, &progress).await?;
        let (manifest, name, state) = (self.manifest.clone(), self.name.clone(), state.clone());
        let published = tokio::task::spawn_blocking(move || {
            engine::publish(staging.folder.path(), manifest, &name, &state)
        });
        if published.await??.files != self.manifest.files {
            let message = format!("another build has just taken the name {}", self.name);
            return Err(Error::new(Class::Retry, message, "build again"));
        }
        Ok(())
    }

    /// The limits that its gate had, for the keys that the spec leaves out.
    pub fn limits(&self) -> Option<Limits> {
        let limits = self.report.as_ref()?.limits.clone();
        Some(Limits { tokens: None, ..limits })
    }

    /// A spec that it shares with the daemon that built it may describe the engine, but cannot change it.
    pub fn misfits(&self, job: &Job) -> Vec<Problem> {
        let (recipe, report) = (&self.manifest.recipe, self.report.as_ref());
        let (weights, validate) = (self.manifest.weights_type(), &job.spec.validate);
        let text = |text: &Option<String>| text.as_ref().map(|text| digest::of_bytes(text.as_bytes()));
        let has_figure = |name| {
            report.is_some_and(|report| {
                report.verdict.checks.iter().any(|check| check.name == name && check.value.is_some())
            })
        };
        let (asked, tuning) = (&job.spec.quantization, recipe.tuning.as_ref());
        let (is_auto, is_plain) =
            tuning.map_or((false, false), |tuning| (tuning.goal.is_some(), tuning.plain.is_some()));
        let bytes = self.manifest.contents.as_ref().map_or(0, |contents| contents.bytes);
        let built = [
            ("quantization.method", asked.method.is_some_and(|method| method != recipe.method())),
            (
                "quantization.max_size",
                asked.max_size.as_deref().and_then(size).is_some_and(|limit| bytes > limit),
            ),
            (
                "quantization.weights",
                match (job.request(), recipe.precision) {
                    (Request::Nothing, _) => false,
                    _ if asked.is_auto() || is_auto => asked.is_auto() != is_auto,
                    // A quantized checkpoint may have made it a type that holds its integers.
                    (Request::Bits(format), Some(built)) if built.weights != format => {
                        built.weights.bits() != format.bits()
                            || !(is_plain
                                || self.manifest.contents.as_ref().is_some_and(|all| all.keeps_integers))
                    }
                    (_, built) => built.map(|built| built.weights) != Some(job.format()),
                },
            ),
            (
                "model.overrides",
                !job.changes.overrides.is_empty() && job.changes.overrides != recipe.changes.overrides,
            ),
            ("model.lora", !job.changes.lora.is_empty()),
            ("model.prompt_tuning", job.changes.prompt_tuning.is_some()),
            ("model.chat_template", job.template.is_some() && text(&job.template) != recipe.chat_template),
        ];
        let gated = [
            (
                "quantization.kv_cache",
                report.is_some_and(|report| report.load.kv_cache != job.kv_cache(&weights)),
            ),
            (
                "validate.file",
                job.gate_text.is_some()
                    && job.text_sha256() != report.and_then(|report| report.text_sha256.clone()),
            ),
            (
                "validate.tokens",
                validate.tokens.is_some()
                    && validate.tokens != report.map(|report| report.verdict.figures.tokens),
            ),
            ("validate.max_kl", validate.max_kl.is_some() && !has_figure(Name::Kl)),
            ("validate.max_kl_p99", validate.max_kl_p99.is_some() && !has_figure(Name::KlP99)),
            ("validate.min_top1", validate.min_top1.is_some() && !has_figure(Name::Top1)),
            ("validate.min_cosine", validate.min_cosine.is_some() && !has_figure(Name::Cosine)),
            (
                "validate.reference",
                job.reference.as_ref().is_some_and(|origin| {
                    report.and_then(|report| report.reference.clone()) != Some(origin.to_string())
                }),
            ),
            ("validate.max_perplexity", validate.max_perplexity.is_some() && !has_figure(Name::Perplexity)),
        ];
        let details: Vec<_> = asked.details().into_iter().map(|key| format!("quantization.{key}")).collect();
        let built = built.into_iter().chain(details.iter().map(|key| (key.as_str(), true)));
        let all = built.map(|key| (key, "built")).chain(gated.map(|key| (key, "gated")));
        let problems = all.filter(|((_, differs), _)| *differs).map(|((key, _), verb)| {
            let theirs = match key {
                "quantization.weights" => format!("with {weights}"),
                "quantization.method" => format!("with {}", recipe.method()),
                "model.lora" | "model.prompt_tuning" => "elsewhere".into(),
                _ if details.iter().any(|detail| detail == key) => "elsewhere".into(),
                "quantization.kv_cache" => format!(
                    "with {}",
                    report.map(|report| report.load.kv_cache.to_string()).unwrap_or_default()
                ),
                _ => "without this".into(),
            };
            let message = format!(
                "`{key}`: the engine {} was {verb} {theirs}, and has no checkpoint here",
                self.pin.id
            );
            job.place_of(key).problem(
                message,
                "make the key agree, or change it where the engine is built and take that engine",
            )
        });
        let mut problems: Vec<Problem> = problems.collect();
        if validate.skip.contains(&Skip::Generation) {
            let message =
                "`validate.skip`: `generation` is the one check that an engine from elsewhere must pass here";
            problems.push(job.place_of("validate.skip").problem(message, "take it off the list"));
        }
        problems
    }
}

impl Place {
    /// The first of these that is there. It stays in `to`, to be published with the engine.
    async fn report(&self, pin: &EnginePin, names: &[&str], to: &Path) -> Result<Option<Report>> {
        for name in names {
            if self.copy(pin, name, to, MAX_COMPANION_BYTES, &|_, _| ()).await? {
                fs::rename(to.join(name), to.join(REPORT)).map_err(Error::io(to))?;
                return Report::read(to).map_err(|_| self.damaged(pin, &format!("{name} cannot be read")));
            }
        }
        Ok(None)
    }

    /// False if there is no such file.
    async fn copy(
        &self,
        pin: &EnginePin,
        name: &str,
        to: &Path,
        limit: u64,
        progress: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<bool> {
        match self {
            Self::Store(None) => Ok(false),
            Self::Store(Some(store)) => store.get(pin, name, to, limit, progress).await,
            Self::Folder(folder) => match folder.join(name).metadata().ok().filter(fs::Metadata::is_file) {
                None => Ok(false),
                Some(file) if file.len() > limit => {
                    Err(self.damaged(pin, &format!("{name} is larger than it can be")))
                }
                Some(_) => tokio::fs::copy(folder.join(name), to.join(name))
                    .await
                    .map(|_| true)
                    .map_err(Error::io(&folder.join(name))),
            },
        }
    }

    async fn copy_checked(
        &self,
        pin: &EnginePin,
        manifest: &Manifest,
        name: &str,
        to: &Path,
        limit: u64,
        progress: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<()> {
        if !self.copy(pin, name, to, limit, progress).await? {
            return Err(self.damaged(pin, &format!("{name} is missing")));
        }
        let path = to.join(name);
        if Some(&tokio::task::spawn_blocking(move || digest::of_file(&path)).await??)
            != manifest.files.get(name)
        {
            return Err(self.damaged(pin, &format!("{name} is not as {MANIFEST} describes it")));
        }
        Ok(())
    }

    fn lacks(&self, pin: &EnginePin) -> Error {
        match self {
            // It may be on its way.
            Self::Store(Some(store)) => Error::new(
                Class::Wait,
                format!("the artifact store {} has no engine {pin}", store.name),
                "run `enginery pin JOB` on the daemon that built it, and check that both have the same --store",
            ),
            Self::Store(None) => Error::new(
                Class::Denied,
                format!("the engine {} is not here, and there is no artifact store", pin.id),
                "name the store that has it with --store",
            ),
            Self::Folder(_) => self.damaged(pin, &format!("{MANIFEST} is missing")),
        }
    }

    fn damaged(&self, pin: &EnginePin, what: &str) -> Error {
        match self {
            Self::Store(Some(store)) => store.damaged(pin, what),
            Self::Store(None) => {
                Error::stall(format!("the engine {} is damaged: {what}", pin.id), "name a store with --store")
            }
            Self::Folder(folder) => Error::stall(
                format!("the engine in {} is damaged: {what}", folder.display()),
                "copy the folder again",
            ),
        }
    }
}
