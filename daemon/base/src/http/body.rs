//! Reads request bodies within limits on their size and time.

use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, StatusCode, header};
use futures_util::StreamExt;

use super::rejection::Rejection;

/// The media type of a stream with one JSON value in each line.
pub const JSON_LINES: &str = "application/x-ndjson";
pub const MAX_BODY_BYTES: usize = 4 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// Whether the body is a stream of server-sent events.
pub fn is_event_stream(headers: &HeaderMap) -> bool {
    let Some(content_type) = headers.get(header::CONTENT_TYPE) else { return false };
    // Python's servers add a `charset` after the type.
    content_type.as_bytes().starts_with(b"text/event-stream")
}

pub fn is_json_lines(headers: &HeaderMap) -> bool {
    headers.get(header::CONTENT_TYPE).is_some_and(|content_type| content_type == JSON_LINES)
}

/// Reads a whole body into memory.
pub async fn read_body(body: Body) -> Result<Bytes, Rejection> {
    let mut bytes = Vec::new();
    read_chunks(body, MAX_BODY_BYTES, |chunk| bytes.extend(chunk)).await?;
    Ok(bytes.into())
}

/// Passes each chunk of a body of at most `max_bytes` to `on_chunk`.
pub async fn read_chunks(
    body: Body,
    max_bytes: usize,
    mut on_chunk: impl FnMut(&[u8]),
) -> Result<(), Rejection> {
    let read_all = async {
        let mut chunks = body.into_data_stream();
        let mut total_bytes = 0;
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|cause| Rejection::invalid(format!("the body broke off: {cause}")))?;
            total_bytes += chunk.len();
            if total_bytes > max_bytes {
                let message = format!("the body is larger than the limit of {} MiB", max_bytes >> 20);
                return Err(Rejection::new(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            on_chunk(&chunk);
        }
        Ok(())
    };
    match tokio::time::timeout(BODY_TIMEOUT, read_all).await {
        Ok(result) => result,
        Err(_) => Err(Rejection::new(
            StatusCode::REQUEST_TIMEOUT,
            format!("the body took longer than {BODY_TIMEOUT:?}"),
        )),
    }
}
