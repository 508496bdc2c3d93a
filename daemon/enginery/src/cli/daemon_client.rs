//! The CLI's side of the daemon's API.

use std::time::Duration;

use enginery_base::error::{Error, ErrorClass, Result, root_cause};
use enginery_base::http;
use enginery_base::secrets::{ADMIN_KEY, API_KEY, Secret, env_var};
use enginery_executor::supervisor::Replica;
use enginery_server::wire::Health;
use reqwest::{Method, RequestBuilder, Response, Url};
use serde::de::DeserializeOwned;

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:8642";
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Reads the error in a reply, if it has one. The errors of another runtime's server have a `message` as ours do, but
/// no `hint`.
pub fn error_in_reply(reply: &serde_json::Value) -> Option<Error> {
    let error = &reply["error"];
    Some(Error::stall(error["message"].as_str()?, error["hint"].as_str().unwrap_or_default()))
}

/// Takes a URL, or a host with its port.
fn parse_address(address: &str) -> Result<Url> {
    // OpenAI's clients are given the same address with `/v1` at its end, so users may pass that too.
    let address = address.trim_end_matches('/').trim_end_matches("/v1");
    let url = if address.contains("://") { address.to_owned() } else { format!("http://{address}") };
    http::parse_http_url(&url).map_err(|_| {
        Error::usage("the daemon's address is not a URL", format!("write it as http://{DEFAULT_ADDRESS}"))
    })
}

/// A client for a daemon, or for a replica that this command has started.
pub struct DaemonClient {
    client: reqwest::Client,
    url: Url,
    key: Option<Secret>,
}

impl DaemonClient {
    /// Without a `url`, the address comes from ENGINERY_URL, or is the default one.
    pub fn new(url: Option<&str>) -> Result<Self> {
        let address = match url {
            Some(url) => url.to_owned(),
            None => env_var("ENGINERY_URL").unwrap_or_else(|| DEFAULT_ADDRESS.into()),
        };
        let url = parse_address(&address)?;
        let is_loopback = matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
        let client = http::client(|mut builder| {
            if url.scheme() == "http" {
                builder = http::without_tls(builder);
            }
            if is_loopback {
                builder = builder.no_proxy();
            }
            builder.connect_timeout(CONNECT_TIMEOUT)
        })?;
        Ok(Self {
            client,
            url,
            key: Secret::from_environment(ADMIN_KEY)?.or(Secret::from_environment(API_KEY)?),
        })
    }

    pub fn for_replica(replica: &Replica) -> Self {
        Self { client: replica.client.clone(), url: replica.url.parse().expect("it is valid"), key: None }
    }

    pub fn address(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    /// Begins a request with the key. Each part of `path` is escaped, so it can be any name.
    pub fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.url.clone();
        url.path_segments_mut().expect("HTTP URLs have a path").pop_if_empty().extend(path);
        let request = self.client.request(method, url);
        match &self.key {
            Some(key) => request.bearer_auth(key.expose()),
            None => request,
        }
    }

    /// Whether an Enginery daemon answers at the address. No key is sent, since it may be some other server.
    pub async fn is_daemon(&self) -> Result<bool> {
        let keyless = Self { client: self.client.clone(), url: self.url.clone(), key: None };
        let reply = keyless.request(Method::GET, &["healthz"]).timeout(REPLY_TIMEOUT).send().await;
        let body = reply.map_err(|cause| self.unreachable_error(cause))?.json::<serde_json::Value>().await;
        Ok(body.is_ok_and(|body| body == serde_json::json!(Health::OK)))
    }

    /// Begins a request under `/api/v1`.
    pub fn api_request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        self.request(method, &[&["api", "v1"], path].concat())
    }

    /// Begins a request under `/api/v1/jobs`.
    pub fn jobs_request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        self.api_request(method, &[&["jobs"], path].concat())
    }

    /// Sends a request. A status other than success becomes the error that the reply has.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let reply = request.send().await.map_err(|cause| self.unreachable_error(cause))?;
        let status = reply.status();
        if status.is_success() {
            return Ok(reply);
        }
        Err(error_in_reply(&reply.json().await.unwrap_or_default())
            .unwrap_or_else(|| self.unexpected_reply_error(&status)))
    }

    /// Sends a request, and parses its reply.
    pub async fn fetch_json<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        self.fetch_json_without_timeout(request.timeout(REPLY_TIMEOUT)).await
    }

    /// Sends a request and parses its reply without a time-out. This is for requests that last as long as an engine
    /// takes to load or to be read.
    pub async fn fetch_json_without_timeout<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
    ) -> Result<T> {
        let body = self.send(request).await?.bytes().await.map_err(|cause| self.unreachable_error(cause))?;
        serde_json::from_slice(&body).map_err(|cause| self.unexpected_reply_error(&cause))
    }

    pub fn unreachable_error(&self, cause: reqwest::Error) -> Error {
        let cause = root_cause(&cause.without_url());
        let hint = if cause.contains("certificate") {
            "if your own authority signed the daemon's certificate, name its file in SSL_CERT_FILE"
        } else {
            "start one with `enginery run`, or name its address with --url or ENGINERY_URL; it starts with https:// only if the daemon has TLS"
        };
        Error::new(ErrorClass::Unreachable, format!("no daemon answers at {}: {cause}", self.address()), hint)
    }

    fn unexpected_reply_error(&self, cause: &dyn std::fmt::Display) -> Error {
        let message = format!("{} does not answer as an Enginery daemon does: {cause}", self.address());
        Error::new(ErrorClass::Unreachable, message, "check --url or ENGINERY_URL")
    }
}
