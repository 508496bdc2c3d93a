//! Makes an engine's folder in the worker: straight from the checkpoint, or by way of a calibration.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::Path;

use bytesize::ByteSize;
use enginery_artifact::engine::{self, Manifest};
use enginery_artifact::export::Export;
use enginery_artifact::{Account, Contents, Goal, Tuning};
use enginery_base::error::{Error, Result};
use enginery_base::state::{Staging, State};
use enginery_compiler::allocate::{self, allocate};
use enginery_compiler::calibrate::{Calibration, Losses, Method, Notes, Work};
use enginery_compiler::gguf::{Blueprint, Ready, Stack, Types};
use enginery_compiler::quantize::Form;
use enginery_gate::{Limits, Name, Observer, Skip, Trial};
use enginery_model::files::GGUF;
use enginery_model::{Checkpoint, Role, Weights, digest};
use enginery_plan::{Folder, ROUNDS, survey};

use crate::export;
use crate::opened::Opened;
use crate::worker::log;

const NEAR_ENOUGH: f64 = 0.8;

pub struct Compile<'a> {
    pub opened: &'a Opened<'a>,
    pub state: &'a State,
    pub trial: Trial<'a>,
}

pub type Staged = (Staging, Manifest);

impl Compile<'_> {
    pub fn run(&self, observer: &mut dyn Observer) -> Result<Manifest> {
        let (source, id) = (self.opened.source, self.opened.source.recipe.id());
        let publish = |(staging, manifest): Staged| {
            self.confirm_unchanged()?;
            engine::publish(staging.folder.path(), manifest, &id, self.state)
        };
        let Some((tuning, checkpoint)) = source.recipe.tuning.as_ref().zip(self.opened.checkpoint.as_ref())
        else {
            observer.step("compile");
            return publish(self.untuned(observer)?);
        };
        observer.step(if tuning.goal.is_some() { "survey" } else { "calibrate" });
        let folder = self.state.cache("calibration").join(&id);
        let _lock = hold(&folder)?;
        // Another job may have had the same recipe.
        let manifest = engine::verify(&self.state.engine(&id), None).or_else(|_| {
            let windows = &source.windows.iter().map(Vec::as_slice).collect::<Vec<_>>();
            publish(Tuned { compile: self, checkpoint, tuning, windows, folder: &folder }.run(observer)?)
        });
        if manifest.is_ok() || self.confirm_unchanged().is_err() {
            // What cannot go now goes with `gc`.
            let _ = fs::remove_dir_all(&folder);
        }
        manifest
    }

    /// Or the recipe would name bytes that other files gave.
    fn confirm_unchanged(&self) -> Result<()> {
        self.opened.source.folders.iter().try_for_each(Folder::confirm_unchanged)
    }

    fn untuned(&self, observer: &mut dyn Observer) -> Result<Staged> {
        let Opened { source, ready, checkpoint, .. } = self.opened;
        if source.recipe.export.is_some() {
            return export::write(self, None, &source.contents, observer);
        }
        let staging = self.state.stage()?;
        let (path, mut contents) = (staging.folder.path().join(GGUF), source.contents.clone());
        let mut progress = |done| observer.progress(done, source.contents.bytes);
        let sha256 = match checkpoint {
            Some(checkpoint) => {
                let blueprint = self.blueprint(checkpoint, &source.recipe.types)?;
                contents.quantization = (!source.recipe.types.is_empty())
                    .then(|| self.account(Vec::new()).with_tensors(&blueprint.stacks(), None));
                blueprint.write(checkpoint, None, &path, &mut progress)?
            }
            None => {
                let paths: Vec<_> =
                    ready.headers.iter().map(|header| source.files.0[&header.file].as_path()).collect();
                Ready(survey::tables(ready)).write(&paths, &path, &mut progress)?
            }
        };
        self.complete(staging, &contents, sha256)
    }

    fn blueprint(&self, checkpoint: &Checkpoint, types: &Types) -> Result<Blueprint> {
        let Opened { source, text, .. } = self.opened;
        let (text, precision) = text.as_ref().zip(source.recipe.precision).expect("a checkpoint has both");
        Ok(Blueprint::of(checkpoint.description(), text, (precision, types), &|role| {
            checkpoint.storage(role)
        })?)
    }

    fn account(&self, warnings: Vec<String>) -> Account {
        let source = self.opened.source;
        let tokens = source.windows.iter().map(Vec::len).sum();
        Account { method: source.recipe.method(), tokens, warnings, tensors: Vec::new(), layers: Vec::new() }
    }

    fn complete(&self, staging: Staging, contents: &Contents, sha256: String) -> Result<Staged> {
        let Opened { source, companions, template, .. } = self.opened;
        let manifest = engine::complete(
            staging.folder.path(),
            &source.recipe,
            contents,
            sha256,
            companions,
            template.as_deref(),
        )?;
        Ok((staging, manifest))
    }
}

/// Waits until no other build works in the folder.
fn hold(folder: &Path) -> Result<File> {
    loop {
        let held = fs::create_dir_all(folder)
            .and_then(|()| File::open(folder))
            .and_then(|file| file.lock().map(|()| file));
        let held = held.map_err(Error::io(folder))?;
        // The build before may have removed it.
        let identity = |found: std::io::Result<fs::Metadata>| {
            found.ok().map(|found| std::os::unix::fs::MetadataExt::ino(&found))
        };
        if identity(held.metadata()) == identity(folder.metadata()) {
            return Ok(held);
        }
    }
}

struct Tuned<'a> {
    compile: &'a Compile<'a>,
    checkpoint: &'a Checkpoint,
    tuning: &'a Tuning,
    windows: &'a [&'a [u32]],
    folder: &'a Path,
}

/// Hears nothing of the steps within a step.
struct Within<'a>(&'a mut dyn Observer);

impl Observer for Within<'_> {
    fn step(&mut self, _: &'static str) {}

    fn progress(&mut self, done: u64, total: u64) {
        self.0.progress(done, total);
    }
}

impl Tuned<'_> {
    fn run(&self, observer: &mut dyn Observer) -> Result<Staged> {
        let fixed = &self.compile.opened.source.recipe.types;
        if let Some(export) = &self.compile.opened.source.recipe.export {
            return self.export(export, observer);
        }
        let Some(goal) = &self.tuning.goal else { return self.engine(fixed, None, observer) };
        let losses = &self.survey(observer)?;
        observer.step("calibrate");

        let blueprint = self.compile.blueprint(self.checkpoint, fixed)?;
        let stacks = blueprint.stacks();
        let free: Vec<&Stack> = stacks.iter().filter(|stack| !fixed.contains_key(&stack.name)).collect();
        let beside = blueprint.bytes() - free.iter().map(|stack| stack.bytes(stack.format)).sum::<u64>();
        // The types, and the loss that is expected of those that were free.
        let choose = |room: u64, enough: f64| -> (Types, f64) {
            let chosen = free.iter().zip(allocate(&free, losses, room.saturating_sub(beside), enough));
            let loss = chosen.clone().map(|(stack, format)| stack.loss(losses, format)).sum();
            (chosen.map(|(stack, format)| (stack.name.clone(), format)).chain(fixed.clone()).collect(), loss)
        };
        match goal {
            Goal::Size(room) => self.engine(&choose(*room, 0.0).0, Some(losses), observer),
            Goal::Gate(_) => self.smallest(&|enough| choose(u64::MAX, enough), losses, &mut Within(observer)),
        }
    }

    /// It is kept, as it serves any goal.
    fn survey(&self, observer: &mut dyn Observer) -> Result<Losses> {
        let (recipe, Tuning { method, text, .. }) = (&self.compile.opened.source.recipe, self.tuning);
        let name = digest::of_value(&(recipe.version, recipe.weights_id(&recipe.files), method, text));
        let (folder, layers) =
            (self.folder.with_file_name(format!("survey-{name:.16}")), self.checkpoint.description().layers);
        let (_lock, work) = (hold(&folder)?, self.work(&folder)?);
        let mut progress = |done| observer.progress(done as u64, 8 * layers as u64);
        Ok(self.calibration(&work).survey(&allocate::formats(), &mut progress)?)
    }

    fn work(&self, folder: &Path) -> Result<Work> {
        let folders = self.compile.opened.source.folders.clone();
        Ok(Work::open(folder, move || folders.iter().all(|folder| folder.confirm_unchanged().is_ok()))?)
    }

    /// The survey's losses are estimates, so each engine is measured, and the next aims better.
    fn smallest(
        &self,
        choose: &dyn Fn(f64) -> (Types, f64),
        losses: &Losses,
        observer: &mut dyn Observer,
    ) -> Result<Staged> {
        let (mut enough, mut tried) = (0.9 * self.compile.trial.limits.max_kl, Vec::new());
        let mut best: Option<(Staged, u64, f64)> = None;
        while tried.len() < ROUNDS {
            let (types, expected) = choose(enough);
            if tried.contains(&types) {
                break;
            }
            let staged = self.engine(&types, Some(losses), observer)?;
            let (bytes, used) = (
                staged.1.contents.as_ref().map_or(0, |contents| contents.bytes),
                self.limits_used(&staged, observer)?,
            );
            log(format!("an engine of {} uses {:.0}% of the gate's limits", ByteSize(bytes), 100.0 * used));
            if best.as_ref().is_none_or(|(_, least, other)| {
                if *other > 1.0 { used < *other } else { used <= 1.0 && bytes < *least }
            }) {
                best = Some((staged, bytes, used));
            }
            if (NEAR_ENOUGH..=1.0).contains(&used) {
                break;
            }
            tried.push(types);
            // The last try must pass, if none has.
            let is_last_hope =
                tried.len() + 1 == ROUNDS && best.as_ref().is_some_and(|(.., used)| *used > 1.0);
            enough = expected * if is_last_hope { 0.25 } else { 0.9 } / used.max(0.1);
        }
        Ok(best.expect("there was a round").0)
    }

    /// How near the engine comes to the tightest of the limits on KL and top-1: above 1, it fails.
    fn limits_used(&self, (staging, _): &Staged, observer: &mut dyn Observer) -> Result<f64> {
        let Compile { opened, state, trial } = self.compile;
        let others = [
            Skip::Tokenizer,
            Skip::Conversion,
            Skip::Perplexity,
            Skip::Context,
            Skip::Generation,
            Skip::Speed,
        ];
        let limits = &Limits {
            skip: [&trial.limits.skip[..], &others].concat(),
            prompts: Vec::new(),
            ..trial.limits.clone()
        };
        let trial = Trial { engine: staging.folder.path(), limits, eval: None, ..*trial };
        let verdict = opened.gate(trial, &state.cache("reference")).run(observer)?;
        let used = verdict.checks.iter().filter_map(|check| match (check.name, check.value?, check.limit?) {
            (Name::Kl | Name::KlP99, value, limit) => Some(value / limit),
            // Disagreement grows with the root of KL.
            (Name::Top1, value, limit) => Some(((1.0 - value) / (1.0 - limit)).powi(2)),
            _ => None,
        });
        Ok(used.fold(if verdict.passed { 0.0 } else { 1.01 }, f64::max).min(1e6))
    }

    fn calibration<'a>(&'a self, work: &'a Work) -> Calibration<'a> {
        let Tuning { method, alpha, corrects_drift, .. } = *self.tuning;
        Calibration {
            weights: self.checkpoint,
            method,
            alpha: alpha.unwrap_or_default(),
            corrects_drift,
            windows: self.windows,
            work,
        }
    }

    fn calibrate(
        &self,
        calibration: Calibration,
        forms: &HashMap<Role, Form>,
        observer: &mut dyn Observer,
    ) -> Result<Notes> {
        let (layers, mut is_first) = (self.checkpoint.description().layers, true);
        let notes = calibration.run(forms, &mut |layer| {
            if std::mem::take(&mut is_first) && layer > 0 {
                log(format!("the calibration resumes after {layer} of {layers} layers"));
            }
            observer.progress(layer as u64, layers as u64);
        })?;
        notes.warnings().into_iter().for_each(|warning| log(format!("warning: {warning}")));
        observer.step("compile");
        Ok(notes)
    }

    fn export(&self, export: &Export, observer: &mut dyn Observer) -> Result<Staged> {
        let (work, forms) = (self.work(self.folder)?, export.artifact.forms(self.checkpoint.description()));
        let notes = self.calibrate(self.calibration(&work), &forms, observer)?;
        let quantization = Some(self.compile.account(notes.warnings()));
        let contents = Contents { quantization, ..self.compile.opened.source.contents.clone() };
        export::write(self.compile, Some((&work, &notes)), &contents, observer)
    }

    fn engine(&self, types: &Types, losses: Option<&Losses>, observer: &mut dyn Observer) -> Result<Staged> {
        let (model, recipe) = (self.checkpoint.description(), &self.compile.opened.source.recipe);
        let (blueprint, folder) =
            (self.compile.blueprint(self.checkpoint, types)?, self.folder.join(digest::of_value(types)));
        let (stacks, work) = (blueprint.stacks(), self.work(&folder)?);
        // `rtn` has a text only for the survey.
        let windows = if self.tuning.method == Method::Rtn { &[] } else { self.windows };
        let calibration = Calibration { windows, ..self.calibration(&work) };
        let notes = self.calibrate(calibration, &self.forms(&stacks, types), observer)?;
        let staging = self.compile.state.stage()?;
        let mut progress = |done| observer.progress(done, blueprint.bytes());
        let sha256 = blueprint.write(
            self.checkpoint,
            Some(&work),
            &staging.folder.path().join(GGUF),
            &mut progress,
        )?;
        let mut contents =
            Contents::compiled(model, (recipe.precision.expect("a checkpoint has one"), types), &blueprint);
        let account = self
            .compile
            .account(notes.warnings())
            .with_tensors(if types.is_empty() { &[] } else { &stacks }, losses);
        contents.quantization = Some(account);
        self.compile.complete(staging, &contents, sha256)
    }

    /// Plain groups are for the layers' matrices that have no type of their own.
    fn forms(&self, stacks: &[Stack], types: &Types) -> HashMap<Role, Form> {
        let forms = stacks.iter().flat_map(|stack| {
            let is_usual = stack.roles[0].layer().is_some() && !types.contains_key(&stack.name);
            let plain = self.tuning.plain.filter(|plain| is_usual && plain.holder() == Some(stack.format));
            stack.roles.iter().map(move |role| (*role, Form { format: stack.format, plain }))
        });
        forms.collect()
    }
}
