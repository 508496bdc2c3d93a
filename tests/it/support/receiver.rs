//! A stand-in on loopback for whoever takes the daemon's webhooks and commit statuses.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Redirect};
use tokio_util::task::AbortOnDropHandle;

use super::web::RUNTIME;
use super::{Value, until};

pub struct Receiver {
    pub url: String,
    /// The status that it answers with, and what it has taken.
    shared: Arc<Mutex<(u16, Vec<Received>)>>,
    _server: AbortOnDropHandle<()>,
}

#[derive(Debug, Clone)]
pub struct Received {
    pub path: String,
    pub headers: BTreeMap<String, String>,
    pub raw: String,
    pub body: Value,
}

impl Receiver {
    pub fn new() -> Self {
        let shared = Arc::new(Mutex::new((200, Vec::new())));
        let listener = RUNTIME.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let (url, own) = (format!("http://{}", listener.local_addr().unwrap()), shared.clone());
        let router = Router::new().fallback(async move |uri: Uri, headers: HeaderMap, raw: String| {
            if let Some(rest) = uri.path().strip_prefix("/renamed") {
                return Redirect::temporary(rest).into_response();
            }
            let (status, taken) = &mut *own.lock().unwrap();
            let headers = headers
                .iter()
                .map(|(name, value)| (name.to_string(), value.to_str().unwrap().into()))
                .collect();
            let body = serde_json::from_str(&raw).unwrap_or_default();
            taken.extend((*status == 200).then(|| Received { path: uri.path().into(), headers, raw, body }));
            StatusCode::from_u16(*status).unwrap().into_response()
        });
        let server = RUNTIME.spawn(async { axum::serve(listener, router).await.unwrap() });
        Self { url, shared, _server: AbortOnDropHandle::new(server) }
    }

    pub fn answer_with(&self, status: u16) {
        self.shared.lock().unwrap().0 = status;
    }

    /// Waits until it has taken this many requests whose path ends so, and returns all such.
    #[track_caller]
    pub fn takes(&self, count: usize, ending: &str) -> Vec<Received> {
        let taken = || {
            self.shared
                .lock()
                .unwrap()
                .1
                .iter()
                .filter(|one| one.path.ends_with(ending))
                .cloned()
                .collect::<Vec<_>>()
        };
        until(taken, |taken| taken.len() >= count)
    }
}
