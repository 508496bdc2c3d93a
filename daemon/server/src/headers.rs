//! The headers that the gateway adds to a request for a replica.

use axum::http::HeaderMap;

/// This header says for how many microseconds the gateway has held the request.
// RENAME: WAITED_HEADER
pub const WAITED: &str = "x-enginery-waited";
/// This header has the index of the adapter that the request names.
// RENAME: ADAPTER_HEADER
pub const ADAPTER: &str = "x-enginery-adapter";

pub fn parse_number(headers: &HeaderMap, name: &str) -> Option<u64> {
    headers.get(name)?.to_str().ok()?.parse().ok()
}
