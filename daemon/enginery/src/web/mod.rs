//! The status page: one document, which asks the API for all that it shows.

use std::sync::LazyLock;

use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS};
use axum::response::{Html, IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::digest::{SHA256, digest};

const STYLE: &str = include_str!("style.css");
const SCRIPT: &str = concat!(
    include_str!("dom.js"),
    include_str!("api.js"),
    include_str!("plot.js"),
    include_str!("chat.js"),
    include_str!("job.js"),
    include_str!("main.js"),
);

static PAGE: LazyLock<String> =
    LazyLock::new(|| include_str!("index.html").replace("/*STYLE*/", STYLE).replace("/*SCRIPT*/", SCRIPT));

/// Under this policy only the page's own script runs, whatever a model or a spec says, and it reaches only the daemon.
static SECURITY_POLICY: LazyLock<String> = LazyLock::new(|| {
    let style = base64_sha256(STYLE);
    let script = base64_sha256(SCRIPT);
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; connect-src 'self'; \
         img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
});

fn base64_sha256(text: &str) -> String {
    STANDARD.encode(digest(&SHA256, text.as_bytes()))
}

pub fn page() -> Response {
    let headers = [
        (CONTENT_SECURITY_POLICY, SECURITY_POLICY.as_str()),
        (CACHE_CONTROL, "no-cache"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
    ];
    (headers, Html(PAGE.as_str())).into_response()
}
