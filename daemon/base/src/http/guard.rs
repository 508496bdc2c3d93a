//! Access control. It checks each request's key and its `Host` and `Origin` headers, and answers CORS preflights.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};

use super::dialect::{ADMIN_ROUTES, translate_errors};
use super::rejection::Rejection;
use crate::error::{Error, Result};
use crate::secrets::{ADMIN_KEY, API_KEY, Secret, WEBHOOK_SECRET};

#[derive(Debug, Clone, Default, clap::Args)]
pub struct AccessOptions {
    /// A further name by which clients reach this server, or * for any
    #[arg(long, value_name = "NAME", env = "ENGINERY_ALLOW_HOST", value_delimiter = ',')]
    pub allow_host: Vec<String>,
    /// A web origin whose pages may call the API, such as https://chat.example.com
    #[arg(long, value_name = "ORIGIN", env = "ENGINERY_ALLOW_ORIGIN", value_delimiter = ',')]
    allow_origin: Vec<String>,
}

/// The access rules of one server.
pub struct AccessGuard {
    access: AccessOptions,
    api_key: Option<Secret>,
    admin_key: Option<Secret>,
    /// Whether the server listens only on a loopback address.
    is_loopback: bool,
    /// Whether a request that changes something under `/api/v1` needs the admin key.
    changes_need_admin: bool,
    /// The page that `/` shows to a browser that has no key yet.
    login_page: Option<fn() -> Response>,
}

impl AccessGuard {
    /// Reads the keys from the environment. It refuses an address that other machines can reach if no key is set.
    pub fn new(mut access: AccessOptions, address: SocketAddr) -> Result<Self> {
        let api_key = Secret::key_from_environment(API_KEY)?;
        let admin_key = Secret::key_from_environment(ADMIN_KEY)?;
        let is_loopback = address.ip().to_canonical().is_loopback();
        if !is_loopback && api_key.is_none() && admin_key.is_none() {
            return Err(Error::usage(
                format!("{address} can be reached from other machines, but no key is set"),
                format!("set {API_KEY}, and {ADMIN_KEY} for changes; or listen on 127.0.0.1"),
            ));
        }
        if !is_loopback {
            access.allow_host.extend(sysinfo::System::host_name());
        }
        // A webhook secret suggests a tunnel, and requests through a tunnel seem to come from this machine.
        let changes_need_admin =
            !is_loopback || admin_key.is_some() || Secret::from_environment(WEBHOOK_SECRET)?.is_some();
        Ok(Self { access, api_key, admin_key, is_loopback, changes_need_admin, login_page: None })
    }

    /// Whether changes need an admin key that is not set. The operator should learn this at startup, and not when a
    /// rollback is needed.
    pub fn refuses_all_changes(&self) -> bool {
        self.changes_need_admin && self.admin_key.is_none()
    }

    /// Sets the page that asks a browser for the key. It is served without a key, so it must hold no data.
    pub fn with_login_page(self, page: fn() -> Response) -> Self {
        Self { login_page: Some(page), ..self }
    }

    /// Puts the checks in front of all routes.
    pub fn protect(self, router: Router) -> Router {
        router
            .layer(middleware::from_fn_with_state(Arc::new(self), check_request))
            .layer(middleware::from_fn(translate_errors))
    }

    /// Guards against DNS rebinding. A web page can point its own domain at this machine, so only listed names pass. An
    /// IP address always passes, because a page cannot rebind one.
    fn check_host(&self, host: &str) -> Result<(), Rejection> {
        let name = host.parse::<Authority>().map(|host| host.host().to_lowercase()).unwrap_or_default();
        let name = name.trim_matches(['[', ']']).trim_end_matches('.');
        let is_listed =
            self.access.allow_host.iter().any(|allowed| allowed == "*" || allowed.eq_ignore_ascii_case(name));
        if is_listed || name == "localhost" || name.parse::<IpAddr>().is_ok() {
            return Ok(());
        }
        let hint = "if this is a name of the server, start it with --allow-host NAME";
        Err(Rejection::new(StatusCode::FORBIDDEN, format!("the Host `{host}` is not allowed")).hint(hint))
    }

    fn check_origin(&self, origin: &str, host: &str) -> Result<(), Rejection> {
        let is_same_origin =
            origin.split_once("://").is_some_and(|(_, authority)| authority.eq_ignore_ascii_case(host));
        let is_listed = self
            .access
            .allow_origin
            .iter()
            .any(|allowed| allowed == "*" || allowed.trim_end_matches('/').eq_ignore_ascii_case(origin));
        if is_same_origin || is_listed {
            return Ok(());
        }
        let hint = "to let that site's pages in, start the server with --allow-origin ORIGIN";
        Err(Rejection::new(StatusCode::FORBIDDEN, format!("the Origin `{origin}` is not allowed")).hint(hint))
    }

    fn check_key(&self, request: &Request) -> Result<(), Rejection> {
        let has_admin_key = carries_key(request.headers(), self.admin_key.as_ref());
        let has_api_key = carries_key(request.headers(), self.api_key.as_ref());
        let is_change = request.uri().path().starts_with(ADMIN_ROUTES) && !request.method().is_safe();
        if is_change && self.changes_need_admin && !has_admin_key {
            let status = if has_api_key { StatusCode::FORBIDDEN } else { StatusCode::UNAUTHORIZED };
            let hint = match self.admin_key {
                Some(_) => format!("set {ADMIN_KEY} for this client to the daemon's value"),
                None => format!(
                    "the daemon has none: start it with {ADMIN_KEY}, and set the same for this client"
                ),
            };
            return Err(Rejection::new(status, "this route needs the admin key").hint(hint));
        }
        let needs_key = self.api_key.is_some() || !self.is_loopback;
        if needs_key && !has_admin_key && !has_api_key {
            let hint = format!("send `Authorization: Bearer KEY`; the CLI takes it from {API_KEY}");
            let rejection = Rejection::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong");
            return Err(rejection.code("invalid_api_key").hint(hint));
        }
        Ok(())
    }

    /// Answers a request that lacks the right key. A browser that opens `/` gets the login page.
    fn unauthorized_response(&self, request: &Request, rejection: Rejection) -> Response {
        if let Some(login_page) = self.login_page
            && request.uri().path() == "/"
            && request.method() == Method::GET
        {
            return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], login_page())
                .into_response();
        }
        rejection.into_response()
    }
}

/// The middleware that applies a guard.
async fn check_request(
    State(guard): State<Arc<AccessGuard>>,
    request: Request,
    next: Next,
) -> Result<Response, Rejection> {
    // Health probes need no key. A webhook has its own signature, and comes through a tunnel under any host name.
    let path = request.uri().path();
    if matches!(path, "/health" | "/healthz" | "/readyz") || path.starts_with("/hooks/") {
        return Ok(next.run(request).await);
    }
    let headers = request.headers();
    let host = header_text(headers, "host").unwrap_or_default();
    guard.check_host(host)?;
    if let Some(origin) = header_text(headers, "origin") {
        guard.check_origin(origin, host)?;
    }
    let origin = headers.get(header::ORIGIN).cloned();

    // A browser sends its preflight request without the key.
    let is_preflight = request.method() == Method::OPTIONS && origin.is_some();
    let mut response = if is_preflight {
        preflight_response(headers)
    } else {
        match guard.check_key(&request) {
            Ok(()) => next.run(request).await,
            Err(rejection) => guard.unauthorized_response(&request, rejection),
        }
    };
    if let Some(origin) = origin {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        response.headers_mut().append(header::VARY, HeaderValue::from_static("origin"));
    }
    Ok(response)
}

fn preflight_response(request_headers: &HeaderMap) -> Response {
    let mut response = StatusCode::NO_CONTENT.into_response();
    let headers = response.headers_mut();
    if let Some(requested) = request_headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, requested.clone());
    }
    headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST, DELETE"));
    response
}

/// Whether the key is set, and the request sends it as a bearer token or in `x-api-key`.
fn carries_key(headers: &HeaderMap, key: Option<&Secret>) -> bool {
    let Some(key) = key else { return false };
    let offered_keys = [bearer_token(headers), header_text(headers, "x-api-key")];
    offered_keys.into_iter().flatten().any(|offered| key.matches(offered.trim()))
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = header_text(headers, "authorization")?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") { Some(token) } else { None }
}

/// Returns a header's value. A value that is not ASCII counts as empty rather than missing, so it is still checked.
fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}
