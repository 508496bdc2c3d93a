//! `/hooks`: the routes for webhooks from git hosts and the Hub.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use enginery_base::error::Error;
use enginery_base::http::Rejection;
use enginery_base::secrets::Secret;
use enginery_controller::reconcile::Daemon;
use enginery_controller::store::Push;
use enginery_controller::webhooks::{SENDERS, Sender, read};
use schemars::JsonSchema;
use serde::Serialize;

#[derive(Serialize, JsonSchema)]
pub struct Receipt {
    /// The delivery has come before, and has no effect.
    repeat: bool,
    /// What the daemon does about it.
    detail: String,
}

pub fn router(secret: Option<Secret>) -> Router<Arc<Daemon>> {
    SENDERS.into_iter().fold(Router::new(), |router, (name, sender)| {
        let secret = secret.clone();
        let answer =
            async move |State(daemon): State<Arc<Daemon>>, headers: HeaderMap, body: Body| -> Response {
                let response = receive(&daemon, (name, sender), secret, &headers, body).await.into_response();
                daemon.metrics.delivery(name, response.status());
                response
            };
        router.route(&format!("/hooks/{name}"), post(answer))
    })
}

async fn receive(
    daemon: &Arc<Daemon>,
    (name, sender): (&str, Sender),
    secret: Option<Secret>,
    headers: &HeaderMap,
    body: Body,
) -> Result<Json<Receipt>, Rejection> {
    let Some((id, push)) = read(sender, secret, headers, body).await? else {
        return Ok(Json(Receipt { repeat: false, detail: "this event changes no job".into() }));
    };
    // In a task of its own: a sender that hangs up must not leave a record without its effect.
    let (daemon, name) = (daemon.clone(), name.to_owned());
    let receipt =
        tokio::spawn(async move { act(&daemon, &name, &id, push).await }).await.map_err(Error::from)?;
    receipt.map(Json).map_err(|error| Rejection::from(error).status(StatusCode::SERVICE_UNAVAILABLE))
}

/// A restart reads the source and takes up the looks, so nothing that was recorded is lost.
async fn act(daemon: &Daemon, sender: &str, id: &str, push: Option<Push>) -> Result<Receipt, Error> {
    let recorded = daemon.store.deliver(sender, id, push.as_ref()).await;
    let recorded = recorded.inspect_err(|_| daemon.state.trim_ballast())?;
    let detail = match recorded {
        None => "nothing is done again".into(),
        Some(jobs) if push.is_some() => {
            daemon.upstream.notify_one();
            format!("jobs that follow this revision: {jobs}")
        }
        Some(_) => {
            daemon.reading.look_again();
            "the source is read again".into()
        }
    };
    Ok(Receipt { repeat: recorded.is_none(), detail })
}
