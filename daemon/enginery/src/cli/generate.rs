//! `enginery generate`: one prompt, one reply.

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::Args;
use enginery_base::error::{Error, Result};
use enginery_model::text::Message;
use serde_json::json;
use tokio::io::AsyncReadExt;

use super::daemon_client::DaemonClient;
use super::exit::CommandResult;
use super::model_client::ModelClient;
use super::options::StateOption;
use super::settings::GenerationFlags;

/// This is one byte more than a request may have, so that the server reports the limit.
const MAX_INPUT_BYTES: u64 = (4 << 20) + 1;

#[derive(Args)]
pub struct GenerateCommand {
    /// A job's name or alias, or a Hub id (owner/name) to build and run here [default: `default`, or the only job]
    model: Option<String>,
    /// The text to continue [default: standard input]
    #[arg(group = "input")]
    text: Option<String>,
    /// The text to continue, for when no model is named
    #[arg(long, short, value_name = "TEXT", group = "input")]
    prompt: Option<String>,
    /// Token ids in place of a text
    #[arg(long, value_name = "ID,ID", value_delimiter = ',', group = "input")]
    prompt_ids: Vec<u32>,
    /// Send the text as a message, through the chat template
    #[arg(long, conflicts_with_all = ["prompt_ids", "echo"])]
    chat: bool,
    /// The system message
    #[arg(long, value_name = "TEXT", requires = "chat")]
    system: Option<String>,
    /// How many replies to give; with a beam search, the best ones
    #[arg(long, short, value_name = "N")]
    n: Option<u32>,
    /// Put the prompt before the reply
    #[arg(long)]
    echo: bool,
    /// With --json: each token's log-probability, and those of the N likeliest tokens
    #[arg(long, value_name = "N")]
    logprobs: Option<u32>,
    #[command(flatten)]
    state: StateOption,
    #[command(flatten)]
    settings: GenerationFlags,
}

impl GenerateCommand {
    pub async fn run(self, daemon: DaemonClient, json: bool) -> CommandResult {
        if self.logprobs.is_some() && !json {
            return Err(Error::usage("--logprobs shows only in JSON", "add --json"));
        }
        let mut body = self.settings.to_request_fields()?;
        body["n"] = json!(self.n);
        body["echo"] = json!(self.echo);
        body["logprobs"] = json!(self.logprobs);
        if !self.prompt_ids.is_empty() {
            body["prompt"] = json!(self.prompt_ids);
        } else if self.chat {
            let mut messages: Vec<_> = self.system.iter().map(|text| Message::new("system", text)).collect();
            messages.push(Message::new("user", &self.prompt_text().await?));
            body["messages"] = json!(messages);
        } else {
            body["prompt"] = json!(self.prompt_text().await?);
        }
        let client = ModelClient::open(daemon, self.model, &self.state).await?;
        client.reply(body, json).await?;
        Ok(ExitCode::SUCCESS)
    }

    /// Takes the prompt from the arguments, or else from a pipe.
    async fn prompt_text(&self) -> Result<String> {
        if let Some(text) = self.text.as_ref().or(self.prompt.as_ref()) {
            return Ok(text.clone());
        }
        let mut bytes = Vec::new();
        if !std::io::stdin().is_terminal() {
            // What cannot be read counts as no prompt.
            let _ = tokio::io::stdin().take(MAX_INPUT_BYTES).read_to_end(&mut bytes).await;
        }
        if bytes.is_empty() {
            // The model is named in the error, since a lone argument may have been meant as the prompt.
            let message = match &self.model {
                Some(name) => format!("there is no prompt for the model `{name}`"),
                None => "there is no prompt".into(),
            };
            return Err(Error::usage(
                message,
                "give it after the model's name, with --prompt, or on standard input",
            ));
        }
        Ok(String::from_utf8_lossy(&bytes).into())
    }
}
