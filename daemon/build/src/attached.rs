//! Builds the adapters and the draft that are served beside an engine.

use std::fs;
use std::path::Path;

use enginery_artifact::{Attached, Event, Journal, Recipe, Report, engine};
use enginery_base::error::{Error, Result};
use enginery_base::state::State;
use enginery_base::state::claims::Claims;
use enginery_compiler::calibrate::Method;
use enginery_gate::{Folds, Gate, Known, Observer, Trial, Verdict};
use enginery_model::files::GGUF;
use enginery_model::{Changes, Checkpoint, Files, digest};
use enginery_spec::Job;
use serde::{Deserialize, Serialize};

use crate::opened::Opened;
use crate::{Builder, History};

/// An adapter that the worker is to write and gate.
#[derive(Serialize, Deserialize)]
pub struct Adapter {
    pub name: String,
    /// Its last LoRA is this one.
    pub recipe: Recipe,
    pub files: Files,
}

impl Builder {
    /// One step of the job's build, with all the steps of a build within it.
    pub(super) async fn build_draft(
        &self,
        draft: &Job,
        history: &History,
        claims: &Claims,
        journal: &Journal,
    ) -> Result<Report> {
        journal.step("draft");
        let history =
            History { pins: history.pins.clone(), rebuilt_at: history.rebuilt_at, ..History::default() };
        let work = |own: Journal| async move { self.build_engine(draft, &history, claims, &own).await };
        let report = Journal::keep(work, |mut events| async move {
            while let Some(event) = events.recv().await {
                match event {
                    Event::Log(line) => journal.log(format!("draft: {line}")),
                    Event::Pinned(_) | Event::Progress(_) => journal.send(event),
                    Event::Began(_) | Event::Ended(_) => {}
                }
            }
        });
        let report = report.await?;
        report.verdict.refusal().map_or(Ok(report), |problem| Err(problem.into()))
    }
}

impl Adapter {
    /// Blocking. Adds its check to the engine's verdict.
    pub fn build(
        &self,
        opened: &Opened,
        state: &State,
        trial: Trial,
        verdict: &mut Verdict,
        observer: &mut dyn Observer,
    ) -> Result<Attached> {
        let (source, id) = (opened.source, self.recipe.id());
        let manifest =
            engine::verify(&state.engine(&id), None).or_else(|_| self.write(opened, state, trial.engine))?;
        let mut changes = source.changes();
        changes.lora.push((self.files.clone(), 1.0));
        let merged = Checkpoint::changed(source.reference.as_ref().unwrap_or(&source.files), &changes)?;
        let gate = Gate {
            checkpoint: None,
            leeway: opened.leeway(),
            original: Some(Known {
                weights: &merged,
                id: &digest::of_value(&(self.recipe.weights_id(&self.recipe.files), &source.reference_id)),
            }),
            text: opened.text.as_ref(),
            trial,
            cache: &state.cache("reference"),
        };
        gate.adapter(&self.name, &state.engine(&id).join(GGUF), verdict, observer)?;
        Ok(Attached { id, sha256: manifest.sha256() })
    }

    fn write(&self, opened: &Opened, state: &State, engine: &Path) -> Result<engine::Manifest> {
        let (source, base) = (opened.source, opened.checkpoint.as_ref().expect("the plan has asked for one"));
        let alone =
            Changes { lora: vec![(self.files.clone(), 1.0)], prompt_tuning: None, ..source.changes() };
        let adapted = Checkpoint::changed(&source.files, &alone)?;
        let folds = (source.recipe.method() != Method::Rtn).then(|| Folds::read(engine, base)).transpose()?;
        let bytes = enginery_compiler::gguf::adapter(base, &|role| {
            let mut factors = if role.layer().is_some() { adapted.factors(role)? } else { None };
            folds.iter().zip(&mut factors).for_each(|(folds, factors)| folds.apply(role, factors));
            Ok(factors)
        })?;
        let staging = state.stage()?;
        let (folder, sha256) = (staging.folder.path(), digest::of_bytes(&bytes));
        fs::write(folder.join(GGUF), bytes).map_err(Error::io(folder))?;
        let manifest =
            engine::complete(folder, &self.recipe, &source.contents, sha256, &Files::default(), None)?;
        source.folders.iter().try_for_each(enginery_plan::Folder::confirm_unchanged)?;
        engine::publish(folder, manifest, &self.recipe.id(), state)
    }
}
