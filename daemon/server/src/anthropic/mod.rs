//! Anthropic's messages, whole or streamed.

pub(crate) mod request;

use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response, sse};
use enginery_base::http::Rejection;
use enginery_model::exact_json;
use enginery_runtime::{Finish, Usage};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

pub use self::request::MessagesRequest;
use crate::Engine;
use crate::fields::invalid;
use crate::markup::{Said, call_id};
use crate::reply::{Heard, Reply};

#[derive(Serialize, JsonSchema)]
pub struct MessagesReply {
    id: String,
    r#type: &'static str,
    role: &'static str,
    model: String,
    content: Vec<Block>,
    /// `end_turn`, `max_tokens`, `stop_sequence` or `tool_use`.
    stop_reason: Option<&'static str>,
    stop_sequence: Option<String>,
    usage: Counts,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block {
    Text { text: String },
    Thinking { thinking: String, signature: &'static str },
    ToolUse { id: String, name: String, input: Value },
}

#[derive(Serialize, JsonSchema)]
struct Counts {
    /// Without those from the prefix cache.
    input_tokens: usize,
    cache_read_input_tokens: usize,
    output_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
pub struct Counted {
    input_tokens: usize,
}

pub async fn count(State(engine): State<Arc<Engine>>, body: Body) -> Result<Json<Counted>, Rejection> {
    let count = |engine: Arc<Engine>, body: &[u8]| engine.tokens(request::parse(body)?);
    Ok(Json(Counted { input_tokens: engine.read(body, count).await?.len() }))
}

pub async fn messages(
    State(engine): State<Arc<Engine>>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Rejection> {
    let arrived = Instant::now();
    let start = move |engine, body: &[u8]| {
        let ask = request::parse(body)?;
        ask.request.settings.max_new_tokens.ok_or_else(|| invalid("max_tokens", "is missing"))?;
        Reply::start(engine, &headers, arrived, ask, "msg_")
    };
    let mut reply = engine.read(body, start).await?;
    let message = MessagesReply {
        id: reply.id.clone(),
        r#type: "message",
        role: "assistant",
        model: reply.ask.model.clone(),
        content: Vec::new(),
        stop_reason: None,
        stop_sequence: None,
        usage: Counts { input_tokens: reply.prompt.len(), cache_read_input_tokens: 0, output_tokens: 0 },
    };
    let mut writer = Writer { message, arguments: String::new() };
    if reply.ask.stream {
        let event = |data: Value| {
            sse::Event::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string())
        };
        let opening = event(json!({ "type": "message_start", "message": writer.message }));
        return Ok(reply.stream(vec![opening], move |reply, heard| {
            let events = heard
                .map_or_else(|rejection| vec![rejection.for_anthropic()], |heard| writer.hear(reply, heard));
            events.into_iter().map(event).collect()
        }));
    }
    loop {
        let heard = reply.next().await?;
        let is_last = matches!(heard, Heard::End(_));
        writer.hear(&reply, heard);
        if is_last {
            let body = exact_json::to_string(&json!(writer.message));
            return Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response());
        }
    }
}

/// Builds the whole message, and gives the events of a stream on the way.
struct Writer {
    message: MessagesReply,
    /// Of the open call.
    arguments: String,
}

impl Writer {
    fn hear(&mut self, reply: &Reply, heard: Heard) -> Vec<Value> {
        let mut events = Vec::new();
        match heard {
            Heard::Prompt(_) => {}
            Heard::Part { said, finish, .. } => {
                said.into_iter().for_each(|said| self.add(reply, said, &mut events));
                (self.message.stop_reason, self.message.stop_sequence) = match finish {
                    None => (None, None),
                    Some(Finish::Length) => (Some("max_tokens"), None),
                    Some(Finish::StopText(text)) => (Some("stop_sequence"), Some(text)),
                    Some(Finish::EndToken) => {
                        (Some(if reply.readers[0].has_called() { "tool_use" } else { "end_turn" }), None)
                    }
                };
            }
            Heard::End(Usage { prompt, cached, completion, .. }) => {
                events.extend(self.close());
                let MessagesReply { stop_reason, stop_sequence, usage, .. } = &mut self.message;
                *usage = Counts {
                    input_tokens: prompt - cached,
                    cache_read_input_tokens: cached,
                    output_tokens: completion,
                };
                let delta = json!({ "stop_reason": stop_reason, "stop_sequence": stop_sequence });
                events.extend([
                    json!({ "type": "message_delta", "delta": delta, "usage": usage }),
                    json!({ "type": "message_stop" }),
                ]);
            }
        }
        events
    }

    fn add(&mut self, reply: &Reply, said: Said, events: &mut Vec<Value>) {
        let new = match (&said, self.message.content.last()) {
            (Said::Text(_), Some(Block::Text { .. }))
            | (Said::Reasoning(_), Some(Block::Thinking { .. }))
            | (Said::Arguments(_), _) => None,
            (Said::Text(_), _) => Some(Block::Text { text: String::new() }),
            (Said::Reasoning(_), _) => Some(Block::Thinking { thinking: String::new(), signature: "" }),
            (Said::Call(name), _) => {
                let id =
                    reply.readers[0].shape.calls.map(|calls| call_id(calls, "toolu")).unwrap_or_default();
                Some(Block::ToolUse { id, name: name.clone(), input: json!({}) })
            }
        };
        if let Some(block) = new {
            events.extend(self.close());
            events.push(json!({ "type": "content_block_start", "index": self.message.content.len(), "content_block": block }));
            self.message.content.push(block);
        }
        let (all, more, kind, key) = match (said, self.message.content.last_mut()) {
            (Said::Text(more), Some(Block::Text { text })) => (text, more, "text_delta", "text"),
            (Said::Reasoning(more), Some(Block::Thinking { thinking, .. })) => {
                (thinking, more, "thinking_delta", "thinking")
            }
            (Said::Arguments(more), _) => (&mut self.arguments, more, "input_json_delta", "partial_json"),
            _ => return,
        };
        *all += &more;
        let index = self.message.content.len() - 1;
        events.push(
            json!({ "type": "content_block_delta", "index": index, "delta": { "type": kind, key: more } }),
        );
    }

    fn close(&mut self) -> Option<Value> {
        if let Block::ToolUse { input, .. } = self.message.content.last_mut()? {
            let text = std::mem::take(&mut self.arguments);
            *input = exact_json::parse(&text)
                .ok()
                .filter(Value::is_object)
                .unwrap_or_else(|| json!({ "INVALID_JSON": text }));
        }
        Some(json!({ "type": "content_block_stop", "index": self.message.content.len() - 1 }))
    }
}
