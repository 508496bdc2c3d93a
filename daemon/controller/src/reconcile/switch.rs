//! A job's replica, and the switch from one release to another. The new replica
//! is ready before a switch, and the old one drains after it.

use std::sync::Arc;
use std::time::Duration;

use enginery_artifact::Launch;
use enginery_base::clock::now;
use enginery_base::error::{Error, Result};
use enginery_base::logging;
use enginery_executor::supervisor::{Owner, Pool};
use enginery_executor::{JobId, Start};
use enginery_server::Served;

use super::decide::{Observed, Trouble, backoff};
use super::tend::Tender;
use super::{Daemon, Live, crash};
use crate::store::{Cause, Provenance, Release};

/// A replica that has had no trouble for this long starts with a clean record.
const FORGIVEN_MILLISECONDS: i64 = 300_000;

/// Whether `at` was shortly before `then`, or since. A time to come is not: the clock was set back.
fn is_recent(at: i64, then: i64) -> bool {
    (then - FORGIVEN_MILLISECONDS..=now()).contains(&at)
}

/// How often in a row single replicas were replaced, and when last.
#[derive(Default)]
pub struct Replacements {
    count: u32,
    at: i64,
}

impl Replacements {
    pub fn next_at(&self) -> i64 {
        if is_recent(self.at, now()) { self.at + backoff(self.count) } else { 0 }
    }

    fn note(&mut self, began: i64) {
        self.count = if is_recent(self.at, began) { self.count + 1 } else { 1 };
        self.at = now();
    }
}

struct Keeper {
    daemon: Arc<Daemon>,
    live: Arc<Live>,
    job: JobId,
    first_name: String,
}

impl Keeper {
    /// A replica outlasts a rename of its job.
    fn name(&self) -> String {
        self.daemon.routes.get(self.job).map_or_else(|| self.first_name.clone(), |route| route.name.clone())
    }
}

impl Owner for Keeper {
    fn log(&self, line: &str) {
        logging::of_job(&self.name(), None, &format!("replica: {line}"));
    }

    fn served(&self, reply: Served) {
        self.daemon.metrics.served(&self.name(), &reply);
    }

    fn changed(&self) {
        self.daemon.routes.touch();
        self.live.wake.notify_one();
    }
}

impl Tender {
    pub async fn serve(&self, release: &Release) {
        let routes = &self.daemon.routes;
        // Nobody is unloaded for a job that nobody has asked for, as after a restart.
        let is_wanted =
            routes.get(self.job).is_none_or(|route| route.is_pinned() || route.demand.waiting() > 0);
        let budget = &self.daemon.budget;
        let fits_later = self.daemon.could_fit(self.job, release.report.memory());
        if !is_wanted && fits_later && budget.used() + release.report.memory() > budget.total {
            routes.set(&self.record, release, None);
            return routes.unload(self.job);
        }
        match self.pool_for(release).await {
            Ok(pool) => self.route(release, pool),
            Err(error) => routes.fail(self.job, error),
        }
    }

    /// A job that no request could load must not seem ready.
    pub fn end_hopeless_rest(&self) {
        let route = self.daemon.routes.get(self.job).filter(|route| route.rests);
        if let Some(route) =
            route.filter(|route| !self.daemon.could_fit(self.job, route.release.report.memory()))
        {
            self.daemon.routes.set(&self.record, &route.release, None);
        }
    }

    fn route(&self, release: &Release, pool: Option<Arc<Pool>>) {
        let routes = &self.daemon.routes;
        routes.set(&self.record, release, pool);
        if release.serve.as_ref().is_some_and(|serve| serve.pinned) {
            routes.all().iter().filter(|route| route.rests).for_each(|route| self.daemon.wake(route.job));
        }
        self.daemon.wake_handovers();
    }

    /// Takes the replicas off the route, so that requests wait.
    pub fn withdraw(&self) {
        if let Some(route) = self.daemon.routes.get(self.job) {
            self.daemon.routes.set(&self.record, &route.release, None);
        }
    }

    /// `started` is the outcome of starting its replicas.
    pub async fn finish_release(
        &self,
        release: &Release,
        started: Result<Option<Arc<Pool>>>,
        seen: &Observed,
    ) -> Result<()> {
        let pool = match started {
            Ok(pool) => pool,
            Err(error) => {
                // The current release would need the same replica, so its requests must not wait for one.
                let route = self.daemon.routes.get(self.job);
                if route
                    .is_some_and(|route| route.live().is_none() && route.release.launch() == release.launch())
                {
                    self.daemon.routes.fail(self.job, error);
                }
                return Ok(());
            }
        };
        // The old release under fewer names is still of its old commit, and still a rollback.
        let kept = seen.provenance.clone().filter(|_| seen.candidate().as_ref() != Some(release));
        let provenance = kept.unwrap_or(Provenance {
            commit: seen.job.spec_commit.clone(),
            cause: Cause::Spec,
            reason: None,
        });
        // A change to `serve` is no news.
        let is_reload = seen.release.as_ref().is_some_and(|old| old.build == release.build);
        let news = if is_reload {
            Vec::new()
        } else {
            self.daemon.outbox.release(&self.record.name, release, &provenance)
        };
        crash::point("before", "release");
        if self.daemon.store.release(release, &provenance, &seen.job, &news).await? {
            let served = if release.serve.is_some() { "" } else { ", not served" };
            self.switched(release, pool, &format!("released the engine {}{served}", release.report.engine))
                .await;
        }
        Ok(())
    }

    pub async fn switched(&self, release: &Release, pool: Option<Arc<Pool>>, line: &str) {
        crash::point("during", "release");
        self.route(release, pool);
        crash::point("after", "release");
        self.daemon.outbox.wake();
        self.daemon.sharing.wake();
        self.log(Some(release.build), line).await;
    }

    /// Returns when to look again.
    pub async fn unload_if_idle(&self) -> Duration {
        let idle = self.daemon.routes.get(self.job).filter(|route| route.live().is_some());
        let idle = idle
            .and_then(|route| Some((route.release.serve.as_ref()?.idle_time()?, route.demand.idle_for())));
        match idle {
            Some((limit, idle)) if idle < limit => return limit - idle,
            Some((limit, _)) => {
                self.daemon.routes.unload(self.job);
                self.live.wake.notify_one();
                let limit = humantime::format_duration(limit);
                self.log(None, &format!("unloaded after {limit} without a request; the next one loads it"))
                    .await;
            }
            None => {}
        }
        Duration::MAX
    }

    /// `None` for a release that is not served. A failure has been noted.
    pub async fn pool_for(&self, release: &Release) -> Result<Option<Arc<Pool>>> {
        let Some(launch) = release.launch() else { return Ok(None) };
        let route = self.daemon.routes.get(self.job);
        let is_urgent = route.as_ref().is_some_and(|route| route.release.launch().as_ref() == Some(&launch));
        let current = route.and_then(|route| route.live().cloned());
        if let Some(pool) = current.filter(|pool| pool.launch == launch && pool.is_intact()) {
            return Ok(Some(pool));
        }
        let start = async {
            let lease = self.daemon.make_room(self.job, &self.record.name, release.report.memory()).await?;
            let start = Start {
                job: &release.report.job,
                launch: launch.clone(),
                lease,
                owner: self.keeper(),
                is_urgent,
            };
            self.daemon.executor.replicas.start(start).await
        };
        let (began, started) = (now(), start.await);
        if let Err(error) = &started {
            self.note_trouble(launch, error.clone(), 2, began).await;
        }
        started.map(Some)
    }

    fn keeper(&self) -> Arc<dyn Owner> {
        Arc::new(Keeper {
            daemon: self.daemon.clone(),
            live: self.live.clone(),
            job: self.job,
            first_name: self.record.name.clone(),
        })
    }

    /// Notes the death of a job's last replica, once.
    pub async fn bury(&self) {
        let Some(route) = self.daemon.routes.get(self.job) else { return };
        if let Some((pool, error)) = route.pool.as_ref().and_then(|pool| Some((pool, pool.death()?))) {
            self.daemon.metrics.crash(&self.record.name);
            self.note_trouble(pool.launch.clone(), error, 1, now()).await;
            self.daemon.routes.set(&self.record, &route.release, None);
        }
    }

    /// Replaces replicas that have died while others serve.
    pub async fn replace_replicas(&self) {
        let Some(pool) = self.daemon.routes.get(self.job).and_then(|route| route.live().cloned()) else {
            return;
        };
        let began = now();
        for (member, error) in pool.losses() {
            self.daemon.metrics.crash(&self.record.name);
            self.log(None, &format!("error: {error}\nthe other replicas serve on, and it starts again"))
                .await;
            if let Err(error) = self.daemon.executor.replicas.replace(&pool, member, self.keeper()).await {
                self.log(None, &format!("error: {error}\nhint: {}", error.hint())).await;
            }
        }
        self.live.replacements.lock().unwrap().note(began);
    }

    /// A count of 1 is a single crash: the replica starts again at once, and the job has not failed.
    /// The time since a failed start `began` was no time without trouble.
    async fn note_trouble(&self, launch: Launch, error: Error, least: u32, began: i64) {
        self.log(None, &format!("error: {error}\nhint: {}", error.hint())).await;
        let (mut troubles, at) = (self.live.troubles.lock().unwrap(), now());
        troubles.retain(|trouble| is_recent(trouble.at, began));
        // A want of memory or of a node is not the release's fault, so it does not add to the crashes.
        let earlier = troubles.extract_if(.., |trouble| trouble.launch == launch).next();
        let earlier = earlier.filter(|earlier| earlier.error.class.passes() == error.class.passes());
        let count = least.max(earlier.map_or(0, |trouble| trouble.count) + 1);
        let retry_at = if count == 1 { at } else { at + backoff(count - 1) };
        troubles.push(Trouble { launch, error, count, at, retry_at });
    }
}
