//! Turns a reply's blocks into Anthropic's message, and into the events of its stream.

use enginery_base::http::Dialect;
use enginery_runtime::{FinishReason, Usage};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use crate::blocks::{BlockEvent, BlockKind, BlockWriter, Ending, arguments_object};
use crate::packed_reasoning;
use crate::reply::Reply;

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
    Thinking { thinking: String, signature: String },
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
    /// The message, with the blocks that have ended.
    message: MessagesReply,
    /// Whether the reasoning goes into a block's signature in place of its text.
    omits_thinking: bool,
}

impl MessageWriter {
    pub fn new(reply: &Reply, omits_thinking: bool) -> Self {
        let input_tokens = reply.usage_so_far().prompt;
        let message = MessagesReply {
            id: reply.id.clone(),
            r#type: "message",
            role: "assistant",
            model: reply.client_request.model.clone(),
            content: Vec::new(),
            stop_reason: None,
            stop_sequence: None,
            usage: Counts { input_tokens, cache_read_input_tokens: 0, output_tokens: 0 },
        };
        Self { message, omits_thinking }
    }

    fn delta_event(&self, delta: Value) -> Value {
        json!({ "type": "content_block_delta", "index": self.message.content.len(), "delta": delta })
    }

    fn start_block(&self, kind: BlockKind) -> Value {
        let block = match kind {
            BlockKind::Text => Block::Text { text: String::new() },
            BlockKind::Reasoning => Block::Thinking { thinking: String::new(), signature: String::new() },
            BlockKind::Call { id, name } => Block::ToolUse { id, name, input: json!({}) },
        };
        json!({ "type": "content_block_start", "index": self.message.content.len(), "content_block": block })
    }

    fn extend_block(&self, kind: &BlockKind, text: &str) -> Option<Value> {
        let delta = match kind {
            BlockKind::Text => json!({ "type": "text_delta", "text": text }),
            BlockKind::Reasoning if self.omits_thinking => return None,
            BlockKind::Reasoning => json!({ "type": "thinking_delta", "thinking": text }),
            BlockKind::Call { .. } => json!({ "type": "input_json_delta", "partial_json": text }),
        };
        Some(self.delta_event(delta))
    }

    fn end_block(&mut self, kind: BlockKind, text: String) -> Vec<Value> {
        let mut events = Vec::new();
        let block = match kind {
            BlockKind::Text => Block::Text { text },
            BlockKind::Reasoning if self.omits_thinking => {
                let signature = packed_reasoning::pack(&text);
                events.push(self.delta_event(json!({ "type": "signature_delta", "signature": signature })));
                Block::Thinking { thinking: String::new(), signature }
            }
            BlockKind::Reasoning => Block::Thinking { thinking: text, signature: String::new() },
            BlockKind::Call { id, name } => Block::ToolUse { id, name, input: arguments_object(&text) },
        };
        events.push(json!({ "type": "content_block_stop", "index": self.message.content.len() }));
        self.message.content.push(block);
        events
    }

    fn end_message(&mut self, ending: Ending) -> Vec<Value> {
        let MessagesReply { stop_reason, stop_sequence, usage, .. } = &mut self.message;
        *stop_reason = Some(match ending.finish {
            FinishReason::Length => "max_tokens",
            FinishReason::StopText(text) => {
                *stop_sequence = Some(text);
                "stop_sequence"
            }
            FinishReason::EndToken if ending.has_called => "tool_use",
            FinishReason::EndToken => "end_turn",
        });
        let Usage { prompt, cached, completion, .. } = ending.usage;
        *usage = Counts {
            input_tokens: prompt - cached,
            cache_read_input_tokens: cached,
            output_tokens: completion,
        };
        let delta = json!({ "stop_reason": stop_reason, "stop_sequence": stop_sequence });
        vec![
            json!({ "type": "message_delta", "delta": delta, "usage": usage }),
            json!({ "type": "message_stop" }),
        ]
    }
}

impl BlockWriter for MessageWriter {
    const DIALECT: Dialect = Dialect::Anthropic;
    const CALL_ID_PREFIX: &str = "toolu";

    fn opening(&mut self) -> Vec<Value> {
        vec![json!({ "type": "message_start", "message": self.message })]
    }

    fn write(&mut self, event: BlockEvent) -> Vec<Value> {
        match event {
            BlockEvent::Start(kind) => vec![self.start_block(kind)],
            BlockEvent::Delta(kind, text) => Vec::from_iter(self.extend_block(&kind, &text)),
            BlockEvent::End(kind, text) => self.end_block(kind, text),
            BlockEvent::Done(ending) => self.end_message(ending),
        }
    }

    fn into_body(self) -> Value {
        json!(self.message)
    }
}
