//! The handlers of `/v1/messages` and `/v1/messages/count_tokens`.

use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response, sse};
use enginery_base::http::Rejection;
use enginery_model::exact_json;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use super::request;
use super::writer::MessageWriter;
use crate::engine::Engine;
use crate::fields::invalid_field;
use crate::reply::{ParsedEvent, Reply};

#[derive(Serialize, JsonSchema)]
pub struct Counted {
    input_tokens: usize,
}

pub async fn count_tokens(State(engine): State<Arc<Engine>>, body: Body) -> Result<Json<Counted>, Rejection> {
    let tokenize = |engine: Arc<Engine>, body: &[u8]| engine.tokenize(request::parse(body)?);
    Ok(Json(Counted { input_tokens: engine.process_body(body, tokenize).await?.len() }))
}

pub async fn messages(
    State(engine): State<Arc<Engine>>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Rejection> {
    let arrived = Instant::now();
    let start = move |engine, body: &[u8]| {
        let parsed = request::parse(body)?;
        if parsed.request.settings.max_new_tokens.is_none() {
            return Err(invalid_field("max_tokens", "is missing"));
        }
        Reply::start(engine, &headers, arrived, parsed, "msg_")
    };
    let mut reply = engine.process_body(body, start).await?;
    let mut writer = MessageWriter::new(&reply);
    if reply.client_request.stream {
        let opening = named_event(json!({ "type": "message_start", "message": writer.message }));
        return Ok(reply.stream(vec![opening], move |reply, event| match event {
            Ok(event) => writer.write(reply, event).into_iter().map(named_event).collect(),
            Err(rejection) => vec![named_event(rejection.anthropic_body())],
        }));
    }
    loop {
        let event = reply.next().await?;
        let is_last = matches!(event, ParsedEvent::End(_));
        writer.write(&reply, event);
        if is_last {
            let body = exact_json::to_string(&json!(writer.message));
            return Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response());
        }
    }
}

/// Anthropic names each server-sent event after the `type` in its data.
fn named_event(data: Value) -> sse::Event {
    sse::Event::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string())
}
