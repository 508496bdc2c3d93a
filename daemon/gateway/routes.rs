//! Which replicas answer to which name.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::error::Error;
use crate::store::{JobId, Release};
use crate::supervisor::Pool;

#[derive(Clone)]
pub struct Route {
    pub job: JobId,
    pub name: String,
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
        self.release.serve.as_ref().map_or(&[], |serve| &serve.aliases)
    }
}

#[derive(Default)]
pub struct Routes(watch::Sender<BTreeMap<JobId, Arc<Route>>>);

impl Routes {
    /// A release that is not served has no route.
    pub fn set(&self, job: JobId, name: &str, release: &Release, pool: Option<Arc<Pool>>) {
        if release.serve.is_none() {
            return self.remove(job);
        }
        self.0.send_modify(|routes| {
            let demand = routes.get(&job).map(|route| route.demand.clone()).unwrap_or_default();
            demand.touch();
            let (name, release) = (name.into(), release.clone());
            routes.insert(
                job,
                Arc::new(Route { job, name, release, pool, failure: None, rests: false, demand }),
            );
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

    /// A name beats an alias. An alias that is moving between jobs leads to the later build.
    fn named(&self, model: &str) -> Option<Arc<Route>> {
        let routes = self.0.borrow();
        let named = routes
            .values()
            .filter(|route| route.name == model || route.aliases().iter().any(|alias| alias == model));
        named.max_by_key(|route| (route.name == model, route.answers(), route.release.build)).cloned()
    }

    /// Has waiting requests look again, as when a pool has come back to life.
    pub fn touch(&self) {
        self.0.send_modify(|_| ());
    }

    pub fn changes(&self) -> watch::Receiver<BTreeMap<JobId, Arc<Route>>> {
        self.0.subscribe()
    }
}
