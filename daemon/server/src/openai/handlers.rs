//! The handlers of `/v1/chat/completions` and `/v1/completions`.

use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response, sse};
use enginery_base::clock;
use enginery_base::http::Rejection;
use serde::Serialize;
use serde_json::json;

use super::request::{CompletionRequest, Endpoint, parse_completion};
use super::wire::{Completion, CompletionChoice};
use super::writer::DeltaWriter;
use crate::engine::Engine;
use crate::reply::{ParsedEvent, Reply};

pub async fn chat(
    State(engine): State<Arc<Engine>>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Rejection> {
    respond(engine, headers, body, Endpoint::Chat).await
}

pub async fn complete(
    State(engine): State<Arc<Engine>>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Rejection> {
    respond(engine, headers, body, Endpoint::Plain).await
}

async fn respond(
    engine: Arc<Engine>,
    headers: HeaderMap,
    body: Body,
    endpoint: Endpoint,
) -> Result<Response, Rejection> {
    let arrived = Instant::now();
    let start = move |engine, body: &[u8]| {
        let CompletionRequest { request, include_usage } = parse_completion(body, endpoint)?;
        let id_prefix = if endpoint == Endpoint::Chat { "chatcmpl-" } else { "cmpl-" };
        let reply = Reply::start(engine, &headers, arrived, request, id_prefix)?;
        Ok((reply, include_usage))
    };
    let (reply, include_usage) = engine.process_body(body, start).await?;
    let is_stream = reply.client_request.stream;
    let object = match endpoint {
        Endpoint::Chat if is_stream => "chat.completion.chunk",
        Endpoint::Chat => "chat.completion",
        Endpoint::Plain => "text_completion",
    };
    let envelope = Completion {
        id: reply.id.clone(),
        object: object.into(),
        created: clock::now() / 1000,
        model: reply.client_request.model.clone(),
        system_fingerprint: reply.engine.id.clone(),
        choices: Vec::new(),
        usage: None,
    };
    let writer = DeltaWriter::new(endpoint, reply.parsers.len());
    if is_stream {
        Ok(stream_reply(reply, writer, envelope, include_usage))
    } else {
        collect_reply(reply, writer, envelope).await
    }
}

/// Sends each delta in a copy of `envelope`.
fn stream_reply(
    reply: Reply,
    mut writer: DeltaWriter,
    envelope: Completion,
    include_usage: bool,
) -> Response {
    let chunk = move |choices, usage| json_event(Completion { choices, usage, ..envelope.clone() });
    let opening = writer.opening_deltas(&reply).into_iter().map(|delta| chunk(vec![delta], None)).collect();
    reply.stream(opening, move |reply, event| match event {
        Ok(ParsedEvent::End(usage)) => {
            let mut events = Vec::new();
            if include_usage {
                events.push(chunk(Vec::new(), Some(usage.into())));
            }
            events.push(sse::Event::default().data("[DONE]"));
            events
        }
        Ok(event) => writer.deltas(reply, event).into_iter().map(|delta| chunk(vec![delta], None)).collect(),
        Err(rejection) => vec![json_event(rejection.body)],
    })
}

/// Adds all deltas up, and sends the sum in `envelope`.
async fn collect_reply(
    mut reply: Reply,
    mut writer: DeltaWriter,
    envelope: Completion,
) -> Result<Response, Rejection> {
    let mut choices = writer.opening_deltas(&reply);
    if choices.is_empty() {
        choices = (0..reply.parsers.len()).map(|index| writer.empty_delta(index)).collect();
    }
    loop {
        let event = reply.next().await?;
        if let ParsedEvent::End(usage) = event {
            let choices = choices.into_iter().map(CompletionChoice::into_final).collect();
            return Ok(Json(Completion { choices, usage: Some(usage.into()), ..envelope }).into_response());
        }
        for delta in writer.deltas(&reply, event) {
            let index = delta.index;
            choices[index].append(delta);
        }
    }
}

fn json_event(value: impl Serialize) -> sse::Event {
    sse::Event::default().data(json!(value).to_string())
}
