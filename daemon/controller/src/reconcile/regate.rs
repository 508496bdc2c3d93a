//! Gates a release from before an upgrade again, where the job's own builds do not, as after a rollback.
//! The release serves meanwhile, and ends only if the gate shows it to be a wrong model.

use std::sync::Arc;

use enginery_artifact::Journal;
use enginery_artifact::engine::{self, Manifest};
use enginery_base::clock::now;
use enginery_base::error::{Error, Result};
use enginery_base::state::State;
use enginery_base::state::claims::Claims;
use enginery_build::{History, Regate};
use enginery_compiler::calibrate::Method;
use enginery_model::files::CHAT_TEMPLATE;
use enginery_model::{Files, digest};
use enginery_spec::quantization::{Quantization, Weights};
use enginery_spec::{Job, Origin};
use tokio_util::task::AbortOnDropHandle;

use super::Daemon;
use super::decide::Observed;
use super::recovery::Attempts;
use super::tend::Tender;
use crate::store::{PinnedSpec, Record, Release};

impl Tender {
    pub async fn begin_regate(&mut self, release: Release, seen: &Observed) {
        let mut attempts = Attempts::begin(&release, seen, seen.current_regate());
        *self.live.regate.lock().unwrap() = Some(attempts.clone());
        let engine = release.report.engine.clone();
        if attempts.failures == 0 {
            self.log(Some(release.build), &format!("the release {engine} is gated again by this version"))
                .await;
        }

        let (daemon, live, job) = (self.daemon.clone(), self.live.clone(), seen.job.clone());
        let task = tokio::spawn(async move {
            let line = match gate_again(&daemon, &job, &release).await {
                Ok(()) => {
                    attempts.is_running = false;
                    attempts.error = None;
                    Some(format!("the release {engine} has passed this version's gate"))
                }
                Err(error) => {
                    let line = format!("warning: this version has not proven the release {engine}: {error}");
                    // It is tried for as long as the Hub is away, which must not fill the log.
                    let is_news = attempts.error.as_ref() != Some(&error);
                    attempts.fail(error, now());
                    is_news.then_some(line)
                }
            };
            if let Some(line) = line {
                daemon.log(job.id, &job.name, Some(release.build), &line).await;
            }
            *live.regate.lock().unwrap() = Some(attempts);
            live.wake.notify_one();
        });
        self.regate = Some(AbortOnDropHandle::new(task));
    }

    pub async fn end_regate(&mut self) {
        if let Some(task) = self.regate.take() {
            task.abort();
            let _ = task.await;
        }
        *self.live.regate.lock().unwrap() = None;
    }
}

async fn gate_again(daemon: &Arc<Daemon>, record: &Record, release: &Release) -> Result<()> {
    let state = &daemon.builder.state;
    let recipe = Manifest::read(&state.engine(&release.report.engine))?.recipe;
    let regate = Regate { report: release.report.clone(), recipe };
    let PinnedSpec { mut job, pins } = match daemon.store.spec_of_build(release.build).await? {
        Some(recorded) => recorded,
        None => {
            let current = daemon.store.spec_of_job(record.id).await?.ok_or_else(Regate::changed_sources)?;
            PinnedSpec { job: restored_spec(current.job, &regate, state)?, pins: current.pins }
        }
    };
    // No recipe has the reference's digests, so only its stamp shows that it is still the same model.
    if let Some(Origin::Folder { path, stamp, file }) = &job.reference
        && Origin::stamp(path, file.as_deref()) != *stamp
    {
        return Err(Regate::changed_sources());
    }
    job.name.clone_from(&record.name);
    // None of these can show a wrong model.
    job.spec.publish = None;
    job.cases = None;
    job.draft = None;

    let history = History { pins, regate: Some(regate), ..History::default() };
    let (goal, claims) = (format!("gate of {}", release.build), Claims::default());
    let (job, goal, claims) = (&job, &goal, &claims);
    let build =
        |journal| async move { daemon.executor.builds.build(job, goal, history, claims, &journal).await };
    let report = Journal::keep(build, |_| async {}).await?;
    if report.engine_sha256 != release.report.engine_sha256 {
        return Err(report.verdict.refusal().map_or_else(Regate::changed_sources, Error::from));
    }
    daemon.store.judge_again(release, &report).await?;
    report.verdict.refusal().map_or(Ok(()), |refusal| Err(refusal.into()))
}

/// 0.1.0 kept only a job's last spec. This puts into it what the release's report and recipe say. A wrong guess does no
/// harm, since the build checks the files that it finds against the recipe.
fn restored_spec(mut job: Job, regate: &Regate, state: &State) -> Result<Job> {
    let Regate { report, recipe } = regate;
    let folder = state.engine(&report.engine);
    if report.text_sha256.is_none() {
        job.gate_text = None;
    } else if report.text_sha256 != job.text_sha256() {
        return Err(Error::stall("the text that it was gated on is gone", "restore it in `validate.file`"));
    }
    // The limits are the report's. Nothing tells which files the reference and the served adapters had.
    job.spec.validate = Default::default();
    job.reference = None;
    job.adapters.clear();
    job.spec.model.follow = None;
    job.spec.model.chat_template = None;
    if recipe.export.is_none() {
        if !job.runtime().is_embedded() || job.spec.target.hardware != Some(report.placement.hardware) {
            job.spec.target = Default::default();
            job.spec.target.hardware = Some(report.placement.hardware);
        }
        if report.ranks == 1 {
            job.spec.parallelism = Default::default();
        }
        job.spec.target.batch_size = Some(report.load.batch_size);
        job.spec.target.sequence_length = Some(report.load.sequence_length);
        job.spec.serve = None;
        job.spec.quantization = Quantization::default();
        job.samples = None;
    }
    if report.is_adopted() {
        job.origin = Origin::Engine(engine::pin(&folder)?.0);
        job.changes = Default::default();
        job.template = None;
        job.spec.quantization.kv_cache = Some(report.load.kv_cache);
        return Ok(job);
    }

    job.origin = origin_of(regate);
    if let Some(precision) = recipe.precision {
        // Nothing is compiled, so these only size the plan.
        job.spec.quantization.weights = Some(Weights::Ggml(precision.weights));
        job.spec.quantization.method = Some(Method::Rtn);
    }
    job.changes.overrides.clone_from(&recipe.changes.overrides);
    job.changes.lora.truncate(recipe.changes.lora.len());
    for ((_, scale), (_, own)) in job.changes.lora.iter_mut().zip(&recipe.changes.lora) {
        *scale = *own;
    }
    if recipe.changes.prompt_tuning.is_none() {
        job.changes.prompt_tuning = None;
    }
    let template = job.template.as_ref().map(|source| digest::of_bytes(source.as_bytes()));
    if recipe.chat_template.is_none() {
        job.template = None;
    } else if recipe.chat_template != template {
        job.template = Files::in_folder(&folder)?.text(CHAT_TEMPLATE)?;
    }
    Ok(job)
}

/// Reads back what [`Origin`] displays, at the commit that was built.
fn origin_of(Regate { report, recipe }: &Regate) -> Origin {
    let split =
        |name: &String| report.model.strip_suffix(&format!("/{name}")).map(|place| (place, name.clone()));
    let (place, file) = match recipe.files.keys().find_map(split) {
        Some((place, file)) => (place, Some(file)),
        None => (report.model.as_str(), None),
    };
    match &report.commit {
        Some(commit) => {
            let repo = place.split_once('@').map_or(place, |(repo, _)| repo);
            Origin::hub(repo, Some(commit), file.as_deref())
        }
        None => Origin::folder(place.into(), file.as_deref()),
    }
}
