//! Turns a reply's blocks into the lines of Ollama's stream. A reply without a stream is one such line.

use std::time::{Instant, SystemTime};

use enginery_base::http::Dialect;
use enginery_runtime::FinishReason;
use serde_json::{Value, json};

use super::request::pack_context;
use crate::blocks::{BlockEvent, BlockKind, BlockWriter, Ending, arguments_object};
use crate::client_request::{ClientRequest, PromptInput};
use crate::conversation::{Message, Role};

#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    Chat,
    Generate,
}

/// What the model has said, in all or in one line.
#[derive(Default)]
struct Said {
    text: String,
    thinking: String,
    calls: Vec<Value>,
}

pub struct ChunkWriter {
    endpoint: Endpoint,
    model: String,
    /// The messages for the reply's `context`. Only a chat at `/api/generate` has them.
    history: Option<Vec<Message>>,
    said: Said,
    arrived: Instant,
    first_event: Option<Instant>,
    /// The fields that only the last line has.
    ending: Value,
}

impl ChunkWriter {
    pub fn new(endpoint: Endpoint, request: &ClientRequest, arrived: Instant) -> Self {
        let history = match &request.input {
            PromptInput::Chat(chat) if endpoint == Endpoint::Generate => Some(chat.messages.clone()),
            _ => None,
        };
        let model = request.model.clone();
        Self {
            endpoint,
            model,
            history,
            said: Said::default(),
            arrived,
            first_event: None,
            ending: json!({}),
        }
    }

    /// The reply to a request that only loads the model.
    pub fn loaded(mut self) -> Value {
        self.ending = json!({ "done": true, "done_reason": "load" });
        self.into_body()
    }

    fn line(&self, said: &Said) -> Value {
        let created_at = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let mut line = json!({ "model": self.model, "created_at": created_at });
        let holder = match self.endpoint {
            Endpoint::Chat => {
                line["message"] = json!({ "role": "assistant", "content": said.text });
                &mut line["message"]
            }
            Endpoint::Generate => {
                line["response"] = said.text.as_str().into();
                &mut line
            }
        };
        if !said.thinking.is_empty() {
            holder["thinking"] = said.thinking.as_str().into();
        }
        if !said.calls.is_empty() {
            holder["tool_calls"] = said.calls.clone().into();
        }
        line["done"] = false.into();
        for (key, value) in self.ending.as_object().into_iter().flatten() {
            line[key] = value.clone();
        }
        line
    }

    fn end(&mut self, ending: &Ending, first_event: Instant) {
        let prompt_nanoseconds = (first_event - self.arrived).as_nanos() as u64;
        let reply_nanoseconds = first_event.elapsed().as_nanos() as u64;
        self.ending = json!({
            "done": true,
            "done_reason": if ending.finish == FinishReason::Length { "length" } else { "stop" },
            "total_duration": prompt_nanoseconds + reply_nanoseconds,
            "load_duration": 0,
            "prompt_eval_count": ending.usage.prompt,
            "prompt_eval_duration": prompt_nanoseconds,
            "eval_count": ending.usage.completion,
            "eval_duration": reply_nanoseconds,
        });
        if let Some(mut messages) = self.history.take() {
            messages.push(Message::new(Role::Assistant, self.said.text.as_str()));
            self.ending["context"] = pack_context(&messages);
        }
    }
}

impl BlockWriter for ChunkWriter {
    const DIALECT: Dialect = Dialect::Ollama;
    const CALL_ID_PREFIX: &str = "call";

    fn opening(&mut self) -> Vec<Value> {
        Vec::new()
    }

    fn write(&mut self, event: BlockEvent) -> Vec<Value> {
        let first_event = *self.first_event.get_or_insert_with(Instant::now);
        let mut new = Said::default();
        match event {
            BlockEvent::Delta(BlockKind::Text, text) => new.text = text,
            BlockEvent::Delta(BlockKind::Reasoning, text) => new.thinking = text,
            // Ollama sends a call whole.
            BlockEvent::End(BlockKind::Call { id, name }, arguments) => {
                let index = self.said.calls.len();
                let function =
                    json!({ "index": index, "name": name, "arguments": arguments_object(&arguments) });
                new.calls.push(json!({ "id": id, "function": function }));
            }
            BlockEvent::Done(ending) => self.end(&ending, first_event),
            BlockEvent::Start(_) | BlockEvent::Delta(..) | BlockEvent::End(..) => return Vec::new(),
        }
        let line = self.line(&new);
        self.said.text += &new.text;
        self.said.thinking += &new.thinking;
        self.said.calls.extend(new.calls);
        vec![line]
    }

    fn into_body(self) -> Value {
        self.line(&self.said)
    }
}
