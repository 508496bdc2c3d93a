//! `/hooks`: the routes for webhooks from git hosts and the Hub.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use axum::routing::post;
use axum::{Json, Router};
use enginery_base::error::Error;
use enginery_base::http::Rejection;
use enginery_base::secrets::Secret;
use enginery_controller::reconcile::Daemon;
use enginery_controller::store::HubPush;
use enginery_controller::webhooks::{self, SENDERS, WebhookSender};
use schemars::JsonSchema;
use serde::Serialize;

/// The answer to a webhook.
#[derive(Serialize, JsonSchema)]
pub struct WebhookReceipt {
    /// Whether the same delivery has come before, in which case it has no effect.
    repeat: bool,
    /// What the daemon does about it.
    detail: String,
}

/// One route for one kind of sender.
#[derive(Clone)]
struct Endpoint {
    name: &'static str,
    sender: WebhookSender,
    secret: Option<Secret>,
}

pub fn router(secret: Option<Secret>) -> Router<Arc<Daemon>> {
    let mut router = Router::new();
    for (name, sender) in SENDERS {
        let endpoint = Endpoint { name, sender, secret: secret.clone() };
        let handler = async move |State(daemon): State<Arc<Daemon>>, headers: HeaderMap, body: Body| {
            let response = receive(&daemon, endpoint, &headers, body).await.into_response();
            daemon.metrics.count_delivery(name, response.status());
            response
        };
        router = router.route(&format!("/hooks/{name}"), post(handler));
    }
    router
}

async fn receive(
    daemon: &Arc<Daemon>,
    endpoint: Endpoint,
    headers: &HeaderMap,
    body: Body,
) -> Result<Json<WebhookReceipt>, Rejection> {
    let Some(delivery) = webhooks::read_delivery(endpoint.sender, endpoint.secret, headers, body).await?
    else {
        return Ok(Json(WebhookReceipt { repeat: false, detail: "this event changes no job".into() }));
    };
    // This runs in a task of its own, so that a sender that hangs up cannot leave a record without its effect.
    let daemon = daemon.clone();
    let task = tokio::spawn(async move {
        record_and_apply(&daemon, endpoint.name, &delivery.id, delivery.hub_push).await
    });
    match task.await.map_err(Error::from)? {
        Ok(receipt) => Ok(Json(receipt)),
        Err(error) => Err(Rejection::from(error).with_status(StatusCode::SERVICE_UNAVAILABLE)),
    }
}

/// `push` is given for a commit on the Hub, and `None` for one in the repository of the specs.
///
/// A crash between the record and its effect loses nothing: a restart reads the source, and makes the checks of the Hub
/// that are recorded as due.
async fn record_and_apply(
    daemon: &Daemon,
    sender: &str,
    delivery_id: &str,
    push: Option<HubPush>,
) -> Result<WebhookReceipt, Error> {
    let recorded = daemon.store.record_delivery(sender, delivery_id, push.as_ref()).await;
    if recorded.is_err() {
        // The disk may be full, and the sender will try again.
        daemon.state.update_ballast();
    }
    let Some(following_jobs) = recorded? else {
        return Ok(WebhookReceipt { repeat: true, detail: "nothing is done again".into() });
    };
    let detail = if push.is_some() {
        daemon.upstream_wake.notify_one();
        format!("jobs that follow this revision: {following_jobs}")
    } else {
        daemon.source.request_reading();
        "the source is read again".into()
    };
    Ok(WebhookReceipt { repeat: false, detail })
}
