//! `enginery plan --against`: what a change to the specs would do, for a pull request.

mod base;
mod comparison;
mod show;

use std::collections::BTreeMap;
use std::path::PathBuf;

use enginery_artifact::Journal;
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::state::claims::Claims;
use enginery_build::{BuildConfig, BuildHistory, Builder};
use enginery_controller::source::{DesiredJob, KnownJob, resolve_jobs};
use enginery_model::Problem;
use enginery_plan::Plan;
use enginery_spec::quantization::CheckpointKind;
use enginery_spec::{ChangeEffect, Job, Origin, Outline, Selector, likeness};
use serde_json::Value;

use self::base::ComparisonInput;
use self::comparison::{Action, Change, Comparison, Entry};
use super::exit::{CommandResult, exit_code_after};
use super::print;
use super::progress::{self, StepTimes};
use crate::api::OutlinedSpec;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum OutputFormat {
    Text,
    Json,
    #[value(alias = "md")]
    Markdown,
}

/// Compares the specs at `paths` with those of a git ref, a repository or a daemon, and prints the result.
pub async fn run(
    paths: &[PathBuf],
    against: &str,
    selectors: &[Selector],
    config: &BuildConfig,
    format: OutputFormat,
) -> CommandResult {
    let ComparisonInput { old_specs: mut before, selectors, new_specs: now } =
        base::read_both_sides(against, paths, selectors, &config.digests).await?;
    // A missing path that had specs before was removed by the change, which is no error.
    if before.is_empty()
        && let Some(missing) = paths.iter().find(|path| !path.exists())
    {
        return Err(Error::usage(
            format!("{}: there is no such file", missing.display()),
            "name the folder of specs",
        ));
    }
    // As on a daemon, the jobs of a file that has become broken are kept and not removed.
    let known = before.iter().map(|(name, spec)| KnownJob {
        name: name.clone(),
        file: spec.file.clone(),
        aliases: Vec::new(),
        was_valid: true,
    });
    let known: Vec<KnownJob> = known.collect();
    let (wanted, mut problems) = resolve_jobs(&now.select(&selectors, &known), &known);
    if before.is_empty() && wanted.is_empty() && problems.is_empty() {
        problems.push(Problem::new(
            "there is no spec on either side",
            "check the folder, and --select against the specs' `labels`",
        ));
    }
    let mut comparison = Comparison {
        ok: true,
        against: without_credentials(against),
        jobs: Vec::new(),
        problems,
        warnings: Vec::new(),
    };
    let mut exit_code = u8::from(!comparison.problems.is_empty());
    let removes_every_job = !before.is_empty() && wanted.is_empty();
    let mut old_names = old_names(&before, &wanted, config).await;
    // The number limits how many builds run at once, and this command only plans.
    let builder = Builder::new(config.clone(), 1);
    for (name, wanted) in wanted {
        let mut old = before.remove(&name).map(|spec| spec.keys);
        let old_name = old_names.remove(&name);
        if let Some(old_name) = &old_name {
            old = before.remove(old_name).map(|spec| spec.keys);
        }
        let mut entry = Entry::new(name, Action::Fail);
        let planned = match wanted {
            DesiredJob::Valid(job) => {
                entry.compare_and_plan(&job, old, config, &builder, &mut comparison.warnings).await
            }
            DesiredJob::Broken { problems, .. } => Err(problems.into()),
            DesiredJob::Unchanged => continue,
        };
        if let Err(error) = planned {
            exit_code = exit_code_after(exit_code, &error);
            entry.ok = false;
            entry.problems = error.problems;
        }
        if let Some(old_name) = old_name {
            entry.add_rename(old_name);
        }
        comparison.jobs.push(entry);
    }
    comparison.jobs.extend(before.into_keys().map(|name| Entry::new(name, Action::Remove)));
    if removes_every_job {
        comparison.warnings.push("this removes every job, so a daemon waits for `enginery confirm`".into());
    }
    comparison.ok = exit_code == 0;
    match format {
        OutputFormat::Json => print::json(&comparison),
        OutputFormat::Text => print::line(&show::text(&comparison)),
        OutputFormat::Markdown => print::line(&show::markdown(&comparison)),
    }
    let problems =
        comparison.jobs.into_iter().flat_map(|job| job.problems).chain(comparison.problems).collect();
    print::error(&Error { class: ErrorClass::Stall, problems });
    Ok(exit_code.into())
}

/// Finds the renamed jobs, and returns each one's old name by its new name.
async fn old_names(
    before: &BTreeMap<String, OutlinedSpec>,
    wanted: &BTreeMap<String, DesiredJob>,
    config: &BuildConfig,
) -> BTreeMap<String, String> {
    let was_valid = |name: &String| before.get(name).is_some_and(|spec| spec.keys != Outline::default());
    let mut removed = Vec::new();
    for (name, spec) in before {
        if was_valid(name) && !wanted.contains_key(name) {
            removed.push((name, spec.keys.traits(name, &spec.file)));
        }
    }
    let mut added = Vec::new();
    for (name, wanted) in wanted {
        // A file that cannot be read is reported with the spec's own entry.
        if let DesiredJob::Valid(job) = wanted
            && !was_valid(name)
            && let Ok(outline) = Outline::from_job(job, &config.digests).await
        {
            added.push((name, outline.traits(name, &job.location.file)));
        }
    }
    likeness::find_renames(&removed, &added)
        .into_iter()
        .map(|(old, new)| (new.clone(), old.clone()))
        .collect()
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

/// Returns the argument of `--against` for printing, without any password in a web address.
fn without_credentials(against: &str) -> String {
    match reqwest::Url::parse(against) {
        Ok(url) if url.scheme().starts_with("http") => {
            url.origin().ascii_serialization() + url.path().trim_end_matches('/')
        }
        _ => against.into(),
    }
}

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
    fn new(name: String, action: Action) -> Self {
        Self { name, ok: true, action, changes: Vec::new(), problems: Vec::new(), plan: None }
    }

    /// Compares a job with its old spec, and plans it if it would change.
    async fn compare_and_plan(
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
        if checkpoint == CheckpointKind::Embedding && (self.action == Action::Rebuild || engine_changes) {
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

    fn add_rename(&mut self, old_name: String) {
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

#[test]
fn a_number_is_shown_as_it_was_typed() {
    let shown =
        [0.2f32.into(), 0.1234567891.into(), 16_777_216.into()].map(|value| shorten_f32(&value).to_string());
    assert_eq!(shown, ["0.2", "0.1234567891", "16777216"]);
}
