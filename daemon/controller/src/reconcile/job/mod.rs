//! A job's controller: the task that observes the job, and carries out the steps that the policy picks.

mod builds;
mod context;
mod crash;
mod regate;
mod repair;
mod replicas;
mod restored_spec;
mod side_build;
mod switch;

use std::sync::Arc;
use std::time::Duration;

use enginery_base::error::Result;
use enginery_base::state::claims;
use tokio::sync::mpsc::UnboundedReceiver;

use self::builds::JobBuilds;
use self::context::JobContext;
pub use self::context::Services;
use self::regate::RegateRunner;
use self::repair::RepairRunner;
use super::policy::{JobStep, Observed, is_superseded, next_step};
use super::registry::NewJob;
use crate::store::JobRecord;

/// A job is observed at least this often, which bounds the delay that a lost event causes.
const RESCAN_INTERVAL: Duration = Duration::from_secs(900);
/// A job whose replicas are starting is observed this often, because pods raise no event until they belong to a replica
/// pool.
const RESCAN_INTERVAL_DURING_START: Duration = Duration::from_secs(2);
const DELAY_AFTER_ERROR: Duration = Duration::from_secs(2);

/// Starts a controller for each job that the registry adds.
pub async fn spawn_controllers(services: Arc<Services>, mut new_jobs: UnboundedReceiver<NewJob>) {
    while let Some(NewJob { id, transient }) = new_jobs.recv().await {
        let controller = JobController {
            job: JobContext { services: services.clone(), id, record: JobRecord::default(), transient },
            builds: JobBuilds::default(),
            repair: RepairRunner::default(),
            regate: RegateRunner::default(),
        };
        services.tasks.spawn(controller.run());
    }
}

struct JobController {
    job: JobContext,
    builds: JobBuilds,
    repair: RepairRunner,
    regate: RegateRunner,
}

/// What a controller does after a step.
enum AfterStep {
    /// It observes the job again at once.
    Continue,
    /// It waits for an event or for the end of its build, but no longer than this.
    Wait(Duration),
    Exit,
}

impl JobController {
    /// Runs until the job is retired.
    async fn run(mut self) {
        loop {
            match self.take_next_step().await {
                Ok(AfterStep::Continue) => {}
                Ok(AfterStep::Wait(limit)) => self.wait_for_event(limit).await,
                Ok(AfterStep::Exit) => return,
                Err(error) => {
                    tracing::error!("{}: {error}", self.job.name());
                    self.serve_despite_error().await;
                    self.wait_for_event(DELAY_AFTER_ERROR).await;
                }
            }
        }
    }

    /// Waits for a wake or for the end of the running build, which it then records.
    async fn wait_for_event(&mut self, limit: Duration) {
        let until_idle = replicas::unload_if_idle(&self.job).await;
        tokio::select! {
            biased;
            outcome = self.builds.wait_for_end() => {
                // A build whose end cannot be recorded counts as interrupted, and is redone.
                if let Err(error) = self.builds.record_end(&self.job, outcome).await {
                    tracing::error!("{}: {error}", self.job.name());
                    tokio::time::sleep(DELAY_AFTER_ERROR).await;
                }
            }
            _ = tokio::time::timeout(limit.min(until_idle), self.job.transient.wake.notified()) => {}
        }
    }

    async fn take_next_step(&mut self) -> Result<AfterStep> {
        replicas::reap_dead_pool(&self.job).await;
        replicas::cancel_unload_if_too_large(&self.job);
        let observed = self.job.services.observer.observe(self.job.id).await?;
        let previous = std::mem::replace(&mut self.job.record, observed.job.clone());
        let services = &self.job.services;
        if previous.name != observed.job.name && !previous.name.is_empty() {
            services.metrics.remove_job(&previous.name);
        }
        if observed.has_misnamed_route {
            self.rename_route(&observed);
            return Ok(AfterStep::Continue);
        }
        services.retain_needed_work(&observed);
        let step = next_step(&observed, self.builds.running_id());
        // An announcement writes to the database, which fails on a full disk. These steps must not be held up by that.
        let is_emergency = matches!(
            step,
            JobStep::Withdraw | JobStep::RollBack(_) | JobStep::RefuseRollback(..) | JobStep::FallBack(_)
        );
        if !is_emergency {
            services.announcer.announce_job(&observed).await?;
        }
        self.carry_out(step, &observed).await
    }

    async fn carry_out(&mut self, step: JobStep, observed: &Observed) -> Result<AfterStep> {
        let job = &self.job;
        match step {
            JobStep::Wait(None) => return Ok(AfterStep::Wait(RESCAN_INTERVAL)),
            JobStep::Wait(Some(due_at)) => {
                return Ok(AfterStep::Wait(Duration::from_millis((due_at - observed.now) as u64)));
            }
            JobStep::Remove => job.services.store.remove_if_leaving(job.id).await?,
            JobStep::Retire => {
                self.retire(observed).await;
                return Ok(AfterStep::Exit);
            }
            JobStep::Withdraw => replicas::withdraw(job),
            JobStep::Unroute => job.services.routes.remove(job.id),
            JobStep::Build { goal, attempt } => self.builds.start(job, goal, attempt, observed).await?,
            JobStep::EndBuild(build, state) => self.builds.abort(job, build, state).await?,
            JobStep::RefuseRollback(request, error) => job.transient.rollback.refuse(&request, error),
            JobStep::Repair(release) => self.repair.start(job, release, observed).await,
            JobStep::EndRepair => self.repair.abort(job).await,
            JobStep::Regate(release) => self.regate.start(job, release, observed).await,
            JobStep::EndRegate => self.regate.abort(job).await,
            JobStep::Serve(_)
            | JobStep::ReplaceReplicas
            | JobStep::Release(_)
            | JobStep::RollBack(_)
            | JobStep::FallBack(_) => return self.carry_out_with_replicas(&step, observed).await,
        }
        Ok(AfterStep::Continue)
    }

    /// Carries out a step that waits for replicas to start. If it is superseded meanwhile, it changes nothing.
    async fn carry_out_with_replicas(&self, step: &JobStep, observed: &Observed) -> Result<AfterStep> {
        // The step may have been superseded by the end of a build, which only `wait_for_event` records. So the
        // controller waits, but for no time.
        const SUPERSEDED: AfterStep = AfterStep::Wait(Duration::ZERO);
        let job = &self.job;
        let yields_to_build = !matches!(step, JobStep::Release(_) | JobStep::RollBack(_));
        let should_abandon = |latest: &Observed| {
            is_superseded(step, observed, latest, self.builds.running_id())
                || (yields_to_build && self.builds.has_ended())
        };
        let start_pool = |release| self.run_unless(should_abandon, replicas::ensure_pool(job, release));
        match step {
            JobStep::Serve(release) => {
                if self.run_unless(should_abandon, replicas::serve(job, release)).await.is_none() {
                    return Ok(SUPERSEDED);
                }
            }
            JobStep::ReplaceReplicas => {
                if self.run_unless(should_abandon, replicas::replace_dead(job)).await.is_none() {
                    return Ok(SUPERSEDED);
                }
            }
            JobStep::Release(release) => match start_pool(release).await {
                None => return Ok(SUPERSEDED),
                Some(Ok(pool)) => switch::release(job, release, pool, observed).await?,
                Some(Err(error)) => replicas::fail_requests_waiting_for(job, release, error),
            },
            JobStep::RollBack(rollback) => match start_pool(&rollback.target).await {
                None => return Ok(SUPERSEDED),
                Some(started) => switch::finish_rollback(job, rollback, started).await,
            },
            JobStep::FallBack(fallback) => match start_pool(&fallback.target).await {
                None => return Ok(SUPERSEDED),
                Some(Ok(pool)) => switch::fall_back(job, fallback, pool).await?,
                // The failure has been recorded, and decides when the fallback is tried again.
                Some(Err(_)) => {}
            },
            _ => unreachable!("no other step starts replicas"),
        }
        Ok(AfterStep::Continue)
    }

    /// Runs `work`, but drops it and returns `None` as soon as `should_abandon` is true of a new observation. A
    /// replica may take an hour to load, and a pod may wait for a node without end.
    async fn run_unless<T>(
        &self,
        should_abandon: impl Fn(&Observed) -> bool,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        tokio::select! {
            outcome = work => Some(outcome),
            () = self.observe_until(should_abandon) => None,
        }
    }

    /// Observes the job after each wake until `condition` is true. The route follows renames meanwhile.
    async fn observe_until(&self, condition: impl Fn(&Observed) -> bool) {
        let job = &self.job;
        loop {
            let _ = tokio::time::timeout(RESCAN_INTERVAL_DURING_START, job.transient.wake.notified()).await;
            let Ok(observed) = job.services.observer.observe(job.id).await else { continue };
            if observed.has_misnamed_route {
                self.rename_route(&observed);
            }
            if condition(&observed) {
                return;
            }
        }
    }

    fn rename_route(&self, observed: &Observed) {
        let services = &self.job.services;
        services.routes.rename(&observed.job, observed.release.as_ref());
        services.registry.wake_handovers();
    }

    async fn retire(&self, observed: &Observed) {
        let job = &self.job;
        let services = &job.services;
        // The time for which an unused engine is kept starts now.
        if let Some(release) = &observed.release {
            claims::touch(&services.state, &release.report.engine);
        }
        services.metrics.remove_job(job.name());
        services.routes.remove(job.id);
        services.registry.remove(job.id);
        job.transient.rollback.cancel("the job's spec is gone");
        job.log(None, "stopped; its engines are kept").await;
        // If the spec came back a moment ago, its wake went to this ending controller and would be lost. Waking the job
        // again starts a new controller.
        let recorded = services.store.job_rows(job.id).await;
        if recorded.is_ok_and(|recorded| recorded.job.removed_at.is_none()) {
            services.registry.wake(job.id);
        }
    }

    /// Starts the replicas that the current release lacks. A step that cannot be recorded, as on a full disk, must
    /// not keep the release from being served.
    async fn serve_despite_error(&mut self) {
        self.job.services.state.update_ballast();
        let Ok(observed) = self.job.services.observer.observe(self.job.id).await else { return };
        let should_abandon = |latest: &Observed| latest.job.removed_at.is_some() || latest.rollback.is_some();
        if should_abandon(&observed) {
            return;
        }
        self.job.record = observed.job.clone();
        if let Some(release) = observed.release_without_replicas()
            && observed.is_due(observed.earliest_start(release))
        {
            self.run_unless(should_abandon, replicas::serve(&self.job, release)).await;
        } else if observed.replace_at.is_some_and(|due_at| observed.is_due(due_at)) {
            self.run_unless(should_abandon, replicas::replace_dead(&self.job)).await;
        }
    }
}
