//! One request to the Hub: redirects, rate limits, time-outs, and what a refusal means.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use enginery_artifact::Journal;
use enginery_base::error::{Class, Error, Result, root_cause};
use enginery_base::secrets::{Secret, variable};
use reqwest::header::{ACCEPT_ENCODING, LOCATION, RANGE};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use tokio::sync::OnceCell;

const MAX_REDIRECTS: usize = 10;
const TRIES: u32 = 3;
const RATE_LIMITED_TRIES: u32 = 5;
/// The Hub's quotas renew every five minutes.
const MAX_PAUSE: Duration = Duration::from_secs(330);
const IDLE_SECONDS: f64 = 30.0;
/// No byte comes back while a part goes out.
const UPLOAD_PATIENCE: Duration = Duration::from_secs(3600);

pub struct Client {
    http: reqwest::Client,
    uploads: OnceCell<reqwest::Client>,
    idle: Duration,
    endpoint: Url,
    token: Option<Secret>,
    /// The file of `hf auth login`. Its token expires, so it is read for each request.
    login: PathBuf,
}

pub enum Failure {
    /// The revision or the file is not there.
    NotFound,
    Other(Error),
}

fn client(connect: Duration, read: Duration) -> Result<reqwest::Client> {
    enginery_base::http::client(|builder| {
        builder.redirect(reqwest::redirect::Policy::none()).connect_timeout(connect).read_timeout(read)
    })
}

impl Client {
    pub fn new(token: Option<Secret>, login: PathBuf) -> Result<Self> {
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let endpoint = enginery_base::http::web_url(&endpoint)
            .map_err(|hint| Error::usage("HF_ENDPOINT is not a URL", hint))?;
        let idle =
            variable("HF_HUB_DOWNLOAD_TIMEOUT").map_or(Some(IDLE_SECONDS), |seconds| seconds.parse().ok());
        let idle = idle.filter(|seconds| (0.1..=86_400.0).contains(seconds)).map(Duration::from_secs_f64);
        let idle = idle.ok_or_else(|| {
            Error::usage("HF_HUB_DOWNLOAD_TIMEOUT is not a number of seconds", "set it to 30, or unset it")
        })?;
        Ok(Self { http: client(idle, idle)?, uploads: OnceCell::new(), idle, endpoint, token, login })
    }

    pub fn token(&self) -> Option<Secret> {
        self.token.clone().or_else(|| Secret::from_file("token", &self.login).ok())
    }

    /// Without any password that the URL may hold.
    pub fn endpoint(&self) -> String {
        self.endpoint.origin().ascii_serialization() + self.endpoint.path().trim_end_matches('/')
    }

    /// Each part is percent-encoded, slashes included.
    pub fn url<'a>(&self, parts: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("HTTP URLs have a path").pop_if_empty().extend(parts);
        url
    }

    /// A successful reply, or why there is none. `repo` is for the messages.
    pub async fn get(
        &self,
        url: &Url,
        range: Option<&str>,
        repo: &str,
        journal: &Journal,
    ) -> Result<Response, Failure> {
        self.persist(|| self.follow(url, range), repo, journal).await
    }

    /// For a request with a body, which `complete` adds on each try.
    pub async fn send(
        &self,
        method: Method,
        url: &Url,
        complete: &(dyn Fn(RequestBuilder) -> RequestBuilder + Sync),
        repo: &str,
        journal: &Journal,
    ) -> Result<Response> {
        let uploads = self.uploads.get_or_try_init(async || client(self.idle, UPLOAD_PATIENCE)).await?;
        let once = || {
            let sent = complete(self.authorized(uploads.request(method.clone(), url.clone()), url)).send();
            async { sent.await.map_err(cause) }
        };
        self.persist(once, repo, journal).await.map_err(|failure| match failure {
            Failure::Other(error) if error.class != Class::Denied => error,
            _ => Error::new(
                Class::Denied,
                format!("the Hub refuses to write to `{repo}`"),
                "check the owner's name, and that HF_TOKEN may write there",
            ),
        })
    }

    /// Large files lie on other hosts, which must not see the token.
    fn authorized(&self, request: RequestBuilder, url: &Url) -> RequestBuilder {
        match (url.origin() == self.endpoint.origin()).then(|| self.token()).flatten() {
            Some(token) => request.bearer_auth(token.expose()),
            None => request,
        }
    }

    async fn persist<F: Future<Output = Result<Response, String>>>(
        &self,
        once: impl Fn() -> F,
        repo: &str,
        journal: &Journal,
    ) -> Result<Response, Failure> {
        let mut tries = 0;
        loop {
            tries += 1;
            let backoff = Duration::from_millis(250 << tries);
            let (cause, pause, limit) = match once().await {
                Ok(reply) if reply.status().is_success() => return Ok(reply),
                Ok(reply) if reply.status() == StatusCode::TOO_MANY_REQUESTS => {
                    let cause = "the Hub limits our rate (429)".to_owned();
                    (cause, retry_after(&reply).unwrap_or(backoff), RATE_LIMITED_TRIES)
                }
                Ok(reply)
                    if reply.status().is_server_error() || reply.status() == StatusCode::REQUEST_TIMEOUT =>
                {
                    (
                        format!("the Hub answered {}", reply.status()),
                        retry_after(&reply).unwrap_or(backoff),
                        TRIES,
                    )
                }
                Ok(reply) => return Err(self.refusal(&reply, repo)),
                Err(cause) => (format!("{} cannot be reached: {cause}", self.endpoint()), backoff, TRIES),
            };
            if tries >= limit || pause > MAX_PAUSE {
                let hint = if limit == RATE_LIMITED_TRIES {
                    "try again later; with HF_TOKEN the quota is larger"
                } else {
                    "check the network and HF_ENDPOINT; with HF_HUB_OFFLINE=1, only the cache is used"
                };
                return Err(Failure::Other(Error::new(Class::Unreachable, cause, hint)));
            }
            journal.log(format!("{cause}; trying again in {}", humantime::format_duration(pause)));
            tokio::time::sleep(pause).await;
        }
    }

    async fn follow(&self, url: &Url, range: Option<&str>) -> Result<Response, String> {
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.http.get(url.clone()).header(ACCEPT_ENCODING, "identity");
            if let Some(range) = range {
                request = request.header(RANGE, format!("bytes={range}"));
            }
            let reply = self.authorized(request, &url).send().await.map_err(cause)?;
            match header(&reply, LOCATION.as_str()).filter(|_| reply.status().is_redirection()) {
                Some(location) => {
                    url = url.join(location).map_err(|_| "it redirects to a malformed address")?
                }
                None => return Ok(reply),
            }
        }
        Err(format!("it redirects more than {MAX_REDIRECTS} times"))
    }

    fn token_advice(&self) -> &'static str {
        match self.token() {
            Some(_) if self.token.is_none() => {
                "run `hf auth login` again, or set HF_TOKEN to a token that may read it"
            }
            Some(_) => "check that HF_TOKEN is valid and may read it",
            None => "set HF_TOKEN to a token of your account",
        }
    }

    pub fn gated(&self, repo: &str) -> Error {
        let (endpoint, token) = (self.endpoint(), self.token_advice());
        Error::new(
            Class::Denied,
            format!("`{repo}` is gated, and access has not been granted"),
            format!(
                "accept the licence at {endpoint}/{repo}, and {token}; a job then needs `enginery rebuild`"
            ),
        )
    }

    fn refusal(&self, reply: &Response, repo: &str) -> Failure {
        let (status, token) = (reply.status(), self.token_advice());
        let denied = |message: String, hint: String| Failure::Other(Error::new(Class::Denied, message, hint));
        // The code comes first: without a token, missing and private repositories both give 401.
        match header(reply, "x-error-code") {
            Some("GatedRepo") => Failure::Other(self.gated(repo)),
            Some("RepoNotFound") => denied(
                match repo.strip_prefix(enginery_spec::DATASETS) {
                    Some(dataset) => format!("the Hub has no dataset `{dataset}`, or it is private"),
                    None => format!("the Hub has no model `{repo}`, or it is private"),
                },
                format!("check the spelling (a folder starts with ./ or /); if it is private, {token}"),
            ),
            _ if status == StatusCode::NOT_FOUND => Failure::NotFound,
            _ if status == StatusCode::UNAUTHORIZED || status == StatusCode::FORBIDDEN => denied(
                format!("the Hub refuses `{repo}` ({status})"),
                format!("check the spelling, and {token}"),
            ),
            _ => Failure::Other(Error::new(
                Class::Retry,
                format!("the Hub answered {status} for `{repo}`"),
                "if this repeats, check HF_ENDPOINT and any proxy",
            )),
        }
    }
}

pub fn header<'a>(reply: &'a Response, name: &str) -> Option<&'a str> {
    reply.headers().get(name)?.to_str().ok()
}

/// Without the URL, as those of downloads are signed.
pub fn cause(error: reqwest::Error) -> String {
    if error.is_timeout() {
        "no data came within the time limit".into()
    } else {
        root_cause(&error.without_url())
    }
}

pub fn broke_off(error: reqwest::Error) -> Error {
    let hint = "if this repeats, check the network; HF_HUB_DOWNLOAD_TIMEOUT sets the time limit";
    Error::new(Class::Unreachable, format!("the Hub's reply broke off: {}", cause(error)), hint)
}

/// The start of a body: `limit` bytes, or all if it is shorter.
pub async fn body(mut reply: Response, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while bytes.len() < limit {
        let Some(chunk) = reply.chunk().await.map_err(broke_off)? else { break };
        bytes.extend(chunk);
    }
    bytes.truncate(limit);
    Ok(bytes)
}

fn retry_after(reply: &Response) -> Option<Duration> {
    // Every reply tells of the quota, which only a 429 must wait for.
    let quota = header(reply, "ratelimit").filter(|_| reply.status() == StatusCode::TOO_MANY_REQUESTS);
    let reset = || quota?.split(';').find_map(|part| part.trim().strip_prefix("t="));
    let value = header(reply, "retry-after").or_else(reset)?.trim();
    let date = || httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok();
    value.parse().ok().or_else(|| Some(date()?.as_secs() + 1)).map(Duration::from_secs)
}
