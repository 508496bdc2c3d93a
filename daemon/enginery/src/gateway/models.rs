//! The lists of the names that a request can give as its `model`.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use enginery_base::http::Rejection;
use enginery_controller::reconcile::Daemon;
use enginery_controller::routes::ModelRoute;
use enginery_server::ollama::models::Tags;
use enginery_server::wire::{ModelCard, ModelList};

pub async fn list_models(State(daemon): State<Arc<Daemon>>) -> Json<ModelList> {
    Json(ModelList::new(served_models(&daemon)))
}

pub async fn list_tags(State(daemon): State<Arc<Daemon>>) -> Json<Tags> {
    Json(Tags::all(&ModelList::new(served_models(&daemon))))
}

pub async fn list_loaded_tags(State(daemon): State<Arc<Daemon>>) -> Json<Tags> {
    Json(Tags::loaded(&ModelList::new(served_models(&daemon))))
}

pub async fn show_model(
    State(daemon): State<Arc<Daemon>>,
    Path(name): Path<String>,
) -> Result<Json<ModelCard>, Rejection> {
    ModelList::new(served_models(&daemon)).find(&name).map(Json)
}

/// Lists each job by its name and its aliases, and each adapter as `JOB:ADAPTER` and by its own name.
pub fn served_models(daemon: &Daemon) -> Vec<ModelCard> {
    let mut names = BTreeSet::new();
    for route in daemon.routes.all() {
        names.insert(route.name.clone());
        names.extend(route.aliases().iter().cloned());
        for adapter in route.release.report.attached.adapters.keys() {
            names.insert(format!("{}:{adapter}", route.name));
            names.insert(adapter.clone());
        }
    }
    names.iter().filter_map(|name| describe_model(daemon, name)).collect()
}

/// Returns `None` for a name that leads nowhere, such as that of an adapter which two jobs have.
fn describe_model(daemon: &Daemon, name: &str) -> Option<ModelCard> {
    let ModelRoute { route, adapter_index } = daemon.routes.find(name)?;
    let report = &route.release.report;
    let mut model = ModelCard::new(name, &route.name, &report.engine, report.load, Some(report));
    model.facts.is_unloaded = route.live_pool().is_none();
    model.adapter = adapter_index.and_then(|index| report.attached.adapters.keys().nth(index).cloned());
    Some(model)
}
