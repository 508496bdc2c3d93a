//! Which replica answers to which name.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::watch;

use crate::error::Error;
use crate::store::{JobId, Release};
use crate::supervisor::Replica;

#[derive(Clone)]
pub struct Route {
    pub name: String,
    pub release: Release,
    /// `None` while one is starting.
    pub replica: Option<Arc<Replica>>,
    /// Why none could be started.
    pub failure: Option<Error>,
}

impl Route {
    pub fn live(&self) -> Option<&Arc<Replica>> {
        self.replica.as_ref().filter(|replica| replica.death().is_none())
    }

    pub fn aliases(&self) -> &[String] {
        self.release.serve.as_ref().map_or(&[], |serve| &serve.aliases)
    }
}

#[derive(Default)]
pub struct Routes(watch::Sender<BTreeMap<JobId, Arc<Route>>>);

impl Routes {
    /// A release that is not served has no route.
    pub fn set(&self, job: JobId, name: &str, release: &Release, replica: Option<Arc<Replica>>) {
        if release.serve.is_none() {
            return self.remove(job);
        }
        let route = Route { name: name.into(), release: release.clone(), replica, failure: None };
        self.0.send_modify(|routes| drop(routes.insert(job, Arc::new(route))));
    }

    pub fn fail(&self, job: JobId, error: Error) {
        self.0.send_modify(|routes| {
            routes.entry(job).and_modify(|route| Arc::make_mut(route).failure = Some(error));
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

    /// A name beats an alias. An alias that is moving between jobs leads to the later build.
    pub fn find(&self, model: &str) -> Option<Arc<Route>> {
        let routes = self.0.borrow();
        let named = routes
            .values()
            .filter(|route| route.name == model || route.aliases().iter().any(|alias| alias == model));
        named.max_by_key(|route| (route.name == model, route.live().is_some(), route.release.build)).cloned()
    }

    pub fn changes(&self) -> watch::Receiver<BTreeMap<JobId, Arc<Route>>> {
        self.0.subscribe()
    }
}
