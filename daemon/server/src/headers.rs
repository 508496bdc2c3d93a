//! The headers that the gateway adds to a request for a replica.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use axum::extract::FromRequestParts;
use axum::http::HeaderMap;
use axum::http::request::Parts;

/// This header says for how many microseconds the gateway has held the request.
pub const WAITED_HEADER: &str = "x-enginery-waited";
/// This header has the index of the adapter that the request names.
pub const ADAPTER_HEADER: &str = "x-enginery-adapter";

/// When a request came, and what these headers say of it. Without a gateway they would come from the client, and must
/// not be used.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub at: Instant,
    pub at_gateway: Option<Instant>,
    pub adapter: Option<usize>,
}

impl<S: Sync> FromRequestParts<S> for Arrival {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        let at = Instant::now();
        let waited = parse_number(&parts.headers, WAITED_HEADER).map(Duration::from_micros);
        let adapter = parse_number(&parts.headers, ADAPTER_HEADER).map(|index| index as usize);
        Ok(Self { at, at_gateway: waited.and_then(|waited| at.checked_sub(waited)), adapter })
    }
}

fn parse_number(headers: &HeaderMap, name: &str) -> Option<u64> {
    headers.get(name)?.to_str().ok()?.parse().ok()
}
