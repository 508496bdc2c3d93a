//! Gathers the facts about a job from the database, the state folder, the routes and the executor.

use std::sync::Arc;

use enginery_artifact::RuntimeIdentity;
use enginery_base::clock::now;
use enginery_base::error::Result;
use enginery_base::state::StateFolder;
use enginery_executor::{Executor, JobId};

use super::policy::{Fault, Observed, Residency, UnusableRelease};
use super::registry::JobRegistry;
use super::status::JobStatus;
use crate::routes::{Route, Routes};
use crate::store::{BuildRecord, CurrentRelease, JobRows, NameClaim, Release, Store, has_engine};

/// The file that [`enginery_artifact::engine::invalidate_if_damaged`] leaves in place of a manifest.
const DAMAGED_MANIFEST: &str = "manifest.damaged";

#[derive(Clone)]
pub struct Observer {
    pub store: Store,
    pub state: StateFolder,
    pub routes: Arc<Routes>,
    pub executor: Executor,
    pub registry: Arc<JobRegistry>,
}

impl Observer {
    /// Returns everything that the job's next step can depend on.
    pub async fn observe(&self, job: JobId) -> Result<Observed> {
        let mut observed = self.observe_rows(self.store.job_rows(job).await?);
        if observed.needs_past_releases() {
            observed.past_releases = self.store.past_releases(job, &self.state).await?;
        }
        Ok(observed)
    }

    /// Adds to a job's rows what the database does not know. It leaves [`Observed::past_releases`] empty.
    pub fn observe_rows(&self, recorded: JobRows) -> Observed {
        let route = self.routes.get(recorded.job.id);
        let transient = self.registry.get(recorded.job.id).unwrap_or_default();
        let mut observed = Observed { goal: recorded.job.goal(), job: recorded.job, ..Observed::default() };

        if let Some(CurrentRelease { release, provenance }) = recorded.release {
            match self.find_fault(&release) {
                Some(fault) => observed.unusable = Some(UnusableRelease { release, fault }),
                None => {
                    observed.needs_regate = needs_regate(&release, recorded.regated_on.as_deref());
                    observed.has_ready_replicas = self.has_ready_replicas(&release);
                    observed.handovers = self.unmet_claims(&recorded.claims);
                    observed.release = Some(release);
                    observed.provenance = Some(provenance);
                }
            }
        }
        observed.outdated_builds = self.outdated_builds(recorded.build.as_ref(), observed.release.as_ref());
        observed.build = recorded.build.filter(|build| !self.is_void(build));

        if let Some(route) = route {
            observed.has_route = true;
            observed.has_misnamed_route = !route.has_names_of(&observed.job);
            observed.residency = residency(&route);
            // An unloaded job whose engine is gone has nothing to load.
            let can_load = route.is_unloaded && observed.release.is_some();
            if route.live_pool().is_some() || can_load {
                observed.serving = Some(route.release.clone());
            }
            let has_dead_replica = route.live_pool().is_some_and(|pool| !pool.failed_members().is_empty());
            if has_dead_replica {
                observed.replace_at = Some(transient.replacements.lock().unwrap().next_at(now()));
            }
        }

        observed.replica_failures = transient.replica_failures.lock().unwrap().clone();
        observed.repair = transient.repair.lock().unwrap().clone();
        observed.regate = transient.regate.lock().unwrap().clone();
        observed.rollback = transient.rollback.pending_request();
        observed.now = now();
        observed
    }

    pub fn status(&self, recorded: JobRows) -> JobStatus {
        let job = recorded.job.id;
        let progress = self.registry.get(job).and_then(|transient| *transient.progress.lock().unwrap());
        let pool = self.routes.get(job).and_then(|route| route.live_pool().cloned());
        let replicas = pool.map(|pool| pool.running_members()).unwrap_or_default();
        let observed = self.observe_rows(recorded);
        let mut status = JobStatus::new(&observed, progress, &replicas);
        if let Some(Release { report, .. }) = &observed.release
            && !report.pending_scripts().is_empty()
        {
            let folder = self.executor.builds.folder(&report.engine);
            status.left.extend(report.pending_script_paths(folder.as_ref()));
        }
        status
    }

    /// Returns why the release cannot be served, if it cannot.
    fn find_fault(&self, release: &Release) -> Option<Fault> {
        if let Some(refusal) = &release.refutation {
            return Some(Fault::WrongModel(refusal.clone()));
        }
        let lost_id = release.report.folders().find(|id| !has_engine(&self.state, id))?.clone();
        if self.state.engine(&lost_id).join(DAMAGED_MANIFEST).exists() {
            Some(Fault::Damaged(lost_id))
        } else {
            Some(Fault::Missing(lost_id))
        }
    }

    fn has_ready_replicas(&self, release: &Release) -> bool {
        release.replica_set().is_some_and(|replicas| self.executor.replicas.are_ready(&replicas))
    }

    /// Checks the latest build and the release's build. Returns the ids of those whose engine the executor would now
    /// run differently than in its gate, as after a change of pod image.
    fn outdated_builds(&self, latest: Option<&BuildRecord>, release: Option<&Release>) -> Vec<i64> {
        let mut outdated = Vec::new();
        if let Some(BuildRecord { id, report: Some(report), .. }) = latest
            && !self.executor.builds.is_current(report)
        {
            outdated.push(*id);
        }
        if let Some(release) = release
            && !self.executor.builds.is_current(&release.report)
        {
            outdated.push(release.build);
        }
        outdated
    }

    /// Whether the build passed, but has since been refuted or lost its files. Such a build is ignored, so that the
    /// spec is built again.
    fn is_void(&self, build: &BuildRecord) -> bool {
        if build.refutation.is_some() {
            return true;
        }
        let Some(report) = &build.report else { return false };
        report.verdict.passed && report.folders().any(|id| !has_engine(&self.state, id))
    }

    /// Returns the claims that are still open, because no job that claims the name answers to it yet.
    fn unmet_claims(&self, claims: &[NameClaim]) -> Vec<NameClaim> {
        let mut taken_over = Vec::new();
        for claim in claims {
            if self.routes.get(claim.job).is_some_and(|route| route.answers_to(&claim.name)) {
                taken_over.push(&claim.name);
            }
        }
        claims.iter().filter(|claim| !taken_over.contains(&&claim.name)).cloned().collect()
    }
}

/// Whether the release has passed only the gates of other versions. `regated_on` is the runtime of its last regate.
fn needs_regate(release: &Release, regated_on: Option<&str>) -> bool {
    let this_runtime = RuntimeIdentity::current().runtime;
    release.report.runtime != this_runtime && regated_on != Some(&this_runtime)
}

fn residency(route: &Route) -> Residency {
    if !route.is_unloaded {
        Residency::Loaded
    } else if route.is_in_demand() {
        Residency::ReloadRequested
    } else {
        Residency::Unloaded
    }
}
