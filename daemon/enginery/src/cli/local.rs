//! The commands that work on spec files without a daemon.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use bytesize::ByteSize;
use clap::Args;
use enginery_artifact::{Journal, Report};
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::http::ShutdownSignals;
use enginery_base::state::claims::Claims;
use enginery_build::{BuildConfig, BuildHistory, Builder, out, show};
use enginery_controller::source::{DesiredJob, SourceSnapshot, resolve_jobs};
use enginery_executor::kubernetes::inside;
use enginery_spec::{Job, Selector, is_hub_id, is_revision};
use serde_json::{Value, json};

use super::against::{self, OutputFormat};
use super::exit::{CommandResult, exit_code_after};
use super::options::BuildOptions;
use super::print;
use super::progress::{self, StepTimes};

/// The exit code `EX_TEMPFAIL`, by which a Kubernetes Job can tell that a failed build is worth another try.
const TEMPORARY_FAILURE_EXIT: u8 = 75;

#[derive(Args)]
pub struct PlanCommand {
    /// Spec files, or folders of them [default with --against: jobs]
    #[arg(required_unless_present = "against", value_name = "SPEC")]
    specs: Vec<PathBuf>,
    /// Say what would change from a git ref, a repository's address or a daemon's URL
    #[arg(long, value_name = "REF_OR_URL")]
    against: Option<String>,
    /// How to print that
    #[arg(long, value_enum, requires = "against", conflicts_with = "json")]
    format: Option<OutputFormat>,
    #[command(flatten)]
    build_options: BuildOptions,
}

#[derive(Args)]
pub struct FetchCommand {
    /// Spec files, folders of them, or Hub ids (owner/name, or owner/name@revision)
    #[arg(required = true, value_name = "SPEC")]
    specs: Vec<PathBuf>,
    #[command(flatten)]
    build_options: BuildOptions,
}

#[derive(Args)]
pub struct BuildCommand {
    #[arg(required_unless_present = "order")]
    spec: Option<PathBuf>,
    /// Gets report.json and, only if the gate passed, the engine
    #[arg(long, value_name = "DIR", required_unless_present = "order")]
    out: Option<PathBuf>,
    /// In a pod: what to build, and then to put into the artifact store
    #[arg(long, hide = true, conflicts_with_all = ["spec", "out", "job", "select", "tools", "devices"])]
    order: Option<String>,
    /// Which job to build, if the file has several
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
    #[command(flatten)]
    build_options: BuildOptions,
}

/// A job's name with the job, or with what is wrong with its spec.
pub struct NamedJob {
    pub name: String,
    pub job: Result<Job>,
}

/// What a command prints about one job.
struct JobOutput {
    /// These join the job's entry in the JSON output.
    fields: Value,
    /// This follows the job's name in the text output.
    text: String,
}

/// Returns a job with default settings if the text is `owner/name` or `owner/name@revision`.
pub fn hub_job(text: &str) -> Option<Job> {
    let (repo, revision) = match text.split_once('@') {
        Some((repo, revision)) => (repo, Some(revision)),
        None => (text, None),
    };
    let is_valid = repo.contains('/') && is_hub_id(repo) && revision.is_none_or(is_revision);
    let is_spec_file = repo.ends_with(".yaml") || repo.ends_with(".yml");
    if !is_valid || is_spec_file {
        return None;
    }
    Some(Job::from_hub_model(repo, revision))
}

/// Reads the jobs of each argument, as a daemon that watched only that argument would see them.
pub fn read_jobs(arguments: &[PathBuf], selectors: &[Selector]) -> Result<Vec<NamedJob>> {
    let mut jobs = Vec::new();
    for path in arguments {
        let label = path.display().to_string();
        let snapshot = if path.is_dir() {
            SourceSnapshot::read(path)
        } else if path.exists() {
            let files = BTreeMap::from([(label.clone(), enginery_spec::read_spec_file(path, &label, None))]);
            SourceSnapshot { files, ..SourceSnapshot::default() }
        } else if let Some(job) = hub_job(&label)
            && !path.parent().is_some_and(Path::is_dir)
        {
            // Where `owner` is a folder, `owner/name` is more likely a mistyped path than a Hub id.
            jobs.push(NamedJob { name: job.name.clone(), job: Ok(job) });
            continue;
        } else {
            return Err(Error::usage(
                format!("{label}: there is no such file"),
                "name a spec file, or a folder of them",
            ));
        };
        // Without a daemon there are no known jobs, hence the empty lists.
        let (specs, file_problems) = resolve_jobs(&snapshot.select(selectors, &[]), &[]);
        if specs.is_empty() && file_problems.is_empty() {
            jobs.push(NamedJob { name: label.clone(), job: Err(no_spec_error(&label, selectors)) });
        }
        for (name, spec) in specs {
            match spec {
                DesiredJob::Valid(job) => jobs.push(NamedJob { name, job: Ok(*job) }),
                DesiredJob::Broken { problems, .. } => {
                    jobs.push(NamedJob { name, job: Err(problems.into()) })
                }
                DesiredJob::Unchanged => {}
            }
        }
        if !file_problems.is_empty() {
            jobs.push(NamedJob { name: label, job: Err(file_problems.into()) });
        }
    }
    Ok(jobs)
}

fn no_spec_error(label: &str, selectors: &[Selector]) -> Error {
    if selectors.is_empty() {
        Error::stall(format!("{label}: there is no spec in it"), "the shortest spec is `model: owner/name`")
    } else {
        Error::stall(
            format!("{label}: there is no spec in it that --select matches"),
            "check the specs' `labels`",
        )
    }
}

/// Runs `work` on every job and prints the results. A job that fails does not stop the others.
async fn run_for_each_job(
    jobs: Vec<NamedJob>,
    json: bool,
    work: impl AsyncFn(&Job, &Journal) -> Result<JobOutput>,
) -> CommandResult {
    let mut entries = Vec::new();
    let mut exit_code = 0;
    for NamedJob { name, job } in jobs {
        let place = job.as_ref().ok().map(|job| job.location.clone());
        let work = |journal| async {
            // The future owns the journal, but only borrows `work`.
            let journal = journal;
            work(&job?, &journal).await
        };
        let mut entry = json!({ "name": name, "ok": true, "problems": [] });
        match Journal::run(work, |events| progress::follow(events, StepTimes::Hidden)).await {
            Ok(JobOutput { fields: Value::Object(fields), .. }) if json => {
                for (key, value) in fields {
                    entry[key] = value;
                }
            }
            Ok(JobOutput { text, .. }) => print::line(&format!("{name}{text}")),
            Err(mut error) => {
                if let Some(place) = &place {
                    error = place.prefix_error(error);
                }
                print::error(&error);
                exit_code = exit_code_after(exit_code, &error);
                entry["ok"] = false.into();
                entry["problems"] = json!(error.problems);
            }
        }
        entries.push(entry);
    }
    if json {
        print::json(&json!({ "ok": exit_code == 0, "jobs": entries }));
    }
    Ok(exit_code.into())
}

impl PlanCommand {
    pub async fn run(self, json: bool) -> CommandResult {
        let config = self.build_options.build_config()?;
        if let Some(base) = &self.against {
            let format = if json { OutputFormat::Json } else { self.format.unwrap_or(OutputFormat::Text) };
            let specs = if self.specs.is_empty() { vec!["jobs".into()] } else { self.specs };
            return against::run(&specs, base, &self.build_options.select, &config, format).await;
        }
        // The number limits how many builds run at once. This command works on one job at a time.
        let builder = Builder::new(config, 1);
        let jobs = read_jobs(&self.specs, &self.build_options.select)?;
        run_for_each_job(jobs, json, async |job, journal| {
            let (_, plan) = builder.plan(job, &BuildHistory::default(), &Claims::default(), journal).await?;
            Ok(JobOutput { fields: json!(plan), text: format!(" ({})\n{}", job.location, show::plan(&plan)) })
        })
        .await
    }
}

impl FetchCommand {
    pub async fn run(self, json: bool) -> CommandResult {
        let config = self.build_options.build_config()?;
        // The number limits how many builds run at once. This command works on one job at a time.
        let builder = Builder::new(config.clone(), 1);
        let jobs = read_jobs(&self.specs, &self.build_options.select)?;
        run_for_each_job(jobs, json, async |job, journal| {
            let (mut input, plan) = builder.plan(job, &BuildHistory::default(), &Claims::default(), journal).await?;
            builder.fetch_only(&mut input, &plan, journal).await?;
            if let Some(draft) = job.draft_job() {
                let (mut input, plan) = builder.plan(&draft, &BuildHistory::default(), &Claims::default(), journal).await?;
                builder.fetch_only(&mut input, &plan, journal).await?;
            }
let model = job.origin.to_string();
let Some(checkpoint) = input.input.checkpoint() else {
    return Ok(JobOutput { fields: json!({ "model": model }), text: ": the engine is in the state folder".into() });
};
let Some(pin) = checkpoint.pin.as_ref() else {
    return Ok(JobOutput { fields: json!({ "model": model }), text: ": the checkpoint is local".into() });
};
let folder = config.hub.cache.snapshot(pin);
let bytes = pin.files.values().map(|entry| entry.size).sum();
let fields = json!({ "model": model, "commit": pin.commit, "bytes": bytes, "folder": folder.to_string_lossy() });
Ok(JobOutput { fields, text: format!(": {} is in {}", ByteSize(bytes), folder.display()) })
        })
        .await
    }
}

impl BuildCommand {
    pub async fn run(self, json: bool) -> CommandResult {
        let (Some(spec), Some(out)) = (&self.spec, &self.out) else {
            return build_in_pod(self.build_options.build_config()?, &self.order.unwrap_or_default()).await;
        };
        out::check(out)?;
        let job = self.choose_job(spec)?;
        let config = self.build_options.build_config()?;
        let claims = Claims::default();
        let report = Report {
            defaults: job.spec.serve.clone().map(|serve| serve.defaults),
            tokenization: job.spec.serve.as_ref().map(|serve| serve.tokenization()).unwrap_or_default(),
            ..build(&config, &job, &claims).await?
        };
        out::write(out, &config.state.engines(), &job, &report)?;
        if json {
            print::json(&report)
        } else {
            print::line(&show::report(&report));
            if report.verdict.passed {
                for script in report.pending_script_paths(out) {
                    print::line(&format!("left to run: {script}"));
                }
            }
        }
        match report.verdict.refusal() {
            Some(problem) => Ok(print::error(&problem.into())),
            None => Ok(ExitCode::SUCCESS),
        }
    }

    /// Returns the job that `--job` names, or else the only one in the file.
    fn choose_job(&self, spec: &Path) -> Result<Job> {
        let mut jobs = read_jobs(&[spec.to_path_buf()], &self.build_options.select)?;
        let names = jobs.iter().map(|job| job.name.as_str()).collect::<Vec<_>>().join(", ");
        if let Some(chosen_name) = &self.job {
            jobs.retain(|job| job.name == *chosen_name);
        }
        let errors = jobs.iter().filter_map(|named| named.job.clone().err());
        let problems: Vec<_> = errors.flat_map(|error| error.problems).collect();
        if !problems.is_empty() {
            return Err(Error::from(problems));
        }
        match &jobs[..] {
            [named] => named.job.clone(),
            _ => Err(Error::usage(
                format!("{} has the jobs {names}", spec.display()),
                "choose one with --job NAME",
            )),
        }
    }
}

/// Runs the build that `--order` describes, as the first process of a Kubernetes pod.
async fn build_in_pod(config: BuildConfig, order: &str) -> CommandResult {
    // A container's first process ignores the signals that it does not listen for.
    let signals = ShutdownSignals::listen()?;
    let Some(report) = signals.drain.run_until_cancelled(inside::run_build(config, order)).await else {
        // By convention, a process that a signal has ended exits with 128 plus the signal's number.
        return Ok(ExitCode::from(128 + libc::SIGTERM as u8));
    };
    match report {
        Err(error) if [ErrorClass::Retry, ErrorClass::Wait].contains(&error.class) => {
            inside::write_termination_message(&error);
            print::error(&error);
            Ok(ExitCode::from(TEMPORARY_FAILURE_EXIT))
        }
        Err(error) => Err(error),
        Ok(report) => match report.verdict.refusal() {
            Some(problem) => Err(problem.into()),
            None => Ok(ExitCode::SUCCESS),
        },
    }
}

/// Builds a job on this machine and shows its progress.
pub async fn build(config: &BuildConfig, job: &Job, claims: &Claims) -> Result<Report> {
    // The number limits how many builds run at once. This command works on one job at a time.
    let builder = Builder::new(config.clone(), 1);
    let work = |journal| async move { builder.build(job, BuildHistory::default(), claims, &journal).await };
    Journal::run(work, |events| progress::follow(events, StepTimes::Shown)).await
}
