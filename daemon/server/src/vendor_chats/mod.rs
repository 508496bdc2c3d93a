//! Checks a chat before it goes to another runtime's server, which renders and tokenizes the chat by itself.
//!
//! Such a server takes any text that spells a special token for that token, so a chat with such a text is refused. If
//! the template would leave out a message, the chat is rewritten, as for the embedded runtime.

mod anthropic;
mod body;
mod openai;

use std::path::Path;
use std::sync::Arc;

use enginery_artifact::LaunchSettings;
use enginery_base::error::Result;
use enginery_base::http::Rejection;
use enginery_model::Files;
use enginery_model::text::TextProcessor;
use serde_json::{Value, json};

use self::body::RequestBody;
use crate::prompt::PromptBuilder;

pub struct VendorChatChecker {
    prompt_builder: PromptBuilder,
}

impl VendorChatChecker {
    /// Loads the export's tokenizer and template, which its server uses too. The call blocks.
    pub fn load(folder: &Path, launch: &LaunchSettings) -> Result<Self> {
        let files = Files::in_folder(folder)?;
        let text = Arc::new(TextProcessor::load(&files, None)?);
        Ok(Self { prompt_builder: PromptBuilder::new(text, launch)? })
    }

    /// Checks a chat, and rewrites it if needed, which blocks. Any other request is left for the server to judge.
    pub fn prepare(&self, route: &str, request: &mut RequestBody) -> Result<(), Rejection> {
        let is_chat = request.get("messages").is_some_and(Value::is_array);
        if !is_chat {
            return Ok(());
        }
        if route.starts_with("/v1/messages") {
            self.stop_at_turn_ends(request, "stop_sequences");
            anthropic::fit_to_template(request, &self.prompt_builder)
        } else {
            self.stop_at_turn_ends(request, "stop");
            openai::fit_to_template(request, &self.prompt_builder)
        }
    }

    /// Adds the texts that end a turn to the request's stop strings, since an export's files can name only single
    /// tokens as the end of a turn.
    fn stop_at_turn_ends(&self, request: &mut RequestBody, stop_field: &str) {
        let turn_ends = &self.prompt_builder.text.ends.texts;
        if turn_ends.is_empty() || request.get("ignore_eos") == Some(&Value::Bool(true)) {
            return;
        }
        let mut stops = match request.remove(stop_field) {
            None | Some(Value::Null) => Vec::new(),
            Some(Value::Array(stops)) => stops,
            Some(stop) => vec![stop],
        };
        stops.extend(turn_ends.iter().map(|text| json!(text)));
        request.insert(stop_field.into(), stops.into());
    }
}
