//! A replica's pod: it waits for its delivery, fetches the engine, and loads it.

use std::convert::Infallible;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{self, Request};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use enginery_artifact::{ArtifactStore, Journal, LaunchSettings};
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::http::Rejection;
use enginery_base::secrets::env_var;
use enginery_base::state::StateFolder;
use enginery_build::prebuilt::stored;
use enginery_server::wire::ModelList;
use enginery_server::{LoadedEngine, ReplyStats, VendorChatChecker, proxy};
use enginery_spec::RuntimeKind;
use enginery_targets::tools::NodeGroup;
use futures_util::{StreamExt, stream};
use tokio_util::sync::CancellationToken;

use super::config::{GROUP_HEADER, REPLICA_CONFIG_VARIABLE, REPLY_STATS_ROUTE, ReplicaConfig};
use crate::kubernetes::delivery::{DELIVERIES_FOLDER, Delivery, StoredDelivery};

const DELIVERY_POLL_INTERVAL: Duration = Duration::from_secs(2);

/// Fetches, checks and loads the engine of a delivery. `config_json` is the pod's [`ReplicaConfig`]. The stream of
/// replies' figures ends with `stopping`, so that it does not hold up the drain.
pub async fn load_replica(
    delivery_name: &str,
    config_json: &str,
    store: &ArtifactStore,
    state: &StateFolder,
    stopping: CancellationToken,
) -> Result<LoadedEngine> {
    let config: ReplicaConfig = serde_json::from_str(config_json).map_err(|cause| {
        Error::usage(format!("{REPLICA_CONFIG_VARIABLE} cannot be read: {cause}"), "leave it to the daemon")
    })?;
    let delivery = wait_for_delivery(store, delivery_name).await?;
    if let Some(refusal) = delivery.report.verdict.refusal() {
        return Err(refusal.into());
    }
    for name in delivery.report.folders() {
        let pin = delivery.pin(name);
        tracing::info!("fetching the engine {pin}");
        let fetch = |journal| async move { stored::fetch(store, &pin, name, state, &journal).await };
        Journal::run(fetch, |_events| async {}).await?;
    }

    let mut loaded = load_engine(delivery, &config, state).await?;
    loaded.router = add_reply_stats_route(loaded.router, stopping)
        .layer(middleware::from_fn_with_state(config.group, refuse_other_groups));
    Ok(loaded)
}

/// Without a daemon, pods start at the same time as their build, so the delivery may not be there yet.
async fn wait_for_delivery(store: &ArtifactStore, name: &str) -> Result<Delivery> {
    let mut has_logged = false;
    loop {
        if let Some(stored) = StoredDelivery::load(store, name).await? {
            return Ok(stored.delivery);
        }
        // A delivery that is named by its digest has existed, so waiting would not bring it.
        if name.starts_with(DELIVERIES_FOLDER) {
            let message = format!("the artifact store {} has no {name}", store.location);
            return Err(Error::new(ErrorClass::Retry, message, "run `enginery rebuild`"));
        }
        if !has_logged {
            tracing::info!("waiting for the build");
            has_logged = true;
        }
        tokio::time::sleep(DELIVERY_POLL_INTERVAL).await;
    }
}

async fn load_engine(
    delivery: Delivery,
    config: &ReplicaConfig,
    state: &StateFolder,
) -> Result<LoadedEngine> {
    let report = delivery.report.adapted_to_this_host();
    let folder = state.engine(&report.engine);
    let launch = LaunchSettings::new(&report, config.defaults.clone(), config.tokenization.clone());
    let models = if config.names.is_empty() {
        None
    } else {
        Some(ModelList::for_engine(&config.names, &launch, Some(&report)))
    };
    match launch.placement.runtime.kind() {
        RuntimeKind::Embedded => {
            tokio::task::spawn_blocking(move || LoadedEngine::embedded(&folder, launch, models, None)).await?
        }
        RuntimeKind::Export => {
            let nodes =
                if config.nodes > 1 { Some(node_group_from_environment(config.nodes)?) } else { None };
            let server =
                proxy::start(&folder, &launch, config.tool.as_ref(), &state.device_leases(), nodes).await?;
            let chats = VendorChatChecker::load(&folder, &launch)?;
            // The build could not start a server that spans nodes, so that part of the gate runs here.
            if let Some(probes) = delivery.choices {
                let server = server.clone();
                let check = move || enginery_build::export::check_server(server, &folder, &report, &probes);
                tokio::task::spawn_blocking(check).await??;
                tracing::info!("the runtime's server has passed the gate's questions");
            }
            Ok(LoadedEngine::proxied(server, chats, models))
        }
    }
}

/// Reads the variables that LeaderWorkerSet gives its pods.
fn node_group_from_environment(count: usize) -> Result<NodeGroup> {
    let rank = env_var("LWS_WORKER_INDEX").and_then(|index| index.parse().ok());
    let leader = env_var("LWS_LEADER_ADDRESS");
    match (rank, leader) {
        (Some(rank), Some(leader)) => Ok(NodeGroup { count, rank, leader }),
        _ => Err(Error::new(
            ErrorClass::Denied,
            "the pod has no LWS_WORKER_INDEX or LWS_LEADER_ADDRESS",
            "install LeaderWorkerSet 0.6 or newer",
        )),
    }
}

/// Adds the route on which the daemon reads one line of JSON for each finished reply.
fn add_reply_stats_route(router: Router, stopping: CancellationToken) -> Router {
    let replies = ReplyStats::redirect_to_channel();
    let stream_lines = move || {
        let lines = stream::unfold(replies.subscribe(), async |mut receiver| {
            let reply = receiver.recv().await.ok()?;
            let line = format!("{}\n", serde_json::json!(reply));
            Some((Ok::<_, Infallible>(line), receiver))
        });
        std::future::ready(Body::from_stream(lines.take_until(stopping.clone().cancelled_owned())))
    };
    router.route(REPLY_STATS_ROUTE, get(stream_lines))
}

/// A dead pod's address may go to a pod of another model before the gateway has learned of that.
async fn refuse_other_groups(
    extract::State(group): extract::State<String>,
    request: Request,
    next: Next,
) -> Response {
    if request.headers().get(GROUP_HEADER).is_some_and(|intended| *intended != group) {
        return Rejection::new(StatusCode::MISDIRECTED_REQUEST, "this pod serves another release")
            .into_response();
    }
    next.run(request).await
}
