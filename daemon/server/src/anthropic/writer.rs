//! Turns a reply's events into Anthropic's message, and into the events of its stream.

use enginery_model::exact_json;
use enginery_runtime::{FinishReason, Usage};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use crate::markup::Segment;
use crate::reply::{ParsedEvent, Reply};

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
    /// This leaves out the tokens that came from the prefix cache.
    input_tokens: usize,
    cache_read_input_tokens: usize,
    output_tokens: usize,
}

pub struct MessageWriter {
    /// The message so far.
    pub message: MessagesReply,
    /// The JSON so far of the arguments of the call that is open.
    arguments: String,
}

impl MessageWriter {
    pub fn new(reply: &Reply) -> Self {
        let message = MessagesReply {
            id: reply.id.clone(),
            r#type: "message",
            role: "assistant",
            model: reply.client_request.model.clone(),
            content: Vec::new(),
            stop_reason: None,
            stop_sequence: None,
            usage: Counts { input_tokens: reply.prompt.len(), cache_read_input_tokens: 0, output_tokens: 0 },
        };
        Self { message, arguments: String::new() }
    }

    /// Adds an event to the message, and returns the events that a stream sends for it.
    pub fn write(&mut self, reply: &Reply, event: ParsedEvent) -> Vec<Value> {
        let mut events = Vec::new();
        match event {
            ParsedEvent::PromptLogprobs(_) => {}
            ParsedEvent::Token { segments, finish, .. } => {
                for segment in segments {
                    self.open_block_if_needed(reply, &segment, &mut events);
                    events.extend(self.append_to_block(segment));
                }
                if let Some(finish) = finish {
                    self.set_stop_reason(reply, finish);
                }
            }
            ParsedEvent::End(Usage { prompt, cached, completion, .. }) => {
                events.extend(self.close_block());
                let MessagesReply { stop_reason, stop_sequence, usage, .. } = &mut self.message;
                *usage = Counts {
                    input_tokens: prompt - cached,
                    cache_read_input_tokens: cached,
                    output_tokens: completion,
                };
                let delta = json!({ "stop_reason": stop_reason, "stop_sequence": stop_sequence });
                events.push(json!({ "type": "message_delta", "delta": delta, "usage": usage }));
                events.push(json!({ "type": "message_stop" }));
            }
        }
        events
    }

    fn set_stop_reason(&mut self, reply: &Reply, finish: FinishReason) {
        let reason = match finish {
            FinishReason::Length => "max_tokens",
            FinishReason::StopText(text) => {
                self.message.stop_sequence = Some(text);
                "stop_sequence"
            }
            FinishReason::EndToken if reply.parsers[0].has_called() => "tool_use",
            FinishReason::EndToken => "end_turn",
        };
        self.message.stop_reason = Some(reason);
    }

    /// Starts a block, unless the segment continues the last one.
    fn open_block_if_needed(&mut self, reply: &Reply, segment: &Segment, events: &mut Vec<Value>) {
        let block = match (segment, self.message.content.last()) {
            (Segment::Text(_), Some(Block::Text { .. }))
            | (Segment::Reasoning(_), Some(Block::Thinking { .. }))
            | (Segment::Arguments(_), _) => return,
            (Segment::Text(_), _) => Block::Text { text: String::new() },
            (Segment::Reasoning(_), _) => Block::Thinking { thinking: String::new(), signature: "" },
            (Segment::Call(name), _) => {
                let id = reply.parsers[0].shape.new_call_id("toolu").unwrap_or_default();
                Block::ToolUse { id, name: name.clone(), input: json!({}) }
            }
        };
        events.extend(self.close_block());
        let index = self.message.content.len();
        events.push(json!({ "type": "content_block_start", "index": index, "content_block": block }));
        self.message.content.push(block);
    }

    fn append_to_block(&mut self, segment: Segment) -> Option<Value> {
        let delta = match (segment, self.message.content.last_mut()) {
            (Segment::Text(more), Some(Block::Text { text })) => {
                text.push_str(&more);
                json!({ "type": "text_delta", "text": more })
            }
            (Segment::Reasoning(more), Some(Block::Thinking { thinking, .. })) => {
                thinking.push_str(&more);
                json!({ "type": "thinking_delta", "thinking": more })
            }
            (Segment::Arguments(more), _) => {
                self.arguments.push_str(&more);
                json!({ "type": "input_json_delta", "partial_json": more })
            }
            _ => return None,
        };
        let index = self.message.content.len() - 1;
        Some(json!({ "type": "content_block_delta", "index": index, "delta": delta }))
    }

    /// Ends the last block, if there is one. A call's `input` must be an object, so other text is wrapped in one.
    fn close_block(&mut self) -> Option<Value> {
        if let Block::ToolUse { input, .. } = self.message.content.last_mut()? {
            let text = std::mem::take(&mut self.arguments);
            *input = match exact_json::parse(&text) {
                Ok(arguments) if arguments.is_object() => arguments,
                _ => json!({ "INVALID_JSON": text }),
            };
        }
        Some(json!({ "type": "content_block_stop", "index": self.message.content.len() - 1 }))
    }
}
