//! Carries the requests of `hf-hub` to the Hub through our own client.
//!
//! Left to itself, `hf-hub` 1.0 reads replies of any size, does not wait for as long as a rate limit asks, and sends the
//! token to whichever host the link to the next page names. It has no hook for requests or replies. So its endpoint is
//! a relay on loopback that lasts for one call, and it holds the relay's random key in place of the user's token.

use std::net::Ipv4Addr;
use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, LINK};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::{Json, Router};
use enginery_artifact::Journal;
use enginery_base::error::{Error, ErrorClass, Result, root_cause};
use enginery_base::http;
use enginery_base::secrets::Secret;
use hf_hub::HFClient;
use reqwest::Url;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::client::{Client, RequestError};
use crate::reply::{MAX_JSON_BYTES, header_text, read_body};

/// A running relay. It stops listening when it is dropped.
pub struct Relay {
    hf_client: HFClient,
    failures: mpsc::UnboundedReceiver<RequestError>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

/// Turns the body of a successful reply of the Hub into what `hf-hub` gets, or refuses it. The body has been cut at
/// [`MAX_JSON_BYTES`].
pub type ReplyFilter = Box<dyn Fn(&[u8]) -> Result<Value> + Send + Sync>;

/// What the relay's handlers share.
struct Forwarder {
    client: Client,
    repo: String,
    journal: Journal,
    filter: ReplyFilter,
    /// The relay's own address.
    relay_url: String,
    key: Secret,
    failures: mpsc::UnboundedSender<RequestError>,
}

impl Relay {
    /// `repo` names the repository in errors.
    pub async fn start(client: &Client, repo: &str, journal: &Journal, filter: ReplyFilter) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(cannot_listen)?;
        let relay_url = format!("http://{}", listener.local_addr().map_err(cannot_listen)?);
        let key = Secret::new("the relay's key", &format!("{:032x}", rand::random::<u128>()))?;
        let hf_client = build_hf_client(&relay_url, &key)?;
        let (failure_sender, failures) = mpsc::unbounded_channel();
        let forwarder = Arc::new(Forwarder {
            client: client.clone(),
            repo: repo.into(),
            journal: journal.clone(),
            filter,
            relay_url,
            key,
            failures: failure_sender,
        });
        let router = Router::new()
            .fallback(handle_request)
            // Only `hf-hub` has the key, and its commits hold whole files.
            .layer(DefaultBodyLimit::disable())
            .layer(middleware::from_fn_with_state(forwarder.clone(), require_key))
            .with_state(forwarder);
        let server = tokio::spawn(axum::serve(listener, router).into_future());
        Ok(Self { hf_client, failures, _server: AbortOnDropHandle::new(server) })
    }

    /// A client of `hf-hub` whose requests come to this relay.
    pub fn hf_client(&self) -> HFClient {
        self.hf_client.clone()
    }

    /// Awaits a call of [`Self::hf_client`]. The first request that fails ends the call, with our client's error.
    pub async fn run<T>(mut self, call: impl Future<Output = T>) -> Result<T, RequestError> {
        let outcome = tokio::select! {
            Some(failure) = self.failures.recv() => return Err(failure),
            outcome = call => outcome,
        };
        // The call may have ended because of a failure that came at the same moment.
        match self.failures.try_recv() {
            Ok(failure) => Err(failure),
            Err(_) => Ok(outcome),
        }
    }
}

fn cannot_listen(cause: std::io::Error) -> Error {
    let message = format!("no port can be opened on 127.0.0.1 for requests to the Hub: {cause}");
    Error::new(ErrorClass::Unreachable, message, "check the loopback interface, and the limit on open files")
}

fn build_hf_client(relay_url: &str, key: &Secret) -> Result<HFClient> {
    let builder = HFClient::builder()
        .endpoint(relay_url)
        .token(key.expose())
        .client(http::client(|builder| http::without_tls(builder).no_proxy())?)
        // Our client has repeated a request before the relay reports its failure.
        .retry_max_attempts(0);
    builder.build().map_err(|cause| {
        let message = format!("no HTTP client can be set up: {}", root_cause(&cause));
        Error::stall(message, "install the system's CA certificates, and check the proxy variables")
    })
}

/// Keeps the machine's other users, who can reach the port too, from acting with the user's token.
async fn require_key(State(forwarder): State<Arc<Forwarder>>, request: Request, next: Next) -> Response {
    let authorization = header_text(request.headers(), AUTHORIZATION.as_str()).unwrap_or_default();
    if !forwarder.key.matches(authorization.trim_start_matches("Bearer ")) {
        return StatusCode::UNAUTHORIZED.into_response();
    }
    next.run(request).await
}

async fn handle_request(
    State(forwarder): State<Arc<Forwarder>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: String,
) -> Response {
    match forwarder.forward(method, &uri, &headers, body).await {
        Ok(response) => response,
        Err(failure) => {
            // Nobody receives the failure if the call has been cancelled.
            let _ = forwarder.failures.send(failure);
            StatusCode::BAD_GATEWAY.into_response()
        }
    }
}

impl Forwarder {
    /// The calls that we make of `hf-hub` send only GET and POST.
    async fn forward(
        &self,
        method: Method,
        uri: &Uri,
        headers: &HeaderMap,
        body: String,
    ) -> Result<Response, RequestError> {
        let Self { client, repo, journal, .. } = self;
        let url = client.encoded_url(uri.path(), uri.query());
        let reply = if method == Method::GET {
            client.get(&url, None, repo, journal).await?
        } else {
            let content_type = header_text(headers, CONTENT_TYPE.as_str()).unwrap_or("application/json");
            client.post(&url, content_type, body, repo, journal).await?
        };
        let next_page = header_text(reply.headers(), LINK.as_str())
            .and_then(|links| next_page_query(reply.url(), links))
            .map(|query| (LINK, format!("<{}{}?{query}>; rel=\"next\"", self.relay_url, uri.path())));
        let reply_body = read_body(reply, MAX_JSON_BYTES).await?;
        let filtered_body = (self.filter)(&reply_body)?;
        Ok((AppendHeaders(next_page), Json(filtered_body)).into_response())
    }
}

/// Reads a `Link` header. A mirror passes on links that name huggingface.co, so only the link's query is used.
fn next_page_query(page_url: &Url, links: &str) -> Option<String> {
    let next_link = links.split(',').find(|link| link.contains("rel=\"next\""))?;
    let (_, after_bracket) = next_link.split_once('<')?;
    let (target, _) = after_bracket.split_once('>')?;
    let target = page_url.join(target).ok()?;
    target.query().map(String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_request_without_the_key_is_not_forwarded() {
        let hub_socket = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        hub_socket.set_nonblocking(true).unwrap();
        let endpoint = format!("http://{}", hub_socket.local_addr().unwrap()).parse().unwrap();
        let client = Client::new(endpoint, None, "no-login".into()).unwrap();
        let filter = Box::new(|_: &[u8]| Ok(Value::Null));
        let journal = Journal::run(async |journal| journal, async |_events| ()).await;
        let relay = Relay::start(&client, "acme/tiny", &journal, filter).await.unwrap();

        let other_client = http::client(|builder| http::without_tls(builder).no_proxy()).unwrap();
        let url = format!("{}/api/models/acme/tiny", relay.hf_client().endpoint());
        for request in [other_client.get(&url), other_client.get(&url).bearer_auth("another key")] {
            assert_eq!(request.send().await.unwrap().status(), StatusCode::UNAUTHORIZED);
        }
        assert!(hub_socket.accept().is_err());
    }
}
