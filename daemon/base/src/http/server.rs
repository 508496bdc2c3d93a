//! Runs a server until it is told to stop, and answers requests that match no route.

use std::time::Duration;

use axum::Router;
use axum::http::{Method, StatusCode, Uri};
use axum::serve::Listener;

use super::connections::{HEADER_TIMEOUT, serve_connections};
use super::rejection::Rejection;
use crate::signals::ShutdownSignals;

/// Serves until a signal comes. Requests in flight then have until `drain_timeout`, or a second signal, to finish.
pub async fn serve(
    listener: impl Listener,
    router: Router,
    signals: &ShutdownSignals,
    drain_timeout: Duration,
) {
    let server = serve_connections(listener, router, &signals.drain, HEADER_TIMEOUT);
    let drain_deadline = async {
        signals.drain.cancelled().await;
        // The time-out and a second signal both end the wait, so it does not matter which came.
        let _ = tokio::time::timeout(drain_timeout, signals.force_stop.cancelled()).await;
    };
    tokio::select! {
        () = server => {}
        () = drain_deadline => tracing::warn!("requests were still under way, and are cut off"),
    }
}

/// Makes unknown routes and wrong methods answer with the same form of error as everything else.
pub fn with_fallbacks(router: Router) -> Router {
    router.fallback(unknown_route).method_not_allowed_fallback(wrong_method)
}

async fn unknown_route(method: Method, uri: Uri) -> Rejection {
    let hint = match uri.path() {
        "/chat/completions" | "/completions" | "/responses" | "/models" => "the base URL must end in /v1",
        "/api/pull" | "/api/create" | "/api/copy" | "/api/delete" | "/api/push" => {
            "the daemon's specs decide which models it has; add one, or remove one"
        }
        "/api/v1/jobs" => "this is `enginery serve`, which has no jobs; `enginery run` starts a daemon",
        _ => "`enginery schema openapi` lists the routes",
    };
    Rejection::new(StatusCode::NOT_FOUND, format!("there is no route {method} {}", uri.path())).hint(hint)
}

async fn wrong_method(method: Method, uri: Uri) -> Rejection {
    Rejection::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
        .hint("the header `Allow` names the method")
}
