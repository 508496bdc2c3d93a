//! Which replicas answer to which name.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use enginery_base::error::Error;
use enginery_executor::JobId;
use enginery_executor::supervisor::Pool;
use tokio::sync::watch;

use crate::store::{Record, Release};

#[derive(Clone)]
pub struct Route {
    pub job: JobId,
    pub name: String,
    /// See [`Record::name_waits`].
    name_waits: bool,
    /// The names that the job's spec has. The release may lack some of them, and still have others.
    claimed: Vec<String>,
    pub release: Release,
    /// `None` while they are starting, or while the job rests.
    pub pool: Option<Arc<Pool>>,
    /// Why none could be started.
    pub failure: Option<Error>,
    /// It is unloaded on purpose, and the next request loads it.
    pub rests: bool,
    pub demand: Arc<Demand>,
}

/// A job's requests, across its replicas.
pub struct Demand {
    waiting: AtomicUsize,
    running: AtomicUsize,
    last: Mutex<Instant>,
}

/// A request, from its arrival to its last byte.
pub struct Visit {
    demand: Arc<Demand>,
    is_running: bool,
}

impl Demand {
    /// For a replica.
    pub fn waiting(&self) -> usize {
        self.waiting.load(Ordering::SeqCst)
    }

    pub fn running(&self) -> usize {
        self.running.load(Ordering::SeqCst)
    }

    pub fn idle_for(&self) -> Duration {
        if self.waiting() + self.running() > 0 { Duration::ZERO } else { self.last.lock().unwrap().elapsed() }
    }

    pub fn visit(self: &Arc<Self>) -> Visit {
        self.waiting.fetch_add(1, Ordering::SeqCst);
        Visit { demand: self.clone(), is_running: false }
    }

    fn touch(&self) {
        *self.last.lock().unwrap() = Instant::now();
    }
}

impl Default for Demand {
    fn default() -> Self {
        Self { waiting: 0.into(), running: 0.into(), last: Instant::now().into() }
    }
}

impl Visit {
    /// It has its replica.
    pub fn run(mut self) -> Self {
        self.demand.running.fetch_add(1, Ordering::SeqCst);
        self.demand.waiting.fetch_sub(1, Ordering::SeqCst);
        self.is_running = true;
        self
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.demand.touch();
        (if self.is_running { &self.demand.running } else { &self.demand.waiting })
            .fetch_sub(1, Ordering::SeqCst);
    }
}

impl Route {
    pub fn live(&self) -> Option<&Arc<Pool>> {
        self.pool.as_ref().filter(|pool| pool.death().is_none())
    }

    pub fn is_pinned(&self) -> bool {
        self.release.serve.as_ref().is_some_and(|serve| serve.pinned)
    }

    /// Whether a request would be answered.
    pub fn answers(&self) -> bool {
        self.rests || self.live().is_some()
    }

    /// The index of the adapter with this name.
    fn adapter(&self, name: &str) -> Option<usize> {
        self.release.report.attached.adapters.keys().position(|own| own == name)
    }

    pub fn aliases(&self) -> &[String] {
        self.release.aliases()
    }

    pub fn answers_to(&self, model: &str) -> bool {
        (self.name == model && !self.name_waits) || self.aliases().iter().any(|alias| alias == model)
    }

    /// Whether it has a name that its spec has given up.
    pub fn has_unclaimed_name(&self) -> bool {
        self.aliases().iter().chain([&self.name]).any(|name| !self.claimed.contains(name))
    }

    /// Whether it has the job's names as they are now.
    pub fn is_named_as(&self, job: &Record) -> bool {
        self.name == job.name && self.name_waits == job.name_waits && self.claimed == job.claimed_names()
    }
}

#[derive(Default)]
pub struct Routes(watch::Sender<BTreeMap<JobId, Arc<Route>>>);

impl Routes {
    /// A release that is not served has no route.
    pub fn set(&self, job: &Record, release: &Release, pool: Option<Arc<Pool>>) {
        if release.serve.is_none() {
            return self.remove(job.id);
        }
        self.0.send_modify(|routes| {
            let demand = routes.get(&job.id).map(|route| route.demand.clone()).unwrap_or_default();
            demand.touch();
            let route = Route {
                job: job.id,
                name: job.name.clone(),
                name_waits: job.name_waits,
                claimed: job.claimed_names(),
                release: release.clone(),
                pool,
                failure: None,
                rests: false,
                demand,
            };
            routes.insert(job.id, Arc::new(route));
        });
    }

    /// Gives a route its job's names. A rename can make the old name an alias of the `release`, which must not lapse
    /// for a moment.
    pub fn rename(&self, job: &Record, release: Option<&Release>) {
        self.change(job.id, |route| {
            route.name.clone_from(&job.name);
            route.name_waits = job.name_waits;
            route.claimed = job.claimed_names();
            if let Some(release) = release
                && release.build == route.release.build
                && release.launch() == route.release.launch()
            {
                route.release = release.clone();
            }
        });
    }

    pub fn fail(&self, job: JobId, error: Error) {
        self.change(job, |route| (route.failure, route.rests) = (Some(error), false));
    }

    /// Replies under way finish first, as each holds the replica.
    pub fn unload(&self, job: JobId) {
        self.change(job, |route| (route.pool, route.failure, route.rests) = (None, None, true));
    }

    /// Takes an unload back, unless the job has moved on.
    pub fn reload(&self, job: JobId, pool: Arc<Pool>) {
        self.change(job, |route| {
            if route.rests && route.release.launch().as_ref() == Some(&pool.launch) {
                (route.pool, route.rests) = (Some(pool), false);
            }
        });
    }

    fn change(&self, job: JobId, change: impl FnOnce(&mut Route)) {
        self.0.send_modify(|routes| _ = routes.entry(job).and_modify(|route| change(Arc::make_mut(route))));
    }

    pub fn remove(&self, job: JobId) {
        self.0.send_modify(|routes| drop(routes.remove(&job)));
    }

    pub fn get(&self, job: JobId) -> Option<Arc<Route>> {
        self.0.borrow().get(&job).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Route>> {
        self.0.borrow().values().cloned().collect()
    }

    /// Also takes `JOB:ADAPTER`, and an adapter's name that is nothing else's.
    pub fn find(&self, model: &str) -> Option<(Arc<Route>, Option<usize>)> {
        let adapted = |route: Arc<Route>, name| route.adapter(name).map(|index| (route, Some(index)));
        let bare = || {
            let mut all = self.all().into_iter().filter_map(|route| adapted(route, model));
            all.next().filter(|_| all.next().is_none())
        };
        let qualified = || model.rsplit_once(':').and_then(|(job, name)| adapted(self.named(job)?, name));
        self.named(model).map(|route| (route, None)).or_else(qualified).or_else(bare)
    }

    /// While a name moves between jobs, both may have it. It then leads to the one whose spec does.
    fn named(&self, model: &str) -> Option<Arc<Route>> {
        let routes = self.0.borrow();
        let named = routes.values().filter(|route| route.answers_to(model));
        let is_claimed = |route: &Route| route.claimed.iter().any(|name| name == model);
        named.max_by_key(|route| (is_claimed(route), route.answers(), route.release.build)).cloned()
    }

    /// Has waiting requests look again, as when a pool has come back to life.
    pub fn touch(&self) {
        self.0.send_modify(|_| ());
    }

    pub fn changes(&self) -> watch::Receiver<BTreeMap<JobId, Arc<Route>>> {
        self.0.subscribe()
    }
}
