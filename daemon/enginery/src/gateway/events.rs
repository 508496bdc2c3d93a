//! Passes the events of a replica's stream on. If the replica dies, the response's status has long been sent, so the
//! stream ends with an error event.

use std::convert::Infallible;

use axum::body::Bytes;
use enginery_base::http::{Dialect, Rejection};
use futures_util::{Stream, StreamExt};

/// Passes on only whole events, so that an error never follows half of one. `path` decides the dialect.
pub fn relay_events<S: Stream<Item = Result<Bytes, Rejection>>>(
    chunks: S,
    path: &str,
) -> impl Stream<Item = Result<Vec<u8>, Infallible>> + use<S> {
    let mut relay =
        EventRelay { dialect: Dialect::of_route(path), incomplete_event: Vec::new(), has_failed: false };
    chunks.scan((), move |(), chunk| std::future::ready(relay.next_bytes(chunk).map(Ok)))
}

struct EventRelay {
    dialect: Dialect,
    incomplete_event: Vec<u8>,
    has_failed: bool,
}

impl EventRelay {
    /// Returns what the client gets for this chunk, or `None` once the stream has ended with an error.
    fn next_bytes(&mut self, chunk: Result<Bytes, Rejection>) -> Option<Vec<u8>> {
        if self.has_failed {
            return None;
        }
        match chunk {
            Ok(bytes) => Some(self.take_whole_events(&bytes)),
            Err(failure) => {
                self.has_failed = true;
                Some(self.error_event(&failure).into())
            }
        }
    }

    fn take_whole_events(&mut self, chunk: &[u8]) -> Vec<u8> {
        let mut bytes = std::mem::take(&mut self.incomplete_event);
        bytes.extend_from_slice(chunk);
        let event_end: &[u8] = if self.dialect == Dialect::Ollama { b"\n" } else { b"\n\n" };
        let last_end = bytes.windows(event_end.len()).rposition(|window| window == event_end);
        let whole_length = last_end.map_or(0, |start| start + event_end.len());
        self.incomplete_event = bytes.split_off(whole_length);
        bytes
    }

    fn error_event(&self, failure: &Rejection) -> String {
        let error = self.dialect.error_event(failure);
        match self.dialect {
            Dialect::OpenAi => format!("data: {error}\n\n"),
            Dialect::Anthropic | Dialect::Responses => format!("event: error\ndata: {error}\n\n"),
            Dialect::Ollama => format!("{error}\n"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn half_an_event_gives_way_to_the_error() {
        for (path, start) in [("/v1/completions", "data: {"), ("/v1/messages", "event: error\ndata: {")] {
            let parts = [Ok("data: 1\n"), Ok("\ndata: 2\n\ndata: ha"), Err("died"), Err("again")];
            let parts = parts.map(|part| part.map(Bytes::from).map_err(Rejection::invalid));
            let sent = relay_events(futures_util::stream::iter(parts), path);
            let sent = String::from_utf8(sent.map(Result::unwrap).concat().await).unwrap();
            let events: Vec<_> = sent.split_terminator("\n\n").collect();
            assert_eq!((&events[..2], events.len()), (&["data: 1", "data: 2"][..], 3));
            assert!(events[2].starts_with(start) && events[2].contains(r#""message":"died""#), "{sent}");
        }
    }

    #[tokio::test]
    async fn half_a_line_of_ollama_s_gives_way_to_the_error() {
        let parts = [Ok(Bytes::from("{}\n{\"ha")), Err(Rejection::invalid("died"))];
        let sent = relay_events(futures_util::stream::iter(parts), "/api/chat");
        assert_eq!(sent.map(Result::unwrap).concat().await, b"{}\n{\"error\":\"died\"}\n");
    }
}
