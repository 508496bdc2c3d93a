//! The CLI's side of the daemon's API.

use std::time::Duration;

use enginery_base::error::{Class, Error, Result, root_cause};
use enginery_base::http;
use enginery_base::secrets::{ADMIN_KEY, API_KEY, Secret, variable};
use enginery_executor::supervisor::Replica;
use enginery_server::wire::Health;
use reqwest::{Method, RequestBuilder, Response, Url};
use serde::de::DeserializeOwned;

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:8642";
const ANSWER_TIME: Duration = Duration::from_secs(30);

/// The error in a reply. Another runtime's server shares only its `message` with ours.
pub fn refusal(reply: &serde_json::Value) -> Option<Error> {
    let error = &reply["error"];
    Some(Error::stall(error["message"].as_str()?, error["hint"].as_str().unwrap_or_default()))
}

pub struct Remote {
    client: reqwest::Client,
    url: Url,
    key: Option<Secret>,
}

impl Remote {
    pub fn new(url: Option<&str>) -> Result<Self> {
        let url = url
            .map(String::from)
            .or_else(|| variable("ENGINERY_URL"))
            .unwrap_or_else(|| DEFAULT_ADDRESS.into());
        // OpenAI's clients are given the same address with this ending.
        let url = url.trim_end_matches('/').trim_end_matches("/v1").to_owned();
        let url = http::web_url(&if url.contains("://") { url } else { format!("http://{url}") }).map_err(
            |_| {
                Error::usage(
                    "the daemon's address is not a URL",
                    format!("write it as http://{DEFAULT_ADDRESS}"),
                )
            },
        )?;
        let local = matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
        let client = http::client(|builder| {
            let builder = if url.scheme() == "http" { http::without_tls(builder) } else { builder };
            (if local { builder.no_proxy() } else { builder }).connect_timeout(Duration::from_secs(10))
        })?;
        Ok(Self {
            client,
            url,
            key: Secret::from_environment(ADMIN_KEY)?.or(Secret::from_environment(API_KEY)?),
        })
    }

    pub fn of_replica(replica: &Replica) -> Self {
        Self { client: replica.client.clone(), url: replica.url.parse().expect("it is valid"), key: None }
    }

    pub fn address(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    pub fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.url.clone();
        url.path_segments_mut().expect("HTTP URLs have a path").pop_if_empty().extend(path);
        let request = self.client.request(method, url);
        match &self.key {
            Some(key) => request.bearer_auth(key.expose()),
            None => request,
        }
    }

    /// Asks without a key.
    pub async fn is_daemon(&self) -> Result<bool> {
        let keyless = Self { client: self.client.clone(), url: self.url.clone(), key: None };
        let reply = keyless.request(Method::GET, &["healthz"]).timeout(ANSWER_TIME).send().await;
        let body = reply.map_err(|cause| self.unreachable(cause))?.json::<serde_json::Value>().await;
        Ok(body.is_ok_and(|body| body == serde_json::json!(Health::OK)))
    }

    /// A request under `/api/v1`.
    pub fn api(&self, method: Method, path: &[&str]) -> RequestBuilder {
        self.request(method, &[&["api", "v1"], path].concat())
    }

    pub fn jobs(&self, method: Method, path: &[&str]) -> RequestBuilder {
        self.api(method, &[&["jobs"], path].concat())
    }

    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let reply = request.send().await.map_err(|cause| self.unreachable(cause))?;
        let status = reply.status();
        if status.is_success() {
            return Ok(reply);
        }
        Err(reply.json().await.ok().as_ref().and_then(refusal).unwrap_or_else(|| self.stranger(&status)))
    }

    pub async fn ask<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        self.ask_at_length(request.timeout(ANSWER_TIME)).await
    }

    /// For what takes as long as an engine takes to load or to be read.
    pub async fn ask_at_length<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let body = self.send(request).await?.bytes().await.map_err(|cause| self.unreachable(cause))?;
        serde_json::from_slice(&body).map_err(|cause| self.stranger(&cause))
    }

    pub fn unreachable(&self, cause: reqwest::Error) -> Error {
        let cause = root_cause(&cause.without_url());
        let hint = match cause.contains("certificate") {
            true => "if your own authority signed the daemon's certificate, name its file in SSL_CERT_FILE",
            false => {
                "start one with `enginery run`, or name its address with --url or ENGINERY_URL; it starts with https:// only if the daemon has TLS"
            }
        };
        Error::new(Class::Unreachable, format!("no daemon answers at {}: {cause}", self.address()), hint)
    }

    fn stranger(&self, cause: &dyn std::fmt::Display) -> Error {
        let message = format!("{} does not answer as an Enginery daemon does: {cause}", self.address());
        Error::new(Class::Unreachable, message, "check --url or ENGINERY_URL")
    }
}
