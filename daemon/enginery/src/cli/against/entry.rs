//! Works out what a change would do to one job.

use enginery_artifact::Journal;
use enginery_base::error::Result;
use enginery_base::state::claims::Claims;
use enginery_build::{BuildConfig, BuildHistory, Builder};
use enginery_model::ModelKind;
use enginery_plan::Plan;
use enginery_spec::quantization::CheckpointKind;
use enginery_spec::{ChangeEffect, Job, Origin, Outline};
use serde_json::Value;

use super::comparison::{Action, Change, Entry};
use crate::cli::progress::{self, StepTimes};

/// Says which of a job's inputs is out of reach here, as the subject of "is not checked".
///
/// Pinned engines and absolute folders lie on the daemon's machine, and a pull request is seldom checked there.
fn unreachable_input(job: &Job, config: &BuildConfig) -> Option<&'static str> {
    let is_absolute = job.spec.model.path.as_deref().is_some_and(|path| !enginery_spec::is_relative(path));
    match &job.origin {
        Origin::Engine(_) if config.artifacts.is_none() => Some("without --store, its engine"),
        Origin::Folder { path, .. } if is_absolute && !path.exists() => {
            Some("its folder is not on this machine, so that")
        }
        _ => None,
    }
}

impl Entry {
    pub fn new(name: String, action: Action) -> Self {
        Self { name, ok: true, action, changes: Vec::new(), problems: Vec::new(), plan: None }
    }

    /// Compares a job with its old spec, and plans it if it would change.
    pub async fn compare_and_plan(
        &mut self,
        job: &Job,
        old: Option<Outline>,
        config: &BuildConfig,
        builder: &Builder,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let new = Outline::from_job(job, &config.digests).await?;
        let old = old.filter(|old| *old != Outline::default());
        // The first comparison assumes float weights, as most checkpoints have. Only a plan can tell the real kind.
        self.compare(old.as_ref(), &new, CheckpointKind::Floats);
        let may_differ = old.as_ref().is_some_and(|old| old.differs_by_checkpoint(&new));
        if !self.needs_plan() && !may_differ {
            return Ok(());
        }
        if job.spec.suspend {
            warnings.push(format!("{} has `suspend: true`, so this waits until that is removed", job.name));
        }
        if let Some(input) = unreachable_input(job, config) {
            warnings.push(format!("{}: {input} is not checked", job.name));
            return Ok(());
        }
        let plan = |journal| async move {
            builder.plan(job, &BuildHistory::default(), &Claims::default(), &journal).await
        };
        let (_, plan) = Journal::run(plan, |events| progress::follow(events, StepTimes::Hidden)).await?;
        let checkpoint = checkpoint_kind(&plan);
        self.compare(old.as_ref(), &new, checkpoint);
        let engine_changes = self.changes.iter().any(|change| change.key == "model.engine");
        let gives_vectors = plan.contents.summary.kind() == ModelKind::Embedder;
        if gives_vectors && (self.action == Action::Rebuild || engine_changes) {
            warnings.push(format!(
                "{} is an embedding model, and its vectors will change: embed your index again",
                job.name
            ));
        }
        if self.needs_plan() {
            self.plan = Some(plan);
        }
        Ok(())
    }

    pub fn add_rename(&mut self, old_name: String) {
        let change =
            Change { key: "name".into(), from: Some(old_name.into()), to: Some(self.name.clone().into()) };
        self.changes.insert(0, change);
        if matches!(self.action, Action::Update | Action::Unchanged) {
            self.action = Action::Rename;
        }
    }

    fn needs_plan(&self) -> bool {
        !matches!(self.action, Action::Update | Action::Unchanged)
    }

    /// Sets the action and the changes.
    fn compare(&mut self, old: Option<&Outline>, new: &Outline, checkpoint: CheckpointKind) {
        let Some(old) = old else {
            self.action = Action::Build;
            return;
        };
        let (old, new) = (old.with_defaults(checkpoint), new.with_defaults(checkpoint));
        let changes = old.changes(&new);
        self.action = match changes.iter().map(|change| change.effect).max() {
            Some(ChangeEffect::Rebuild) => Action::Rebuild,
            Some(ChangeEffect::Revalidate) => Action::Revalidate,
            Some(ChangeEffect::Reload) => Action::Reload,
            Some(ChangeEffect::Update) => Action::Update,
            None => Action::Unchanged,
        };
        let changes = changes.into_iter().map(|change| Change {
            key: change.key.into(),
            from: change.old_value.map(shorten_f32),
            to: change.new_value.map(shorten_f32),
        });
        self.changes = changes.collect();
    }
}

fn checkpoint_kind(plan: &Plan) -> CheckpointKind {
    if plan.contents.summary.embedding.is_some() {
        CheckpointKind::Embedding
    } else if plan.choices.from_quantized {
        CheckpointKind::Quantized
    } else {
        CheckpointKind::Floats
    }
}

/// Returns a number as it was typed. A spec's 0.2 is an f32, which has many more digits as an f64.
fn shorten_f32(value: &Value) -> Value {
    if value.is_f64()
        && let Some(number) = value.as_f64()
        && f64::from(number as f32) == number
        && let Ok(shortened) = format!("{:?}", number as f32).parse::<Value>()
    {
        return shortened;
    }
    value.clone()
}

#[test]
fn a_number_is_shown_as_it_was_typed() {
    let shown =
        [0.2f32.into(), 0.1234567891.into(), 16_777_216.into()].map(|value| shorten_f32(&value).to_string());
    assert_eq!(shown, ["0.2", "0.1234567891", "16777216"]);
}
