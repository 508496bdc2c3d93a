//! The handlers of `/v1/chat/completions` and `/v1/completions`.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response, sse};
use enginery_base::clock;
use enginery_base::http::Rejection;
use enginery_runtime::Usage;
use serde::Serialize;
use serde_json::json;

use super::request::{CompletionRequest, Endpoint, StreamUsage, parse_completion};
use super::wire::{Completion, CompletionChoice};
use super::writer::DeltaWriter;
use crate::engine::Engine;
use crate::fields::Fields;
use crate::headers::Arrival;
use crate::reply::{ParsedEvent, Reply, sse_response};

pub async fn chat(
    State(engine): State<Arc<Engine>>,
    arrival: Arrival,
    body: Body,
) -> Result<Response, Rejection> {
    respond(engine, arrival, body, Endpoint::Chat).await
}

pub async fn complete(
    State(engine): State<Arc<Engine>>,
    arrival: Arrival,
    body: Body,
) -> Result<Response, Rejection> {
    respond(engine, arrival, body, Endpoint::Plain).await
}

async fn respond(
    engine: Arc<Engine>,
    arrival: Arrival,
    body: Body,
    endpoint: Endpoint,
) -> Result<Response, Rejection> {
    let start = move |engine, fields: &mut Fields| {
        let CompletionRequest { request, stream_usage } = parse_completion(fields, endpoint)?;
        let id_prefix = if endpoint == Endpoint::Chat { "chatcmpl-" } else { "cmpl-" };
        let reply = Reply::start(engine, arrival, request, id_prefix)?;
        Ok((reply, stream_usage))
    };
    let (ignored, (reply, stream_usage)) = engine.process_body(body, start).await?;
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
    let response = if is_stream {
        stream_reply(reply, writer, envelope, stream_usage)
    } else {
        collect_reply(reply, writer, envelope).await?
    };
    Ok((ignored, response).into_response())
}

/// Sends each delta in a copy of `envelope`.
fn stream_reply(
    reply: Reply,
    mut writer: DeltaWriter,
    envelope: Completion,
    stream_usage: StreamUsage,
) -> Response {
    let chunk = move |choices, usage: Option<Usage>| {
        json_event(Completion { choices, usage: usage.map(Into::into), ..envelope.clone() })
    };
    // These wait for the first event, since clients take the first chunk for the first token.
    let mut opening = writer.opening_deltas(&reply);
    sse_response(reply.map_events(move |reply, event| {
        let event = match event {
            Ok(event) => event,
            Err(rejection) => return vec![json_event(rejection.body)],
        };
        let total = if let ParsedEvent::End(usage) = event { Some(usage) } else { None };
        let so_far =
            if stream_usage == StreamUsage::InEveryChunk { Some(reply.usage_so_far()) } else { None };
        let deltas = opening.drain(..).chain(writer.deltas(reply, event));
        let mut events: Vec<sse::Event> = deltas.map(|delta| chunk(vec![delta], so_far)).collect();
        if total.is_some() {
            if stream_usage != StreamUsage::Never {
                events.push(chunk(Vec::new(), total));
            }
            events.push(sse::Event::default().data("[DONE]"));
        }
        events
    }))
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
