//! Passes a replica's stream on, and ends it with an error if the replica dies, as its status has long been sent.

use std::convert::Infallible;

use axum::body::Bytes;
use enginery_base::http::{Rejection, is_anthropic};
use futures_util::{Stream, StreamExt};
use serde_json::json;

/// Only whole events pass, so that the error does not follow half of one.
pub fn relayed<S: Stream<Item = Result<Bytes, Rejection>>>(
    parts: S,
    path: &str,
) -> impl Stream<Item = Result<Vec<u8>, Infallible>> + use<S> {
    let is_anthropic = is_anthropic(path);
    parts.scan(Some(Vec::new()), move |state, part| {
        let bytes = state.take().map(|mut pending| match part {
            Ok(part) => {
                pending.extend_from_slice(&part);
                let whole = pending.windows(2).rposition(|pair| pair == b"\n\n").map_or(0, |start| start + 2);
                *state = Some(pending.split_off(whole));
                pending
            }
            Err(failure) if is_anthropic => {
                format!("event: error\ndata: {}\n\n", failure.for_anthropic()).into()
            }
            Err(failure) => format!("data: {}\n\n", json!(failure.body)).into(),
        });
        std::future::ready(bytes.map(Ok))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn half_an_event_gives_way_to_the_error() {
        for (path, start) in [("/v1/completions", "data: {"), ("/v1/messages", "event: error\ndata: {")] {
            let parts = [Ok("data: 1\n"), Ok("\ndata: 2\n\ndata: ha"), Err("died"), Err("again")];
            let parts = parts.map(|part| part.map(Bytes::from).map_err(Rejection::invalid));
            let sent = relayed(futures_util::stream::iter(parts), path);
            let sent = String::from_utf8(sent.map(Result::unwrap).concat().await).unwrap();
            let events: Vec<_> = sent.split_terminator("\n\n").collect();
            assert_eq!((&events[..2], events.len()), (&["data: 1", "data: 2"][..], 3));
            assert!(events[2].starts_with(start) && events[2].contains(r#""message":"died""#), "{sent}");
        }
    }
}
