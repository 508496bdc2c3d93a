//! The routing table: which replicas answer to which model name. Controllers write it, and the gateway reads it.

mod demand;

use std::collections::BTreeMap;
use std::sync::Arc;

use enginery_base::error::Error;
use enginery_executor::JobId;
use enginery_executor::supervisor::ReplicaPool;
use tokio::sync::watch;

pub use self::demand::{Demand, RequestGuard};
use crate::store::{JobRecord, Release};

/// Where one job's requests go.
#[derive(Clone)]
pub struct Route {
    pub job: JobId,
    pub name: String,
    /// See [`JobRecord::name_waits`].
    name_waits: bool,
    /// The names that the job's spec has. The release may lack some of them, and still have others.
    claimed_names: Vec<String>,
    pub release: Release,
    /// The replicas. This is `None` while they are starting, and while the job is unloaded.
    pub pool: Option<Arc<ReplicaPool>>,
    /// Why no replica could be started.
    pub failure: Option<Error>,
    /// Whether the replicas were stopped on purpose, so that the next request starts them.
    pub is_unloaded: bool,
    pub demand: Arc<Demand>,
}

impl Route {
    /// Returns the replicas, unless there are none or all have died.
    pub fn live_pool(&self) -> Option<&Arc<ReplicaPool>> {
        self.pool.as_ref().filter(|pool| pool.failure().is_none())
    }

    /// Whether the job should be loaded, because it is pinned or a request is waiting for it.
    pub fn is_in_demand(&self) -> bool {
        self.release.is_pinned() || self.demand.waiting() > 0
    }

    /// Whether a request would be answered, if necessary after a load.
    pub fn can_answer(&self) -> bool {
        self.is_unloaded || self.live_pool().is_some()
    }

    fn adapter_index(&self, name: &str) -> Option<usize> {
        self.release.report.attached.adapters.keys().position(|adapter| adapter == name)
    }

    pub fn aliases(&self) -> &[String] {
        self.release.aliases()
    }

    pub fn answers_to(&self, model: &str) -> bool {
        (self.name == model && !self.name_waits) || self.aliases().iter().any(|alias| alias == model)
    }

    /// Whether the route still has a name that the job's spec has given up.
    pub fn has_unclaimed_name(&self) -> bool {
        self.aliases().iter().chain([&self.name]).any(|name| !self.claimed_names.contains(name))
    }

    /// Whether the route has the job's names as they are now.
    pub fn has_names_of(&self, job: &JobRecord) -> bool {
        self.name == job.name
            && self.name_waits == job.name_waits
            && self.claimed_names == job.claimed_names()
    }
}

/// The routes by job. Every change wakes the requests that wait for one.
#[derive(Default)]
pub struct Routes(watch::Sender<BTreeMap<JobId, Arc<Route>>>);

/// Where a request's `model` leads.
pub struct ModelRoute {
    pub route: Arc<Route>,
    /// The index of the adapter that `model` names, if it names one.
    pub adapter_index: Option<usize>,
}

impl Routes {
    /// Routes the job to `release` and its replicas. For a release that is not served, it removes the route.
    pub fn set(&self, job: &JobRecord, release: &Release, pool: Option<Arc<ReplicaPool>>) {
        if release.serve.is_none() {
            return self.remove(job.id);
        }
        self.0.send_modify(|routes| {
            let demand = routes.get(&job.id).map(|route| route.demand.clone()).unwrap_or_default();
            demand.reset_idle_time();
            let route = Route {
                job: job.id,
                name: job.name.clone(),
                name_waits: job.name_waits,
                claimed_names: job.claimed_names(),
                release: release.clone(),
                pool,
                failure: None,
                is_unloaded: false,
                demand,
            };
            routes.insert(job.id, Arc::new(route));
        });
    }

    /// Gives a route its job's current names. A rename can make the old name an alias of `release`, so the route takes
    /// that release in the same step, and the old name never stops answering.
    pub fn rename(&self, job: &JobRecord, release: Option<&Release>) {
        self.modify(job.id, |route| {
            route.name.clone_from(&job.name);
            route.name_waits = job.name_waits;
            route.claimed_names = job.claimed_names();
            if let Some(release) = release
                && release.build == route.release.build
                && release.launch() == route.release.launch()
            {
                route.release = release.clone();
            }
        });
    }

    /// Makes the job's requests fail with `error`, in place of waiting for a replica.
    pub fn fail(&self, job: JobId, error: Error) {
        self.modify(job, |route| {
            route.failure = Some(error);
            route.is_unloaded = false;
        });
    }

    /// Takes the replicas off the route until the next request. They stop once the replies in flight have finished,
    /// because each of those holds the pool.
    pub fn unload(&self, job: JobId) {
        self.modify(job, |route| {
            route.pool = None;
            route.failure = None;
            route.is_unloaded = true;
        });
    }

    /// Puts replicas that are still running back on their route, unless the job has moved on.
    pub fn undo_unload(&self, job: JobId, pool: Arc<ReplicaPool>) {
        self.modify(job, |route| {
            if route.is_unloaded && route.release.launch().as_ref() == Some(&pool.launch) {
                route.pool = Some(pool);
                route.is_unloaded = false;
            }
        });
    }

    /// Changes the job's route, if it has one.
    fn modify(&self, job: JobId, change: impl FnOnce(&mut Route)) {
        self.0.send_modify(|routes| {
            if let Some(route) = routes.get_mut(&job) {
                change(Arc::make_mut(route));
            }
        });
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

    /// Looks up a request's `model`. That can be a job's name or alias, `JOB:ADAPTER`, or the name of an adapter that only
    /// one job has.
    pub fn find(&self, model: &str) -> Option<ModelRoute> {
        if let Some(route) = self.find_by_name(model) {
            return Some(ModelRoute { route, adapter_index: None });
        }
        if let Some((job, adapter)) = model.rsplit_once(':')
            && let Some(route) = self.find_by_name(job)
            && let Some(index) = route.adapter_index(adapter)
        {
            return Some(ModelRoute { route, adapter_index: Some(index) });
        }
        let mut with_adapter = self.all();
        with_adapter.retain(|route| route.adapter_index(model).is_some());
        match with_adapter.as_slice() {
            [route] => Some(ModelRoute { route: route.clone(), adapter_index: route.adapter_index(model) }),
            _ => None,
        }
    }

    /// While a name moves between jobs, both may answer to it. It then leads to the job whose spec claims it.
    fn find_by_name(&self, model: &str) -> Option<Arc<Route>> {
        let routes = self.0.borrow();
        let matching = routes.values().filter(|route| route.answers_to(model));
        let is_claimed = |route: &Route| route.claimed_names.iter().any(|name| name == model);
        matching.max_by_key(|route| (is_claimed(route), route.can_answer(), route.release.build)).cloned()
    }

    /// Makes waiting requests read the routes again, as when a pool has come back to life.
    pub fn wake_waiting_requests(&self) {
        self.0.send_modify(|_| ());
    }

    /// Returns a receiver that is notified of every change.
    pub fn subscribe(&self) -> watch::Receiver<BTreeMap<JobId, Arc<Route>>> {
        self.0.subscribe()
    }
}
