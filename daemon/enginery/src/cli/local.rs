//! The commands that work on spec files without a daemon.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use bytesize::ByteSize;
use clap::Args;
use enginery_artifact::{Journal, Report};
use enginery_base::error::{Class, Error, Result};
use enginery_base::http::Signals;
use enginery_base::state::claims::Claims;
use enginery_build::{BuildConfig, Builder, History, out, show};
use enginery_controller::source::{Snapshot, Wanted, settle};
use enginery_executor::kubernetes::inside;
use enginery_spec::{Job, Selector, is_hub_id, is_revision};
use serde_json::{Value, json};

use super::against::{self, Format};
use super::{Outcome, Workshop, print, progress};

#[derive(Args)]
pub struct PlanSpecs {
    /// Spec files, or folders of them [default with --against: jobs]
    #[arg(required_unless_present = "against", value_name = "SPEC")]
    specs: Vec<PathBuf>,
    /// Say what would change from a git ref, a repository's address or a daemon's URL
    #[arg(long, value_name = "REF_OR_URL")]
    against: Option<String>,
    /// How to print that
    #[arg(long, value_enum, requires = "against", conflicts_with = "json")]
    format: Option<Format>,
    #[command(flatten)]
    workshop: Workshop,
}

#[derive(Args)]
pub struct Fetch {
    /// Spec files, folders of them, or Hub ids (owner/name, or owner/name@revision)
    #[arg(required = true, value_name = "SPEC")]
    specs: Vec<PathBuf>,
    #[command(flatten)]
    workshop: Workshop,
}

#[derive(Args)]
pub struct Build {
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
    workshop: Workshop,
}

/// `owner/name` or `owner/name@revision`.
pub fn hub_job(text: &str) -> Option<Job> {
    let (repo, revision) =
        text.split_once('@').map_or((text, None), |(repo, revision)| (repo, Some(revision)));
    let valid = repo.contains('/') && is_hub_id(repo) && revision.is_none_or(is_revision);
    (valid && !repo.ends_with(".yaml") && !repo.ends_with(".yml")).then(|| Job::of_hub_model(repo, revision))
}

/// The jobs of each argument, as a daemon that watched only it would see them.
pub fn jobs(arguments: &[PathBuf], selectors: &[Selector]) -> Result<Vec<(String, Result<Job>)>> {
    let mut jobs = Vec::new();
    for path in arguments {
        let label = path.display().to_string();
        let snapshot = if path.is_dir() {
            Snapshot::read(path)
        } else if path.exists() {
            Snapshot {
                files: BTreeMap::from([(label.clone(), enginery_spec::read(path, &label, None))]),
                ..Snapshot::default()
            }
        } else if let Some(job) = hub_job(&label).filter(|_| !path.parent().is_some_and(Path::is_dir)) {
            jobs.push((job.name.clone(), Ok(job)));
            continue;
        } else {
            return Err(Error::usage(
                format!("{label}: there is no such file"),
                "name a spec file, or a folder of them",
            ));
        };
        let (wanted, stray) = settle(&snapshot.select(selectors, &[]), &[]);
        if wanted.is_empty() && stray.is_empty() {
            jobs.push((
                label.clone(),
                Err(Error::stall(
                    format!(
                        "{label}: there is no spec in it{}",
                        if selectors.is_empty() { "" } else { " that --select matches" }
                    ),
                    if selectors.is_empty() {
                        "the shortest spec is `model: owner/name`"
                    } else {
                        "check the specs' `labels`"
                    },
                )),
            ));
        }
        jobs.extend(wanted.into_iter().filter_map(|(name, wanted)| match wanted {
            Wanted::Valid(job) => Some((name, Ok(*job))),
            Wanted::Broken { problems, .. } => Some((name, Err(problems.into()))),
            Wanted::Unchanged => None,
        }));
        jobs.extend((!stray.is_empty()).then(|| (label, Err(stray.into()))));
    }
    Ok(jobs)
}

/// Runs `work` on every job, and goes on past those that fail. It gives a JSON object and a text.
async fn each(
    jobs: Vec<(String, Result<Job>)>,
    json: bool,
    work: impl AsyncFn(&Job, &Journal) -> Result<(Value, String)>,
) -> Outcome {
    let (mut all, mut code) = (Vec::new(), 0);
    for (name, job) in jobs {
        let place = job.as_ref().ok().map(|job| job.place.clone());
        let work = |journal| async {
            let journal = journal;
            work(&job?, &journal).await
        };
        let mut entry = json!({ "name": name, "ok": true, "problems": [] });
        match Journal::keep(work, |events| progress::follow(events, false)).await {
            Ok((Value::Object(fields), _)) if json => {
                fields.into_iter().for_each(|(key, value)| entry[key] = value)
            }
            Ok((_, text)) => print::line(&format!("{name}{text}")),
            Err(error) => {
                let error = place.iter().fold(error, |error, place| place.blame(error));
                print::error(&error);
                // A wrong spec stays wrong when the Hub is back, so it decides.
                code = if code == 1 { 1 } else { error.exit_code() };
                (entry["ok"], entry["problems"]) = (false.into(), json!(error.problems));
            }
        }
        all.push(entry);
    }
    if json {
        print::json(&json!({ "ok": code == 0, "jobs": all }));
    }
    Ok(code.into())
}

impl PlanSpecs {
    pub async fn run(self, json: bool) -> Outcome {
        let config = self.workshop.build_config()?;
        let builder = Builder::new(config.clone(), 1);
        if let Some(base) = &self.against {
            let format = if json { Format::Json } else { self.format.unwrap_or(Format::Text) };
            let specs = if self.specs.is_empty() { vec!["jobs".into()] } else { self.specs };
            return against::run(&specs, base, &self.workshop.select, &builder, format).await;
        }
        each(jobs(&self.specs, &self.workshop.select)?, json, async |job, journal| {
            let (_, plan) = builder.plan(job, &History::default(), &Claims::default(), journal).await?;
            Ok((json!(plan), format!(" ({})\n{}", job.place, show::plan(&plan))))
        })
        .await
    }
}

impl Fetch {
    pub async fn run(self, json: bool) -> Outcome {
        let config = self.workshop.build_config()?;
        let builder = Builder::new(config.clone(), 1);
        each(jobs(&self.specs, &self.workshop.select)?, json, async |job, journal| {
            let (mut input, plan) = builder.plan(job, &History::default(), &Claims::default(), journal).await?;
            builder.fetch_only(&mut input, &plan, journal).await?;
            if let Some(draft) = job.draft_job() {
                let (mut input, plan) = builder.plan(&draft, &History::default(), &Claims::default(), journal).await?;
                builder.fetch_only(&mut input, &plan, journal).await?;
            }
            let Some(pin) = input.input.checkpoint().and_then(|checkpoint| checkpoint.pin.as_ref()) else {
                let place = input.input.checkpoint().map_or(": the engine is in the state folder", |_| ": the checkpoint is local");
                return Ok((json!({ "model": job.origin.to_string() }), place.into()));
            };
            let (folder, bytes) = (config.hub.cache.snapshot(pin), pin.files.values().map(|entry| entry.size).sum());
            let fields = json!({ "model": job.origin.to_string(), "commit": pin.commit, "bytes": bytes, "folder": folder.to_string_lossy() });
            Ok((fields, format!(": {} is in {}", ByteSize(bytes), folder.display())))
        })
        .await
    }
}

impl Build {
    pub async fn run(self, json: bool) -> Outcome {
        let (Some(spec), Some(out)) = (&self.spec, &self.out) else {
            return in_pod(self.workshop.build_config()?, &self.order.unwrap_or_default()).await;
        };
        out::check(out)?;
        let mut jobs = jobs(std::slice::from_ref(spec), &self.workshop.select)?;
        let names = jobs.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ");
        jobs.retain(|(name, _)| self.job.as_ref().is_none_or(|wanted| wanted == name));
        let broken = jobs.iter().filter_map(|(_, job)| job.clone().err()).flat_map(|error| error.problems);
        let broken: Vec<_> = broken.collect();
        let job = match &jobs[..] {
            _ if !broken.is_empty() => Err(Error::from(broken)),
            [(_, job)] => job.clone(),
            _ => {
                return Err(Error::usage(
                    format!("{} has the jobs {names}", spec.display()),
                    "choose one with --job NAME",
                ));
            }
        };
        let (job, config) = (job?, self.workshop.build_config()?);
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
            let left = report.left_in(out).into_iter().filter(|_| report.verdict.passed);
            left.for_each(|script| print::line(&format!("left to run: {script}")));
        }
        Ok(report.verdict.refusal().map_or(ExitCode::SUCCESS, |problem| print::error(&problem.into())))
    }
}

async fn in_pod(config: BuildConfig, order: &str) -> Outcome {
    // A container's first process ignores the signals that it does not listen for.
    let signals = Signals::listen()?;
    let Some(report) = signals.first.run_until_cancelled(inside::build(config, order)).await else {
        return Ok(ExitCode::from(128 + libc::SIGTERM as u8));
    };
    match report {
        // EX_TEMPFAIL, for a Job that decides by itself what to try again.
        Err(error) if [Class::Retry, Class::Wait].contains(&error.class) => {
            inside::leave(&error);
            print::error(&error);
            Ok(ExitCode::from(75))
        }
        report => report?.verdict.refusal().map_or(Ok(ExitCode::SUCCESS), |problem| Err(problem.into())),
    }
}

pub async fn build(config: &BuildConfig, job: &Job, claims: &Claims) -> Result<Report> {
    let builder = Builder::new(config.clone(), 1);
    let work = |journal| async move { builder.build(job, History::default(), claims, &journal).await };
    Journal::keep(work, |events| progress::follow(events, true)).await
}
