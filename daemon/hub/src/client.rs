//! Sends one request to the Hub: adds the token, follows redirects, retries, and explains a refusal.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use enginery_artifact::Journal;
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::http;
use enginery_base::secrets::{Secret, env_var};
use enginery_spec::DATASET_PREFIX;
use reqwest::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_TYPE, RANGE};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use tokio::sync::OnceCell;

use crate::errors::write_denied;
use crate::reply::{describe_network_error, header_text, requested_delay};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const MAX_REDIRECTS: usize = 10;
pub const MAX_ATTEMPTS: u32 = 3;
const MAX_RATE_LIMITED_ATTEMPTS: u32 = 5;
/// Unless the Hub names a delay, this one is doubled for each failed attempt.
const BASE_RETRY_DELAY: Duration = Duration::from_millis(250);
/// The Hub's quotas renew every five minutes, so a request fails at once if the Hub asks for a longer delay than this.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(330);
const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const VALID_IDLE_SECONDS: RangeInclusive<f64> = 0.1..=86_400.0;
/// Uploads need a long read timeout, because no byte comes back while a part is sent.
pub const UPLOAD_READ_TIMEOUT: Duration = Duration::from_secs(3600);

/// The HTTP client for the Hub. Its methods take `repo` to name the repository in their errors.
#[derive(Clone)]
pub struct Client {
    endpoint: Url,
    /// How long a connection may be silent.
    idle_timeout: Duration,
    download_client: reqwest::Client,
    /// The client for uploads is made on first use, since most processes upload nothing.
    upload_client: Arc<OnceCell<reqwest::Client>>,
    /// The value of `HF_TOKEN`, which takes precedence over a login.
    environment_token: Option<Secret>,
    /// The file that `hf auth login` writes. Its token expires, so it is read for each request.
    login_token_file: PathBuf,
}

pub enum RequestError {
    /// The revision or the file does not exist.
    NotFound,
    Other(Error),
}

impl From<Error> for RequestError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// A failed attempt that may be repeated.
struct TransientFailure {
    message: String,
    hint: &'static str,
    max_attempts: u32,
    requested_delay: Option<Duration>,
}

impl TransientFailure {
    fn outage(message: String, requested_delay: Option<Duration>) -> Self {
        let hint = "check the network and HF_ENDPOINT; with HF_HUB_OFFLINE=1, only the cache is used";
        Self { message, hint, max_attempts: MAX_ATTEMPTS, requested_delay }
    }

    /// Returns `None` for a status that another attempt would not change.
    fn from_reply(reply: &Response) -> Option<Self> {
        let status = reply.status();
        let requested_delay = requested_delay(status, reply.headers());
        if status == StatusCode::TOO_MANY_REQUESTS {
            return Some(Self {
                message: "the Hub limits our rate (429)".into(),
                hint: "try again later; with HF_TOKEN the quota is larger",
                max_attempts: MAX_RATE_LIMITED_ATTEMPTS,
                requested_delay,
            });
        }
        if status.is_server_error() || status == StatusCode::REQUEST_TIMEOUT {
            return Some(Self::outage(format!("the Hub answered {status}"), requested_delay));
        }
        None
    }
}

impl Client {
    pub fn new(endpoint: Url, environment_token: Option<Secret>, login_token_file: PathBuf) -> Result<Self> {
        let idle_timeout = idle_timeout_from_environment()?;
        Ok(Self {
            endpoint,
            idle_timeout,
            download_client: build_http_client(idle_timeout, idle_timeout)?,
            upload_client: Arc::default(),
            environment_token,
            login_token_file,
        })
    }

    pub fn token(&self) -> Option<Secret> {
        match &self.environment_token {
            Some(token) => Some(token.clone()),
            None => Secret::from_file("token", &self.login_token_file).ok(),
        }
    }

    pub fn idle_timeout(&self) -> Duration {
        self.idle_timeout
    }

    /// The Hub's address for messages, without any password that `HF_ENDPOINT` holds.
    pub fn endpoint(&self) -> String {
        self.endpoint.origin().ascii_serialization() + self.endpoint.path().trim_end_matches('/')
    }

    /// Appends segments to the endpoint's path. Each is percent-encoded, slashes included.
    pub fn url<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("HTTP URLs have a path").pop_if_empty().extend(segments);
        url
    }

    /// Appends a path that is percent-encoded already to the endpoint's path.
    pub fn encoded_url(&self, path: &str, query: Option<&str>) -> Url {
        let mut url = self.endpoint.clone();
        url.set_path(&format!("{}{path}", self.endpoint.path().trim_end_matches('/')));
        url.set_query(query);
        url
    }

    /// The URL of an API route of a repository, such as `/api/models/OWNER/NAME/tree/main`.
    pub fn api_url(&self, repo: &str, route: &str, revision: &str) -> Url {
        let mut segments = vec!["api"];
        // The id of a dataset already starts with its kind.
        if !repo.starts_with(DATASET_PREFIX) {
            segments.push("models");
        }
        segments.extend(repo.split('/'));
        segments.extend([route, revision]);
        self.url(segments)
    }

    /// The URL from which a file is downloaded.
    pub fn file_url(&self, repo: &str, revision: &str, name: &str) -> Url {
        self.url(repo.split('/').chain(["resolve", revision]).chain(name.split('/')))
    }

    /// Returns only a successful reply. `byte_range` is written as in a `Range` header, such as `0-99` or `100-`.
    pub async fn get(
        &self,
        url: &Url,
        byte_range: Option<&str>,
        repo: &str,
        journal: &Journal,
    ) -> Result<Response, RequestError> {
        self.with_retries(|| self.get_following_redirects(url, byte_range), repo, journal).await
    }

    pub async fn post(
        &self,
        url: &Url,
        content_type: &str,
        body: String,
        repo: &str,
        journal: &Journal,
    ) -> Result<Response> {
        let add_body = |request: RequestBuilder| {
            request.header(CONTENT_TYPE, content_type).header(ACCEPT, content_type).body(body.clone())
        };
        self.write(Method::POST, url, &add_body, repo, journal).await
    }

    /// Sends a request that writes to the Hub. `add_body` is called for each attempt, since an attempt uses up its body.
    pub async fn write(
        &self,
        method: Method,
        url: &Url,
        add_body: &(dyn Fn(RequestBuilder) -> RequestBuilder + Sync),
        repo: &str,
        journal: &Journal,
    ) -> Result<Response> {
        let build_client = async || build_http_client(self.idle_timeout, UPLOAD_READ_TIMEOUT);
        let upload_client = self.upload_client.get_or_try_init(build_client).await?;
        let attempt = || {
            let request = upload_client.request(method.clone(), url.clone());
            let request = add_body(self.authorize(request, url));
            async { request.send().await.map_err(describe_network_error) }
        };
        self.with_retries(attempt, repo, journal).await.map_err(|error| error.for_write(repo))
    }

    /// Adds the token to a request for the Hub itself. Large files are stored on other hosts, which must not see it.
    fn authorize(&self, request: RequestBuilder, url: &Url) -> RequestBuilder {
        if url.origin() == self.endpoint.origin()
            && let Some(token) = self.token()
        {
            return request.bearer_auth(token.expose());
        }
        request
    }

    /// Repeats `attempt` while it fails for a transient cause. An attempt that gets no reply returns the reason as its
    /// error.
    async fn with_retries<Attempt: Future<Output = Result<Response, String>>>(
        &self,
        attempt: impl Fn() -> Attempt,
        repo: &str,
        journal: &Journal,
    ) -> Result<Response, RequestError> {
        let mut attempts = 0;
        loop {
            attempts += 1;
            let failure = match attempt().await {
                Ok(reply) if reply.status().is_success() => return Ok(reply),
                Ok(reply) => match TransientFailure::from_reply(&reply) {
                    Some(failure) => failure,
                    None => return Err(self.explain_refusal(&reply, repo)),
                },
                Err(cause) => {
                    TransientFailure::outage(format!("{} cannot be reached: {cause}", self.endpoint()), None)
                }
            };
            let backoff = BASE_RETRY_DELAY * 2_u32.pow(attempts);
            let delay = failure.requested_delay.unwrap_or(backoff);
            if attempts >= failure.max_attempts || delay > MAX_RETRY_DELAY {
                return Err(RequestError::Other(Error::new(
                    ErrorClass::Unreachable,
                    failure.message,
                    failure.hint,
                )));
            }
            journal.log(format!(
                "{}; trying again in {}",
                failure.message,
                humantime::format_duration(delay)
            ));
            tokio::time::sleep(delay).await;
        }
    }

    /// Follows redirects by hand, so that [`Self::authorize`] decides for each host whether it gets the token.
    async fn get_following_redirects(&self, url: &Url, byte_range: Option<&str>) -> Result<Response, String> {
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.download_client.get(url.clone()).header(ACCEPT_ENCODING, "identity");
            if let Some(byte_range) = byte_range {
                request = request.header(RANGE, format!("bytes={byte_range}"));
            }
            let reply = self.authorize(request, &url).send().await.map_err(describe_network_error)?;
            if reply.status().is_redirection()
                && let Some(location) = header_text(reply.headers(), "location")
            {
                url = url.join(location).map_err(|_| "it redirects to a malformed address")?;
            } else {
                return Ok(reply);
            }
        }
        Err(format!("it redirects more than {MAX_REDIRECTS} times"))
    }

    fn explain_refusal(&self, reply: &Response, repo: &str) -> RequestError {
        let status = reply.status();
        // The error code is looked at first: without a token, missing and private repositories both give 401.
        let error = match (header_text(reply.headers(), "x-error-code"), status) {
            (Some("GatedRepo"), _) => self.gated_repo_error(repo),
            (Some("RepoNotFound"), _) => self.missing_repo_error(repo),
            (_, StatusCode::NOT_FOUND) => return RequestError::NotFound,
            (_, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => Error::new(
                ErrorClass::Denied,
                format!("the Hub refuses `{repo}` ({status})"),
                format!("check the spelling, and {}", self.token_hint()),
            ),
            _ => Error::new(
                ErrorClass::Retry,
                format!("the Hub answered {status} for `{repo}`"),
                "if this repeats, check HF_ENDPOINT and any proxy",
            ),
        };
        RequestError::Other(error)
    }

    pub fn gated_repo_error(&self, repo: &str) -> Error {
        let hint = format!(
            "accept the licence at {}/{repo}, and {}; a job then needs `enginery rebuild`",
            self.endpoint(),
            self.token_hint()
        );
        Error::new(ErrorClass::Denied, format!("`{repo}` is gated, and access has not been granted"), hint)
    }

    fn missing_repo_error(&self, repo: &str) -> Error {
        let message = match repo.strip_prefix(DATASET_PREFIX) {
            Some(dataset) => format!("the Hub has no dataset `{dataset}`, or it is private"),
            None => format!("the Hub has no model `{repo}`, or it is private"),
        };
        let hint = format!(
            "check the spelling (a folder starts with ./ or /); if it is private, {}",
            self.token_hint()
        );
        Error::new(ErrorClass::Denied, message, hint)
    }

    /// What to do about a token that was refused, which depends on where it came from.
    fn token_hint(&self) -> &'static str {
        if self.environment_token.is_some() {
            "check that HF_TOKEN is valid and may read it"
        } else if self.token().is_some() {
            "run `hf auth login` again, or set HF_TOKEN to a token that may read it"
        } else {
            "set HF_TOKEN to a token of your account"
        }
    }
}

impl RequestError {
    /// The error to report when the request was part of an upload, where a refusal means that we may not write.
    pub fn for_write(self, repo: &str) -> Error {
        match self {
            Self::Other(error) if error.class != ErrorClass::Denied => error,
            Self::Other(_) | Self::NotFound => write_denied(repo),
        }
    }
}

fn build_http_client(connect_timeout: Duration, read_timeout: Duration) -> Result<reqwest::Client> {
    http::client(|builder| {
        builder
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(connect_timeout)
            .read_timeout(read_timeout)
    })
}

pub fn endpoint_from_environment() -> Result<Url> {
    let endpoint = env_var("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into());
    http::parse_http_url(&endpoint).map_err(|hint| Error::usage("HF_ENDPOINT is not a URL", hint))
}

fn idle_timeout_from_environment() -> Result<Duration> {
    let Some(text) = env_var("HF_HUB_DOWNLOAD_TIMEOUT") else { return Ok(DEFAULT_IDLE_TIMEOUT) };
    match text.parse::<f64>() {
        Ok(seconds) if VALID_IDLE_SECONDS.contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err(Error::usage(
            "HF_HUB_DOWNLOAD_TIMEOUT is not a number of seconds",
            "set it to 30, or unset it",
        )),
    }
}
