//! Turns a reply's blocks into a response, and into the events of its stream.

use std::collections::HashMap;

use enginery_base::clock;
use enginery_base::http::Dialect;
use enginery_runtime::{FinishReason, Usage};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::item_id;
use super::request::OutputOptions;
use super::tools::{CUSTOM_INPUT, ToolOrigin};
use crate::blocks::{BlockEvent, BlockKind, BlockWriter, Ending};
use crate::conversation::parse_arguments;
use crate::fields::remove_nulls;
use crate::packed_reasoning;
use crate::reply::Reply;

/// It also repeats the settings of its request.
#[derive(Serialize, JsonSchema)]
pub struct ResponseObject {
    id: String,
    object: &'static str,
    created_at: i64,
    /// `in_progress`, `completed`, or `incomplete` if the reply has reached its limit.
    status: &'static str,
    error: (),
    incomplete_details: Option<Value>,
    model: String,
    /// Items of the types `reasoning`, `message`, `function_call` and `custom_tool_call`.
    output: Vec<Value>,
    usage: Option<Value>,
    #[serde(flatten)]
    echoed_fields: Map<String, Value>,
}

/// What an item's stream looks like, by its kind.
struct ItemEvents {
    id_prefix: &'static str,
    /// The start of the types of the events that carry its text.
    name: &'static str,
    /// The key under which the last of those events has the whole text.
    text_key: &'static str,
    /// The type of the content part that holds the text. A call has no parts.
    part_type: Option<&'static str>,
}

const REASONING: ItemEvents = ItemEvents {
    id_prefix: "rs",
    name: "response.reasoning_text",
    text_key: "text",
    part_type: Some("reasoning_text"),
};
const MESSAGE: ItemEvents = ItemEvents {
    id_prefix: "msg",
    name: "response.output_text",
    text_key: "text",
    part_type: Some("output_text"),
};
const FUNCTION_CALL: ItemEvents = ItemEvents {
    id_prefix: "fc",
    name: "response.function_call_arguments",
    text_key: "arguments",
    part_type: None,
};
const CUSTOM_CALL: ItemEvents = ItemEvents {
    id_prefix: "ctc",
    name: "response.custom_tool_call_input",
    text_key: "input",
    part_type: None,
};

pub struct ResponseWriter {
    /// The response, with the items that have ended.
    response: ResponseObject,
    tool_origins: HashMap<String, ToolOrigin>,
    packs_reasoning: bool,
    next_sequence_number: usize,
}

impl ResponseWriter {
    pub fn new(reply: &Reply, options: OutputOptions) -> Self {
        let OutputOptions { echoed_fields, tool_origins, packs_reasoning } = options;
        let response = ResponseObject {
            id: reply.id.clone(),
            object: "response",
            created_at: clock::now() / 1000,
            status: "in_progress",
            error: (),
            incomplete_details: None,
            model: reply.client_request.model.clone(),
            output: Vec::new(),
            usage: None,
            echoed_fields,
        };
        Self { response, tool_origins, packs_reasoning, next_sequence_number: 0 }
    }

    fn is_custom_call(&self, kind: &BlockKind) -> bool {
        matches!(kind, BlockKind::Call { name, .. } if self.tool_origins[name].is_custom)
    }

    fn events_of(&self, kind: &BlockKind) -> ItemEvents {
        match kind {
            BlockKind::Reasoning => REASONING,
            BlockKind::Text => MESSAGE,
            BlockKind::Call { .. } if self.is_custom_call(kind) => CUSTOM_CALL,
            BlockKind::Call { .. } => FUNCTION_CALL,
        }
    }

    fn open_item_id(&self, kind: &BlockKind) -> String {
        item_id(self.events_of(kind).id_prefix, &self.response.id, self.response.output.len())
    }

    /// The item for the open block. `text` is `None` as it starts.
    fn item(&self, kind: &BlockKind, text: Option<&str>) -> Value {
        let ItemEvents { text_key, part_type, .. } = self.events_of(kind);
        let parts = Vec::from_iter(part_type.zip(text).map(|(part_type, text)| part(part_type, text)));
        let mut item = match kind {
            BlockKind::Reasoning => {
                let packed = if self.packs_reasoning { text.map(packed_reasoning::pack) } else { None };
                json!({ "type": "reasoning", "summary": [], "content": parts, "encrypted_content": packed })
            }
            BlockKind::Text => json!({ "type": "message", "role": "assistant", "content": parts }),
            BlockKind::Call { id, name } => {
                let ToolOrigin { namespace, name, is_custom } = &self.tool_origins[name];
                let item_type = if *is_custom { "custom_tool_call" } else { "function_call" };
                let text = text.unwrap_or_default();
                json!({ "type": item_type, "call_id": id, "namespace": namespace, "name": name, text_key: text })
            }
        };
        remove_nulls(&mut item);
        item["id"] = self.open_item_id(kind).into();
        item["status"] = if text.is_some() { "completed" } else { "in_progress" }.into();
        item
    }

    /// Numbers an event. Its `type` comes first, which is how the store finds a stream's last event.
    fn event(&mut self, event_type: &str, key: &str, value: Value) -> Value {
        let sequence_number = self.next_sequence_number;
        self.next_sequence_number += 1;
        json!({ "type": event_type, "sequence_number": sequence_number, key: value })
    }

    fn item_event(&mut self, event_type: &str, item: Value) -> Value {
        let mut event = self.event(event_type, "item", item);
        event["output_index"] = self.response.output.len().into();
        event
    }

    /// An event about the text of the open item.
    fn content_event(&mut self, kind: &BlockKind, event_type: &str, key: &str, value: Value) -> Value {
        let mut event = self.event(event_type, key, value);
        event["item_id"] = self.open_item_id(kind).into();
        event["output_index"] = self.response.output.len().into();
        if self.events_of(kind).part_type.is_some() {
            event["content_index"] = 0.into();
        }
        if event_type.starts_with(MESSAGE.name) {
            event["logprobs"] = json!([]);
        }
        event
    }

    fn start_item(&mut self, kind: &BlockKind) -> Vec<Value> {
        let mut events = vec![self.item_event("response.output_item.added", self.item(kind, None))];
        if let Some(part_type) = self.events_of(kind).part_type {
            events.push(self.content_event(kind, "response.content_part.added", "part", part(part_type, "")));
        }
        events
    }

    fn delta(&mut self, kind: &BlockKind, text: &str) -> Value {
        let event_type = format!("{}.delta", self.events_of(kind).name);
        self.content_event(kind, &event_type, "delta", text.into())
    }

    fn end_item(&mut self, kind: &BlockKind, mut text: String) -> Vec<Value> {
        let mut events = Vec::new();
        // A custom tool's input is known only once the JSON around it is whole.
        if self.is_custom_call(kind) {
            if let Some(input) = parse_arguments(&text)[CUSTOM_INPUT].as_str() {
                text = input.into();
            }
            events.push(self.delta(kind, &text));
        }
        let ItemEvents { name, text_key, part_type, .. } = self.events_of(kind);
        events.push(self.content_event(kind, &format!("{name}.done"), text_key, text.as_str().into()));
        if let Some(part_type) = part_type {
            events.push(self.content_event(
                kind,
                "response.content_part.done",
                "part",
                part(part_type, &text),
            ));
        }
        let item = self.item(kind, Some(&text));
        events.push(self.item_event("response.output_item.done", item.clone()));
        self.response.output.push(item);
        events
    }

    fn end_response(&mut self, ending: &Ending) -> Value {
        let Usage { prompt, cached, completion, .. } = ending.usage;
        self.response.usage = Some(json!({
            "input_tokens": prompt,
            "input_tokens_details": { "cached_tokens": cached, "cache_write_tokens": 0 },
            "output_tokens": completion,
            "output_tokens_details": { "reasoning_tokens": ending.reasoning_tokens },
            "total_tokens": prompt + completion,
        }));
        self.response.status = "completed";
        if ending.finish == FinishReason::Length {
            self.response.status = "incomplete";
            self.response.incomplete_details = Some(json!({ "reason": "max_output_tokens" }));
            if let Some(last_item) = self.response.output.last_mut() {
                last_item["status"] = "incomplete".into();
            }
        }
        self.response_event(self.response.status)
    }

    fn response_event(&mut self, stage: &str) -> Value {
        self.event(&format!("response.{stage}"), "response", json!(self.response))
    }
}

fn part(part_type: &str, text: &str) -> Value {
    let mut part = json!({ "type": part_type, "text": text });
    if Some(part_type) == MESSAGE.part_type {
        part["annotations"] = json!([]);
    }
    part
}

impl BlockWriter for ResponseWriter {
    const DIALECT: Dialect = Dialect::Responses;
    const CALL_ID_PREFIX: &str = "call";

    fn opening(&mut self) -> Vec<Value> {
        vec![self.response_event("created"), self.response_event("in_progress")]
    }

    fn write(&mut self, event: BlockEvent) -> Vec<Value> {
        match event {
            BlockEvent::Start(kind) => self.start_item(&kind),
            BlockEvent::Delta(kind, _) if self.is_custom_call(&kind) => Vec::new(),
            BlockEvent::Delta(kind, text) => vec![self.delta(&kind, &text)],
            BlockEvent::End(kind, text) => self.end_item(&kind, text),
            BlockEvent::Done(ending) => vec![self.end_response(&ending)],
        }
    }

    fn into_body(self) -> Value {
        json!(self.response)
    }
}
