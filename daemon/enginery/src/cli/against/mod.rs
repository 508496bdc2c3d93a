//! `enginery plan --against`: what a change to the specs would do, for a pull request.

mod base;
mod show;

use std::collections::BTreeMap;
use std::path::PathBuf;

use enginery_artifact::Journal;
use enginery_base::error::{Class, Error, Result};
use enginery_base::state::claims::Claims;
use enginery_build::{Builder, History};
use enginery_controller::source::{Known, Wanted, settle};
use enginery_model::Problem;
use enginery_plan::Plan;
use enginery_spec::quantization::CheckpointKind;
use enginery_spec::{Effect, Job, Origin, Outline, Selector, likeness};
use serde::Serialize;
use serde_json::Value;

use self::base::Base;
use super::{Outcome, print, progress};
use crate::api::Outlined;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
    #[value(alias = "md")]
    Markdown,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    /// The job is new.
    Build,
    Rebuild,
    Revalidate,
    Reload,
    Update,
    /// Only its name changes, and what `Update` covers.
    Rename,
    Remove,
    /// The spec is broken, so the job would fail and keep its release.
    Fail,
    Unchanged,
}

#[derive(Serialize)]
struct Comparison {
    ok: bool,
    against: String,
    jobs: Vec<Entry>,
    /// Those that belong to no job.
    problems: Vec<Problem>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct Entry {
    name: String,
    ok: bool,
    action: Action,
    changes: Vec<Change>,
    problems: Vec<Problem>,
    /// Of a job that would change.
    plan: Option<Plan>,
}

#[derive(Serialize)]
struct Change {
    key: String,
    from: Option<Value>,
    to: Option<Value>,
}

pub async fn run(
    paths: &[PathBuf],
    against: &str,
    selectors: &[Selector],
    builder: &Builder,
    format: Format,
) -> Outcome {
    let Base { specs: mut before, selectors, now } =
        base::find(against, paths, selectors, &builder.digests).await?;
    if let Some(missing) = paths.iter().find(|path| !path.exists()).filter(|_| before.is_empty()) {
        return Err(Error::usage(
            format!("{}: there is no such file", missing.display()),
            "name the folder of specs",
        ));
    }
    // As on a daemon, a broken file holds the jobs that it had.
    let known = before.iter().map(|(name, spec)| Known {
        name: name.clone(),
        file: spec.file.clone(),
        aliases: Vec::new(),
        was_valid: true,
    });
    let known: Vec<Known> = known.collect();
    let (wanted, mut problems) = settle(&now.select(&selectors, &known), &known);
    if before.is_empty() && wanted.is_empty() && problems.is_empty() {
        problems.push(Problem::new(
            "there is no spec on either side",
            "check the folder, and --select against the specs' `labels`",
        ));
    }
    let mut found =
        Comparison { ok: true, against: shown(against), jobs: Vec::new(), problems, warnings: Vec::new() };
    let mut code = u8::from(!found.problems.is_empty());
    let is_emptied = !before.is_empty() && wanted.is_empty();
    let mut old_names = old_names(&before, &wanted, builder).await;
    for (name, wanted) in wanted {
        let mut old = before.remove(&name).map(|spec| spec.keys);
        let old_name = old_names.remove(&name);
        if let Some(old_name) = &old_name {
            old = before.remove(old_name).map(|spec| spec.keys);
        }
        let mut entry = Entry::new(name, Action::Fail);
        let planned = match wanted {
            Wanted::Valid(job) => entry.fill(&job, old, builder, &mut found.warnings).await,
            Wanted::Broken { problems, .. } => Err(problems.into()),
            Wanted::Unchanged => continue,
        };
        if let Err(error) = planned {
            // A wrong spec stays wrong when the Hub is back, so it decides.
            code = if code == 1 { 1 } else { error.exit_code() };
            (entry.ok, entry.problems) = (false, error.problems);
        }
        if let Some(old_name) = old_name {
            entry.add_rename(old_name);
        }
        found.jobs.push(entry);
    }
    found.jobs.extend(before.into_keys().map(|name| Entry::new(name, Action::Remove)));
    found.warnings.extend(
        is_emptied.then(|| "this removes every job, so a daemon waits for `enginery confirm`".into()),
    );
    found.ok = code == 0;
    match format {
        Format::Json => print::json(&found),
        Format::Text => print::line(&show::text(&found)),
        Format::Markdown => print::line(&show::markdown(&found)),
    }
    let problems = found.jobs.into_iter().flat_map(|job| job.problems).chain(found.problems).collect();
    print::error(&Error { class: Class::Stall, problems });
    Ok(code.into())
}

/// The names that the daemon's jobs have now, by the new names of the specs that would continue them.
async fn old_names(
    before: &BTreeMap<String, Outlined>,
    wanted: &BTreeMap<String, Wanted>,
    builder: &Builder,
) -> BTreeMap<String, String> {
    let was_valid = |name: &String| before.get(name).is_some_and(|spec| spec.keys != Outline::default());
    let mut gone = Vec::new();
    for (name, spec) in before {
        if was_valid(name) && !wanted.contains_key(name) {
            gone.push((name, spec.keys.traits(name, &spec.file)));
        }
    }
    let mut newcomers = Vec::new();
    for (name, wanted) in wanted {
        // A file that cannot be read is reported with the spec's own entry.
        if let Wanted::Valid(job) = wanted
            && !was_valid(name)
            && let Ok(outline) = Outline::of(job, &builder.digests).await
        {
            newcomers.push((name, outline.traits(name, &job.place.file)));
        }
    }
    likeness::pair(&gone, &newcomers).into_iter().map(|(old, new)| (new.clone(), old.clone())).collect()
}

/// A spec's 0.2 is an f32, which as an f64 has many more digits.
fn as_typed(value: &Value) -> Value {
    let narrow = value.as_f64().filter(|wide| value.is_f64() && f64::from(*wide as f32) == *wide);
    narrow.and_then(|wide| format!("{:?}", wide as f32).parse().ok()).unwrap_or_else(|| value.clone())
}

/// Without any password.
fn shown(against: &str) -> String {
    reqwest::Url::parse(against)
        .ok()
        .filter(|url| url.scheme().starts_with("http"))
        .map_or(against.into(), |url| url.origin().ascii_serialization() + url.path().trim_end_matches('/'))
}

impl Entry {
    fn new(name: String, action: Action) -> Self {
        Self { name, ok: true, action, changes: Vec::new(), problems: Vec::new(), plan: None }
    }

    async fn fill(
        &mut self,
        job: &Job,
        old: Option<Outline>,
        builder: &Builder,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let new = Outline::of(job, &builder.digests).await?;
        let old = old.filter(|old| *old != Outline::default());
        // Most checkpoints are of this kind, and only a plan can tell otherwise.
        self.compare(old.as_ref(), &new, CheckpointKind::Floats);
        let may_differ = old.as_ref().is_some_and(|old| old.differs_by_checkpoint(&new));
        if !self.needs_plan() && !may_differ {
            return Ok(());
        }
        if job.spec.suspend {
            warnings.push(format!("{} has `suspend: true`, so this waits until that is removed", job.name));
        }
        // These are the daemon's, and a pull request is seldom checked on its machine.
        let unseen = match &job.origin {
            Origin::Engine(_) if builder.artifacts.is_none() => Some("without --store, its engine"),
            Origin::Folder { path, .. }
                if !path.exists()
                    && job
                        .spec
                        .model
                        .path
                        .as_deref()
                        .is_some_and(|path| !enginery_spec::is_relative(path)) =>
            {
                Some("its folder is not on this machine, so that")
            }
            _ => None,
        };
        if let Some(what) = unseen {
            warnings.push(format!("{}: {what} is not checked", job.name));
            return Ok(());
        }
        let plan = |journal| async move {
            builder.plan(job, &History::default(), &Claims::default(), &journal).await
        };
        let (_, plan) = Journal::keep(plan, |events| progress::follow(events, false)).await?;
        let checkpoint = checkpoint_kind(&plan);
        self.compare(old.as_ref(), &new, checkpoint);
        let is_repinned = self.changes.iter().any(|change| change.key == "model.engine");
        if checkpoint == CheckpointKind::Embedding && (self.action == Action::Rebuild || is_repinned) {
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
        self.action = match changes.iter().map(|(.., effect)| *effect).max() {
            Some(Effect::Rebuild) => Action::Rebuild,
            Some(Effect::Revalidate) => Action::Revalidate,
            Some(Effect::Reload) => Action::Reload,
            Some(Effect::Update) => Action::Update,
            None => Action::Unchanged,
        };
        let changes = changes.into_iter().map(|(key, from, to, _)| Change {
            key: key.into(),
            from: from.map(as_typed),
            to: to.map(as_typed),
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
        [0.2f32.into(), 0.1234567891.into(), 16_777_216.into()].map(|value| as_typed(&value).to_string());
    assert_eq!(shown, ["0.2", "0.1234567891", "16777216"]);
}
