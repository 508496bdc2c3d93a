//! The headers that the gateway adds to a request for a replica.

use axum::http::HeaderMap;

/// This header says for how many microseconds the gateway has held the request.
pub const WAITED_HEADER: &str = "x-enginery-waited";
/// This header has the index of the adapter that the request names.
pub const ADAPTER_HEADER: &str = "x-enginery-adapter";

pub fn parse_number(headers: &HeaderMap, name: &str) -> Option<u64> {
    headers.get(name)?.to_str().ok()?.parse().ok()
}
