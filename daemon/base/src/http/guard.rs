//! Who may ask: keys, Host and Origin.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};

use super::Rejection;
use crate::error::{Error, Result};
use crate::secrets::{ADMIN_KEY, API_KEY, Secret, WEBHOOK_SECRET};

#[derive(Debug, Clone, Default, clap::Args)]
pub struct Access {
    /// A further name by which clients reach this server, or * for any
    #[arg(long, value_name = "NAME", env = "ENGINERY_ALLOW_HOST", value_delimiter = ',')]
    pub allow_host: Vec<String>,
    /// A web origin whose pages may call the API, such as https://chat.example.com
    #[arg(long, value_name = "ORIGIN", env = "ENGINERY_ALLOW_ORIGIN", value_delimiter = ',')]
    allow_origin: Vec<String>,
}

pub struct Guard {
    access: Access,
    api_key: Option<Secret>,
    admin_key: Option<Secret>,
    loopback: bool,
    changes_need_admin: bool,
    /// What `/` answers with to a browser that has no key yet.
    page: Option<fn() -> Response>,
}

impl Guard {
    pub fn new(mut access: Access, address: SocketAddr) -> Result<Self> {
        let api_key = Secret::key_from_environment(API_KEY)?;
        let admin_key = Secret::key_from_environment(ADMIN_KEY)?;
        let loopback = address.ip().to_canonical().is_loopback();
        if !loopback && api_key.is_none() && admin_key.is_none() {
            return Err(Error::usage(
                format!("{address} can be reached from other machines, but no key is set"),
                format!("set {API_KEY}, and {ADMIN_KEY} for changes; or listen on 127.0.0.1"),
            ));
        }
        if !loopback {
            access.allow_host.extend(sysinfo::System::host_name());
        }
        // A webhook secret means a tunnel, and what comes through it looks like loopback.
        let changes_need_admin =
            !loopback || admin_key.is_some() || Secret::from_environment(WEBHOOK_SECRET)?.is_some();
        Ok(Self { access, api_key, admin_key, loopback, changes_need_admin, page: None })
    }

    /// Better heard at the start than when a rollback is needed.
    pub fn refuses_all_changes(&self) -> bool {
        self.changes_need_admin && self.admin_key.is_none()
    }

    /// The page holds no data, and asks for the key.
    pub fn with_page(self, page: fn() -> Response) -> Self {
        Self { page: Some(page), ..self }
    }

    pub fn protect(self, router: Router) -> Router {
        router
            .layer(middleware::from_fn_with_state(Arc::new(self), filter))
            .layer(middleware::from_fn(super::rejection::translate))
    }

    /// A page can point a name of its own at this machine, but not an address.
    fn check_host(&self, host: &str) -> Result<(), Rejection> {
        let name = host.parse::<Authority>().map(|host| host.host().to_lowercase()).unwrap_or_default();
        let name = name.trim_matches(['[', ']']).trim_end_matches('.');
        let listed =
            self.access.allow_host.iter().any(|allowed| allowed == "*" || allowed.eq_ignore_ascii_case(name));
        if listed || name == "localhost" || name.parse::<IpAddr>().is_ok() {
            return Ok(());
        }
        let hint = "if this is a name of the server, start it with --allow-host NAME";
        Err(Rejection::new(StatusCode::FORBIDDEN, format!("the Host `{host}` is not allowed")).hint(hint))
    }

    fn check_origin(&self, origin: &str, host: &str) -> Result<(), Rejection> {
        let own = origin.split_once("://").is_some_and(|(_, authority)| authority.eq_ignore_ascii_case(host));
        let listed =
            |allowed: &String| allowed == "*" || allowed.trim_end_matches('/').eq_ignore_ascii_case(origin);
        if own || self.access.allow_origin.iter().any(listed) {
            return Ok(());
        }
        let hint = "to let that site's pages in, start the server with --allow-origin ORIGIN";
        Err(Rejection::new(StatusCode::FORBIDDEN, format!("the Origin `{origin}` is not allowed")).hint(hint))
    }

    fn check_key(&self, headers: &HeaderMap, changes: bool) -> Result<(), Rejection> {
        let bearer = text(headers, "authorization").and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
        let offered = [bearer, text(headers, "x-api-key")];
        let has = |key: &Option<Secret>| {
            key.as_ref()
                .is_some_and(|key| offered.iter().flatten().any(|offered| key.matches(offered.trim())))
        };
        let (admin, user) = (has(&self.admin_key), has(&self.api_key));
        if changes && self.changes_need_admin && !admin {
            let status = if user { StatusCode::FORBIDDEN } else { StatusCode::UNAUTHORIZED };
            let hint = match self.admin_key {
                Some(_) => format!("set {ADMIN_KEY} for this client to the daemon's value"),
                None => format!(
                    "the daemon has none: start it with {ADMIN_KEY}, and set the same for this client"
                ),
            };
            return Err(Rejection::new(status, "this route needs the admin key").hint(hint));
        }
        if (self.api_key.is_some() || !self.loopback) && !admin && !user {
            let hint = format!("send `Authorization: Bearer KEY`; the CLI takes it from {API_KEY}");
            let rejection = Rejection::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong");
            return Err(rejection.code("invalid_api_key").hint(hint));
        }
        Ok(())
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

async fn filter(
    State(guard): State<Arc<Guard>>,
    request: Request,
    next: Next,
) -> Result<Response, Rejection> {
    let (headers, path) = (request.headers(), request.uri().path());
    // A webhook carries its own proof, and comes through a tunnel under any name.
    if ["/healthz", "/readyz"].contains(&path) || path.starts_with("/hooks/") {
        return Ok(next.run(request).await);
    }
    let host = text(headers, "host").unwrap_or_default();
    guard.check_host(host)?;
    text(headers, "origin").map(|origin| guard.check_origin(origin, host)).transpose()?;
    let origin = headers.get(header::ORIGIN).cloned();

    // A browser asks this before it sends a key.
    let mut response = if request.method() == Method::OPTIONS && origin.is_some() {
        let mut response = StatusCode::NO_CONTENT.into_response();
        let wanted = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        response.headers_mut().extend(wanted.map(|wanted| (header::ACCESS_CONTROL_ALLOW_HEADERS, wanted)));
        response
            .headers_mut()
            .insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST"));
        response
    } else {
        match guard.check_key(headers, path.starts_with("/api/") && !request.method().is_safe()) {
            Ok(()) => next.run(request).await,
            Err(rejection) => match guard.page.filter(|_| path == "/" && request.method() == Method::GET) {
                Some(page) => {
                    (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], page()).into_response()
                }
                None => rejection.into_response(),
            },
        }
    };
    if let Some(origin) = origin {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        response.headers_mut().append(header::VARY, HeaderValue::from_static("origin"));
    }
    Ok(response)
}
