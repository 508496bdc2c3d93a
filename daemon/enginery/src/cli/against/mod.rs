//! `enginery plan --against`: what a change to the specs would do, for a pull request.

mod base;
mod comparison;
mod entry;
mod show;

use std::collections::BTreeMap;
use std::path::PathBuf;

use enginery_base::error::{Error, ErrorClass, Result};
use enginery_build::{BuildConfig, Builder};
use enginery_controller::source::{DesiredJob, KnownJob, resolve_jobs};
use enginery_model::Problem;
use enginery_spec::{Outline, Selector, likeness};

use self::base::ComparisonInput;
use self::comparison::{Action, Comparison, Entry};
use super::exit::{CommandResult, exit_code_after};
use super::print;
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
    let ComparisonInput { old_specs, selectors, new_specs } =
        base::read_both_sides(against, paths, selectors, &config.digests).await?;
    // A missing path that had specs before was removed by the change, which is no error.
    if old_specs.is_empty() {
        require_paths(paths)?;
    }
    let known_jobs = known_jobs(&old_specs);
    let (new_jobs, problems) = resolve_jobs(&new_specs.select(&selectors, &known_jobs), &known_jobs);

    let mut comparison = Comparison::new(without_credentials(against), problems);
    if old_specs.is_empty() && new_jobs.is_empty() && comparison.problems.is_empty() {
        let hint = "check the folder, and --select against the specs' `labels`";
        comparison.problems.push(Problem::new("there is no spec on either side", hint));
    }
    let removes_every_job = !old_specs.is_empty() && new_jobs.is_empty();
    let exit_code = compare_jobs(old_specs, new_jobs, config, &mut comparison).await;
    if removes_every_job {
        comparison.warnings.push("this removes every job, so a daemon waits for `enginery confirm`".into());
    }
    comparison.ok = exit_code == 0;
    print_comparison(&comparison, format);
    Ok(exit_code.into())
}

fn require_paths(paths: &[PathBuf]) -> Result<()> {
    let Some(missing) = paths.iter().find(|path| !path.exists()) else { return Ok(()) };
    Err(Error::usage(format!("{}: there is no such file", missing.display()), "name the folder of specs"))
}

/// Describes the old jobs as a daemon would know them, so that the jobs of a file that has become broken are kept and
/// not removed.
fn known_jobs(old_specs: &BTreeMap<String, OutlinedSpec>) -> Vec<KnownJob> {
    let jobs = old_specs.iter().map(|(name, spec)| KnownJob {
        name: name.clone(),
        file: spec.file.clone(),
        aliases: Vec::new(),
        was_valid: true,
    });
    jobs.collect()
}

/// Adds an entry for each job of either side, and returns the command's exit code.
async fn compare_jobs(
    mut old_specs: BTreeMap<String, OutlinedSpec>,
    new_jobs: BTreeMap<String, DesiredJob>,
    config: &BuildConfig,
    comparison: &mut Comparison,
) -> u8 {
    let mut exit_code = if comparison.problems.is_empty() { 0 } else { 1 };
    let mut old_names = old_names(&old_specs, &new_jobs, config).await;
    // The number limits how many builds run at once, and this command only plans.
    let builder = Builder::new(config.clone(), 1);
    for (name, new_job) in new_jobs {
        let mut old_spec = old_specs.remove(&name);
        let old_name = old_names.remove(&name);
        if let Some(old_name) = &old_name {
            old_spec = old_specs.remove(old_name);
        }
        let mut entry = Entry::new(name, Action::Fail);
        let outcome = match new_job {
            DesiredJob::Valid(job) => {
                let old_outline = old_spec.map(|spec| spec.keys);
                entry.compare_and_plan(&job, old_outline, config, &builder, &mut comparison.warnings).await
            }
            DesiredJob::Broken { problems, .. } => Err(problems.into()),
            DesiredJob::Unchanged => continue,
        };
        if let Err(error) = outcome {
            exit_code = exit_code_after(exit_code, &error);
            entry.ok = false;
            entry.problems = error.problems;
        }
        if let Some(old_name) = old_name {
            entry.add_rename(old_name);
        }
        comparison.jobs.push(entry);
    }
    // The old specs that are left have no successor.
    for name in old_specs.into_keys() {
        comparison.jobs.push(Entry::new(name, Action::Remove));
    }
    exit_code
}

/// Prints the result on standard output, and its problems on standard error.
fn print_comparison(comparison: &Comparison, format: OutputFormat) {
    match format {
        OutputFormat::Json => print::json(comparison),
        OutputFormat::Text => print::line(&show::text(comparison)),
        OutputFormat::Markdown => print::line(&show::markdown(comparison)),
    }
    let problems = comparison.all_problems().cloned().collect();
    print::error(&Error { class: ErrorClass::Stall, problems });
}

/// Finds the renamed jobs, and returns each one's old name by its new name.
async fn old_names(
    old_specs: &BTreeMap<String, OutlinedSpec>,
    new_jobs: &BTreeMap<String, DesiredJob>,
    config: &BuildConfig,
) -> BTreeMap<String, String> {
    let was_valid = |name: &String| old_specs.get(name).is_some_and(|spec| spec.keys != Outline::default());
    let mut removed = Vec::new();
    for (name, spec) in old_specs {
        if was_valid(name) && !new_jobs.contains_key(name) {
            removed.push((name, spec.keys.traits(name, &spec.file)));
        }
    }
    let mut added = Vec::new();
    for (name, new_job) in new_jobs {
        // A file that cannot be read is reported with the spec's own entry.
        if let DesiredJob::Valid(job) = new_job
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

/// Returns the argument of `--against` for printing, without any password in a web address.
fn without_credentials(against: &str) -> String {
    match reqwest::Url::parse(against) {
        Ok(url) if url.scheme().starts_with("http") => {
            url.origin().ascii_serialization() + url.path().trim_end_matches('/')
        }
        _ => against.into(),
    }
}
