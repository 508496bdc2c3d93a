//! A job's replica, and the switch from one release to another, forwards or back. The new replica
//! is ready before a switch, and the old one drains after it.

use std::sync::Arc;
use std::time::Duration;

use super::crash;
use super::decide::{Observed, Step, Trouble, backoff};
use super::tend::Tender;
use super::{Daemon, Live, Rollback};
use crate::clock::now;
use crate::error::{Error, Result};
use crate::executor::Start;
use crate::logging;
use crate::store::{Bar, Cause, Provenance, Release};
use crate::supervisor::{Launch, Owner, Pool, Served};

/// A replica that has had no trouble for this long starts with a clean record.
const FORGIVEN_MILLISECONDS: i64 = 300_000;

/// Whether `at` was shortly before `then`, or since. A time to come is not: the clock was set back.
fn is_recent(at: i64, then: i64) -> bool {
    (then - FORGIVEN_MILLISECONDS..=now()).contains(&at)
}

struct Keeper {
    daemon: Arc<Daemon>,
    live: Arc<Live>,
    name: String,
}

impl Owner for Keeper {
    fn log(&self, line: &str) {
        logging::of_job(&self.name, None, &format!("replica: {line}"));
    }

    fn served(&self, reply: Served) {
        self.daemon.metrics.served(&self.name, &reply);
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
            routes.set(self.job, &self.name, release, None);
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
            self.daemon.routes.set(self.job, &self.name, &route.release, None);
        }
    }

    fn route(&self, release: &Release, pool: Option<Arc<Pool>>) {
        let routes = &self.daemon.routes;
        routes.set(self.job, &self.name, release, pool);
        if release.serve.as_ref().is_some_and(|serve| serve.pinned) {
            routes.all().iter().filter(|route| route.rests).for_each(|route| self.daemon.wake(route.job));
        }
    }

    pub async fn release(&self, release: Release, seen: &Observed) -> Result<()> {
        let is_over = |now: &Observed| !matches!(self.next_step(now), Step::Release(next) if next == release);
        let started = tokio::select! {
            started = self.pool_for(&release) => started,
            () = self.interruption(is_over) => return Ok(()),
        };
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
        let kept = seen.provenance.clone().filter(|_| seen.candidate().as_ref() != Some(&release));
        let provenance =
            kept.unwrap_or(Provenance { commit: seen.job.spec_commit.clone(), cause: Cause::Spec });
        // A change to `serve` is no news.
        let is_reload = seen.release.as_ref().is_some_and(|old| old.build == release.build);
        let news = if is_reload {
            Vec::new()
        } else {
            self.daemon.outbox.release(&self.name, &release, &provenance)
        };
        crash::point("before", "release");
        if self.daemon.store.release(&release, &provenance, &seen.job, &news).await? {
            let served = if release.serve.is_some() { "" } else { ", not served" };
            self.switched(&release, pool, &format!("released the engine {}{served}", release.report.engine))
                .await;
        }
        Ok(())
    }

    /// Carries out a rollback that was asked for, or a fallback that is due. True if there was one.
    pub async fn go_back(&self, seen: &Observed) -> Result<bool> {
        let order = self.live.rollbacks.lock().unwrap().pop_front();
        if let Some(Rollback { from, to, answer }) = order {
            let now = seen.release.as_ref().map(|release| &release.report.engine);
            // "The previous engine" would now be the very one that the user wants to leave.
            if let Some(now) = now.filter(|now| to.is_none() && Some(*now) != from.as_ref()) {
                let hint = format!("see `enginery history {}`, and name the engine to go back to", self.name);
                let _ =
                    answer.send(Err(Error::stall(format!("the engine {now} has just been released"), hint)));
            } else if !answer.is_closed() {
                let _ = answer.send(self.roll_back(to, seen).await);
            }
            return Ok(true);
        }
        let Some(Trouble { launch, error, count, .. }) = seen.keeps_crashing() else { return Ok(false) };
        let earlier = self.earlier(seen).await?.into_iter().find(|(release, _)| {
            // The same engine under its earlier settings may well run.
            release.launch().as_ref() != Some(launch) && !seen.job.is_barred(&release.report.engine)
        });
        let is_due =
            |release: &Release| seen.trouble(release).is_none_or(|trouble| seen.is_due(trouble.retry_at));
        let Some((release, commit)) = earlier.filter(|(release, _)| is_due(release)) else {
            return Ok(false);
        };
        let Ok(pool) = self.pool_for(&release).await else { return Ok(false) };
        let (provenance, bar) = (
            Provenance { commit, cause: Cause::Fallback },
            Bar::Crash { launch: launch.clone().into(), error: error.to_string() },
        );
        let news = self.daemon.outbox.release(&self.name, &release, &provenance);
        self.daemon.store.go_back(self.job, &release, &provenance, bar, &news).await?;
        let line = format!(
            "the engine {} failed {count} times in a row; fell back to {}",
            launch.engine, release.report.engine
        );
        self.switched(&release, pool, &line).await;
        Ok(true)
    }

    async fn roll_back(&self, named: Option<String>, seen: &Observed) -> Result<()> {
        let (name, store) = (&self.name, &self.daemon.store);
        let refuse = |message: String| {
            Error::stall(message, format!("`enginery history {name}` lists the engines that are kept"))
        };
        let left = seen.release.as_ref().ok_or_else(|| refuse(format!("`{name}` has no release")))?;
        let engine = left.report.engine.clone();
        let mut earlier = self.earlier(seen).await?;
        earlier.retain(|(release, _)| match &named {
            Some(start) => release.report.engine.starts_with(start),
            None => release.report.engine != engine && !seen.job.is_barred(&release.report.engine),
        });
        let Some((release, commit)) = earlier.first().cloned() else {
            return Err(refuse(match named {
                Some(named) => format!("`{name}` has released no engine `{named}`, or it is no longer kept"),
                None => format!("`{name}` has no earlier engine to go back to that is kept and not barred"),
            }));
        };
        let target = &release.report.engine;
        if let Some(start) = named.filter(|start| {
            start != target && earlier.iter().any(|(other, _)| other.report.engine != *target)
        }) {
            return Err(refuse(format!("several engines of `{name}` start with `{start}`")));
        }
        if *target == engine {
            return Err(refuse(format!("the engine {engine} is the release already")));
        }
        let current = seen.job.settings.as_ref().filter(|_| seen.goal.as_ref() == Some(&left.goal));
        let shape = store.shape(left.build).await?.or(current.map(|settings| settings.shape.clone()));

        let pool = self.pool_for(&release).await?;
        let provenance = Provenance { commit, cause: Cause::Rollback };
        let news = self.daemon.outbox.release(name, &release, &provenance);
        let line = format!("rolled back to the engine {target}; {engine} is barred until `enginery resume`");
        self.daemon.builder.state.trim_ballast();
        store.go_back(self.job, &release, &provenance, Bar::Rollback { engine, shape }, &news).await?;
        self.switched(&release, pool, &line).await;
        Ok(())
    }

    /// The releases whose engines are kept, each under today's names and with its own defaults.
    async fn earlier(&self, seen: &Observed) -> Result<Vec<(Release, Option<String>)>> {
        let mut past = self.daemon.store.past_releases(self.job).await?;
        past.retain(|(release, _)| release.report.folders().all(|name| self.daemon.has_engine(name)));
        for (release, _) in &mut past {
            let defaults = release.serve.take().unwrap_or_default().defaults;
            let today = seen.release.as_ref().and_then(|own| {
                if own.report.can_be_served() { own.serve.clone() } else { seen.job.serve.clone() }
            });
            let today = today.filter(|_| release.report.can_be_served());
            release.serve = today.map(|today| crate::spec::Serve { defaults, ..today });
        }
        Ok(past)
    }

    async fn switched(&self, release: &Release, pool: Option<Arc<Pool>>, line: &str) {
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
    async fn pool_for(&self, release: &Release) -> Result<Option<Arc<Pool>>> {
        let Some(launch) = release.launch() else { return Ok(None) };
        let route = self.daemon.routes.get(self.job);
        let is_urgent = route.as_ref().is_some_and(|route| route.release.launch().as_ref() == Some(&launch));
        let current = route.and_then(|route| route.live().cloned());
        if let Some(pool) = current.filter(|pool| pool.launch == launch && pool.is_intact()) {
            return Ok(Some(pool));
        }
        let start = async {
            let lease = self.daemon.make_room(self.job, &self.name, release.report.memory()).await?;
            let start =
                Start { job: &self.name, launch: launch.clone(), lease, owner: self.keeper(), is_urgent };
            self.daemon.executor.replicas.start(start).await
        };
        let (began, started) = (now(), start.await);
        if let Err(error) = &started {
            self.note_trouble(launch, error.clone(), 2, began).await;
        }
        started.map(Some)
    }

    fn keeper(&self) -> Arc<dyn Owner> {
        Arc::new(Keeper { daemon: self.daemon.clone(), live: self.live.clone(), name: self.name.clone() })
    }

    /// Notes the death of a job's last replica, once.
    pub async fn bury(&self) {
        let Some(route) = self.daemon.routes.get(self.job) else { return };
        if let Some((pool, error)) = route.pool.as_ref().and_then(|pool| Some((pool, pool.death()?))) {
            self.daemon.metrics.crash(&self.name);
            self.note_trouble(pool.launch.clone(), error, 1, now()).await;
            self.daemon.routes.set(self.job, &self.name, &route.release, None);
        }
    }

    /// Replaces replicas that have died while others serve. Returns when to look again.
    pub async fn mend(&mut self) -> Duration {
        let Some(pool) = self.daemon.routes.get(self.job).and_then(|route| route.live().cloned()) else {
            return Duration::MAX;
        };
        let (losses, (count, at)) = (pool.losses(), self.mended);
        let count = if is_recent(at, now()) { count } else { 0 };
        let pause = if count == 0 { 0 } else { backoff(count) };
        if losses.is_empty() {
            return Duration::MAX;
        } else if (at..at + pause).contains(&now()) {
            return Duration::from_millis((at + pause - now()).max(0) as u64);
        }
        for (member, error) in losses {
            self.daemon.metrics.crash(&self.name);
            self.log(None, &format!("error: {error}\nthe other replicas serve on, and it starts again"))
                .await;
            if let Err(error) = self.daemon.executor.replicas.replace(&pool, member, self.keeper()).await {
                self.log(None, &format!("error: {error}\nhint: {}", error.hint())).await;
            }
        }
        self.mended = (count + 1, now());
        Duration::ZERO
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
