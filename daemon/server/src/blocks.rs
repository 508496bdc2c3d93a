//! A reply as a series of blocks: reasoning, text and tool calls. The dialects that have a single choice are written
//! from these.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response, sse};
use enginery_base::http::{Dialect, JSON_LINES, Rejection};
use enginery_model::exact_json;
use enginery_model::text::reply::Segment;
use enginery_runtime::{FinishReason, Usage};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use crate::reply::{ParsedEvent, Reply, sse_response};

#[derive(Clone, PartialEq)]
pub enum BlockKind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

pub enum BlockEvent {
    Start(BlockKind),
    /// More of the open block's text. A call's text is the JSON of its arguments.
    Delta(BlockKind, String),
    /// The block has ended, with this as its whole text.
    End(BlockKind, String),
    Done(Ending),
}

pub struct Ending {
    pub finish: FinishReason,
    /// Whether the reply has a call, and its last call is not cut short.
    pub has_called: bool,
    pub usage: Usage,
    pub reasoning_tokens: usize,
}

/// Writes a reply in one dialect.
pub trait BlockWriter: Send + 'static {
    const DIALECT: Dialect;
    const CALL_ID_PREFIX: &str;

    /// The events with which a stream begins.
    fn opening(&mut self) -> Vec<Value>;

    /// Adds an event to the reply, and returns what a stream sends for it.
    fn write(&mut self, event: BlockEvent) -> Vec<Value>;

    /// The reply after its last event, for a client that has asked for no stream.
    fn into_body(self) -> Value;
}

/// Answers with a stream or with the whole reply, as the client has asked.
pub async fn respond<W: BlockWriter>(reply: Reply, mut writer: W) -> Result<Response, Rejection> {
    let is_stream = reply.client_request.stream;
    let mut splitter = BlockSplitter::new(W::CALL_ID_PREFIX);
    let events = reply.map_events(move |reply, event| match event {
        Ok(event) => splitter.split(reply, event).into_iter().map(Ok).collect(),
        Err(rejection) => vec![Err(rejection)],
    });
    if is_stream {
        return Ok(stream_blocks(events, writer));
    }
    let mut events = std::pin::pin!(events);
    while let Some(event) = events.try_next().await? {
        writer.write(event);
    }
    let body = exact_json::to_string(&writer.into_body());
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

fn stream_blocks<W: BlockWriter>(
    events: impl Stream<Item = Result<BlockEvent, Rejection>> + Send + 'static,
    mut writer: W,
) -> Response {
    let opening = writer.opening();
    let rest = events.flat_map(move |event| match event {
        Ok(event) => stream::iter(writer.write(event)),
        Err(rejection) => stream::iter(vec![W::DIALECT.error_event(&rejection)]),
    });
    let values = stream::iter(opening).chain(rest);
    if W::DIALECT == Dialect::Ollama {
        let lines = values.map(|value| Ok::<_, Infallible>(exact_json::to_string(&value) + "\n"));
        return ([(header::CONTENT_TYPE, JSON_LINES)], Body::from_stream(lines)).into_response();
    }
    // Each event is named after the `type` in its data.
    sse_response(values.map(|data| {
        let name = data["type"].as_str().unwrap_or_default();
        sse::Event::default().event(name).data(exact_json::to_string(&data))
    }))
}

/// A call's arguments for the dialects in which they must be an object. Any other text is wrapped in one.
pub fn arguments_object(text: &str) -> Value {
    match exact_json::parse(text) {
        Ok(arguments) if arguments.is_object() => arguments,
        _ => json!({ "INVALID_JSON": text }),
    }
}

/// Groups a reply's segments into blocks.
struct BlockSplitter {
    call_id_prefix: &'static str,
    open_kind: Option<BlockKind>,
    open_text: String,
    finish: FinishReason,
    reasoning_tokens: usize,
}

impl BlockSplitter {
    fn new(call_id_prefix: &'static str) -> Self {
        Self {
            call_id_prefix,
            open_kind: None,
            open_text: String::new(),
            finish: FinishReason::EndToken,
            reasoning_tokens: 0,
        }
    }

    fn split(&mut self, reply: &Reply, event: ParsedEvent) -> Vec<BlockEvent> {
        let mut events = Vec::new();
        match event {
            ParsedEvent::PromptLogprobs { .. } => {}
            ParsedEvent::Token { segments, finish, .. } => {
                for segment in segments {
                    self.add_segment(reply, segment, &mut events);
                }
                if let Some(finish) = finish {
                    self.finish = finish;
                }
            }
            ParsedEvent::End(usage) => {
                events.extend(self.close());
                events.push(BlockEvent::Done(Ending {
                    finish: self.finish.clone(),
                    has_called: reply.parsers[0].has_called(),
                    usage,
                    reasoning_tokens: self.reasoning_tokens,
                }));
            }
        }
        events
    }

    fn add_segment(&mut self, reply: &Reply, segment: Segment, events: &mut Vec<BlockEvent>) {
        let text = match segment {
            Segment::Reasoning(text) => {
                // Reasoning comes first, so all tokens so far are part of it.
                self.reasoning_tokens = reply.usage_so_far().completion;
                self.open(BlockKind::Reasoning, events);
                text
            }
            Segment::Text(text) => {
                self.open(BlockKind::Text, events);
                text
            }
            Segment::Call(name) => {
                let id = reply.new_call_id(self.call_id_prefix);
                self.open(BlockKind::Call { id, name }, events);
                return;
            }
            Segment::Arguments(text) => text,
        };
        if let Some(kind) = &self.open_kind {
            self.open_text += &text;
            events.push(BlockEvent::Delta(kind.clone(), text));
        }
    }

    /// Starts a block, unless the open one is of this kind.
    fn open(&mut self, kind: BlockKind, events: &mut Vec<BlockEvent>) {
        if self.open_kind.as_ref() != Some(&kind) {
            events.extend(self.close());
            events.push(BlockEvent::Start(kind.clone()));
            self.open_kind = Some(kind);
        }
    }

    fn close(&mut self) -> Option<BlockEvent> {
        Some(BlockEvent::End(self.open_kind.take()?, std::mem::take(&mut self.open_text)))
    }
}
