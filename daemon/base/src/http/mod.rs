//! What the daemon's port and a replica's have in common.

mod connections;
mod guard;
mod lines;
mod rejection;
mod tls;

use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::serve::Listener;
use futures_util::StreamExt;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

pub use self::guard::{Access, Guard};
pub use self::lines::Lines;
pub use self::rejection::{ErrorBody, Rejection, is_anthropic};
pub use self::tls::Tls;
use crate::error::{Error, Result, root_cause};

const MAX_BODY_BYTES: usize = 4 << 20;
/// For a request's headers, and so for an idle connection. Proxies close theirs sooner, as they should.
const HEAD_TIME: Duration = Duration::from_secs(120);
const BODY_TIME: Duration = Duration::from_secs(60);

#[expect(
    deprecated,
    reason = "ring is built for digests anyway; aws-lc would add minutes to the first build"
)]
fn cryptography() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

pub fn install_cryptography() {
    // It fails only if one is installed already.
    let _ = cryptography().install_default();
}

pub fn client(
    configure: impl FnOnce(reqwest::ClientBuilder) -> reqwest::ClientBuilder,
) -> Result<reqwest::Client> {
    install_cryptography();
    let builder = reqwest::Client::builder().user_agent(concat!("enginery/", env!("CARGO_PKG_VERSION")));
    configure(builder).build().map_err(|cause| {
        let hint = "install the system's CA certificates, and check the proxy variables";
        Error::stall(format!("no HTTP client can be set up: {}", root_cause(&cause)), hint)
    })
}

/// Spares reading the system's certificates, which a small container may not have.
pub fn without_tls(builder: reqwest::ClientBuilder) -> reqwest::ClientBuilder {
    builder.tls_certs_only([])
}

/// Also for clap.
pub fn web_url(text: &str) -> Result<reqwest::Url, &'static str> {
    reqwest::Url::parse(text)
        .ok()
        .filter(|url| ["http", "https"].contains(&url.scheme()))
        .ok_or("write it as https://host")
}

pub fn open_port(address: &str) -> Result<std::net::TcpListener> {
    std::net::TcpListener::bind(address).map_err(|cause| {
        let message = format!("cannot listen on {address}: {cause}");
        match cause.kind() {
            std::io::ErrorKind::InvalidInput => {
                Error::usage(message, "write it as HOST:PORT, such as 127.0.0.1:8642")
            }
            _ => Error::stall(message, "stop what uses the port, or choose another with --listen"),
        }
    })
}

pub fn listen(
    socket: std::net::TcpListener,
    tls: Option<Tls>,
) -> Result<(tls::Listener, std::net::SocketAddr)> {
    let failed = |cause| Error::stall(format!("cannot listen: {cause}"), "try again");
    socket.set_nonblocking(true).map_err(failed)?;
    let address = socket.local_addr().map_err(failed)?;
    let tcp = TcpListener::from_std(socket).map_err(failed)?;
    Ok((tls::Listener { tcp, tls, handshakes: Default::default() }, address))
}

/// The first SIGTERM or SIGINT asks to drain; a second ends the wait.
pub struct Signals {
    pub first: CancellationToken,
    second: CancellationToken,
}

impl Signals {
    pub fn listen() -> Result<Self> {
        let hear = |kind| {
            signal(kind).map_err(|cause| Error::stall(format!("cannot hear signals: {cause}"), "try again"))
        };
        let (mut terminate, mut interrupt) = (hear(SignalKind::terminate())?, hear(SignalKind::interrupt())?);
        let (first, second) = <(CancellationToken, CancellationToken)>::default();
        let tokens = [first.clone(), second.clone()];
        tokio::spawn(async move {
            for token in tokens {
                tokio::select! {
                    _ = terminate.recv() => token.cancel(),
                    _ = interrupt.recv() => token.cancel(),
                }
            }
        });
        Ok(Self { first, second })
    }
}

/// Serves until a signal comes, then gives the requests under way the time `drain` to finish.
pub async fn serve(listener: impl Listener, router: Router, signals: &Signals, drain: Duration) {
    let server = connections::serve(listener, router, &signals.first, HEAD_TIME);
    let patience = async {
        signals.first.cancelled().await;
        let _ = tokio::time::timeout(drain, signals.second.cancelled()).await;
    };
    tokio::select! {
        () = server => {}
        () = patience => tracing::warn!("requests were still under way, and are cut off"),
    }
}

/// Gives unknown routes and methods the same form of error as all else.
pub fn with_fallbacks(router: Router) -> Router {
    let unknown = async |method: Method, uri: Uri| {
        let hint = match uri.path() {
            "/chat/completions" | "/completions" | "/models" => "the base URL must end in /v1",
            "/api/v1/jobs" => "this is `enginery serve`, which has no jobs; `enginery run` starts a daemon",
            _ => "`enginery schema openapi` lists the routes",
        };
        Rejection::new(StatusCode::NOT_FOUND, format!("there is no route {method} {}", uri.path())).hint(hint)
    };
    let wrong_method = async |method: Method, uri: Uri| {
        Rejection::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
            .hint("the header `Allow` names the method")
    };
    router.fallback(unknown).method_not_allowed_fallback(wrong_method)
}

/// Python's servers add a `charset`.
pub fn is_event_stream(headers: &HeaderMap) -> bool {
    headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}

pub async fn read_body(body: Body) -> Result<Bytes, Rejection> {
    let mut bytes = Vec::new();
    read_parts(body, MAX_BODY_BYTES, |part| bytes.extend(part)).await?;
    Ok(bytes.into())
}

pub async fn read_parts(body: Body, limit: usize, mut hear: impl FnMut(&[u8])) -> Result<(), Rejection> {
    let read = async {
        let (mut parts, mut length) = (body.into_data_stream(), 0);
        while let Some(part) = parts.next().await {
            let part = part.map_err(|cause| Rejection::invalid(format!("the body broke off: {cause}")))?;
            length += part.len();
            if length > limit {
                let message = format!("the body is larger than the limit of {} MiB", limit >> 20);
                return Err(Rejection::new(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            hear(&part);
        }
        Ok(())
    };
    let late =
        |_| Rejection::new(StatusCode::REQUEST_TIMEOUT, format!("the body took longer than {BODY_TIME:?}"));
    tokio::time::timeout(BODY_TIME, read).await.map_err(late)?
}
