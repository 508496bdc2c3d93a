use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use enginery_artifact::{Artifacts, Journal, Launch};
use enginery_base::error::{Class, Error, Result};
use enginery_base::http::Rejection;
use enginery_base::secrets::variable;
use enginery_base::state::State as Folder;
use enginery_build::prebuilt::stored;
use enginery_server::wire::Models;
use enginery_server::{Loaded, Served, VendorChats, proxy};
use enginery_targets::tools::Nodes;
use futures_util::{StreamExt, stream};
use tokio_util::sync::CancellationToken;

use super::{FOR_GROUP, Post, SERVED};
use crate::kubernetes::delivery::{self, Delivery};

const PAUSE: Duration = Duration::from_secs(2);

/// Fetches, checks and loads the engine of a delivery. Its stream of replies ends with `stopping`.
pub async fn open(
    name: &str,
    post: &str,
    store: &Artifacts,
    state: &Folder,
    stopping: CancellationToken,
) -> Result<Loaded> {
    let post: Post = serde_json::from_str(post).map_err(|cause| {
        Error::usage(format!("{} cannot be read: {cause}", super::POST), "leave it to the daemon")
    })?;
    let delivery = await_delivery(store, name).await?;
    delivery.report.verdict.refusal().map_or(Ok(()), Err)?;
    for name in delivery.report.folders() {
        let pin = delivery.pin(name);
        tracing::info!("fetching the engine {pin}");
        Journal::keep(
            |journal| async move { stored::fetch(store, &pin, name, state, &journal).await },
            |_| async {},
        )
        .await?;
    }
    let report = delivery.report.for_this_host();
    let folder = state.engine(&report.engine);
    let launch = Launch::new(&report, post.defaults, post.tokenization);
    let models = (!post.names.is_empty()).then(|| Models::of(&post.names, &launch, Some(&report.created_at)));
    let mut loaded = if launch.placement.runtime.is_embedded() {
        tokio::task::spawn_blocking(move || Loaded::embedded(&folder, launch, models, None)).await??
    } else {
        let nodes = (post.nodes > 1).then(|| nodes(post.nodes)).transpose()?;
        let server = proxy::start(&folder, &launch, post.tool.as_ref(), &state.seats(), nodes).await?;
        let chats = VendorChats::load(&folder, &launch)?;
        if let Some(choices) = delivery.choices {
            let server = server.clone();
            tokio::task::spawn_blocking(move || {
                enginery_build::export::hold(server, &folder, &report, &choices)
            })
            .await??;
            tracing::info!("the runtime's server has passed the gate's questions");
        }
        Loaded::vendors(server, chats, models)
    };

    let replies = Served::listen();
    let served = move || {
        let lines = stream::unfold(replies.subscribe(), async |mut replies| {
            let line = format!("{}\n", serde_json::json!(replies.recv().await.ok()?));
            Some((Ok::<_, std::convert::Infallible>(line), replies))
        });
        std::future::ready(Body::from_stream(lines.take_until(stopping.clone().cancelled_owned())))
    };
    loaded.router =
        loaded.router.route(SERVED, get(served)).layer(middleware::from_fn_with_state(post.group, only_ours));
    Ok(loaded)
}

/// Without a daemon, pods start beside their build.
async fn await_delivery(store: &Artifacts, name: &str) -> Result<Delivery> {
    let mut told = false;
    loop {
        match Delivery::get(store, name).await? {
            Some((_, delivery)) => return Ok(delivery),
            None if name.starts_with(&delivery::of_digest("")) => {
                return Err(Error::new(
                    Class::Retry,
                    format!("the artifact store {} has no {name}", store.name),
                    "run `enginery rebuild`",
                ));
            }
            None if !std::mem::replace(&mut told, true) => tracing::info!("waiting for the build"),
            None => {}
        }
        tokio::time::sleep(PAUSE).await;
    }
}

fn nodes(count: usize) -> Result<Nodes> {
    let found =
        variable("LWS_WORKER_INDEX").and_then(|rank| rank.parse().ok()).zip(variable("LWS_LEADER_ADDRESS"));
    let (rank, leader) = found.ok_or_else(|| {
        Error::new(
            Class::Denied,
            "the pod has no LWS_WORKER_INDEX or LWS_LEADER_ADDRESS",
            "install LeaderWorkerSet 0.6 or newer",
        )
    })?;
    Ok(Nodes { count, rank, leader })
}

/// A dead pod's address may go to another model's before the gateway has heard of it.
async fn only_ours(State(group): State<String>, request: Request, next: Next) -> Response {
    match request.headers().get(FOR_GROUP).is_some_and(|meant| *meant != group) {
        true => {
            Rejection::new(StatusCode::MISDIRECTED_REQUEST, "this pod serves another release").into_response()
        }
        false => next.run(request).await,
    }
}
