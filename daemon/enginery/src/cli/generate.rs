//! `enginery generate`: one prompt, one reply.

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::Args;
use enginery_base::error::{Error, Result};
use enginery_model::text::Message;
use serde_json::json;
use tokio::io::AsyncReadExt;

use super::remote::Remote;
use super::settings::Settings;
use super::talk::Talk;
use super::{Outcome, StateFolder};

/// One more than a request may have, so that the server tells of the limit.
const MAX_INPUT_BYTES: u64 = (4 << 20) + 1;

#[derive(Args)]
pub struct Generate {
    /// A job's name or alias, or a Hub id (owner/name) to build and run here [default: `default`, or the only job]
    model: Option<String>,
    /// The text to go on with [default: standard input]
    #[arg(group = "input")]
    text: Option<String>,
    /// The same, where the model is not named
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
    /// How many replies; of a beam search, the best
    #[arg(long, short, value_name = "N")]
    n: Option<u32>,
    /// Put the prompt before the reply
    #[arg(long)]
    echo: bool,
    /// With --json: each token's log-probability, and those of so many of the likeliest
    #[arg(long, value_name = "N")]
    logprobs: Option<u32>,
    #[command(flatten)]
    state: StateFolder,
    #[command(flatten)]
    settings: Settings,
}

impl Generate {
    pub async fn run(self, daemon: Remote, json: bool) -> Outcome {
        if self.logprobs.is_some() && !json {
            return Err(Error::usage("--logprobs shows only in JSON", "add --json"));
        }
        let mut body = self.settings.fields()?;
        (body["n"], body["echo"], body["logprobs"]) = (json!(self.n), json!(self.echo), json!(self.logprobs));
        if self.prompt_ids.is_empty() {
            let text = match self.text.or(self.prompt) {
                Some(text) => text,
                None => piped(self.model.as_deref()).await?,
            };
            let messages = self
                .system
                .iter()
                .map(|text| Message::new("system", text))
                .chain([Message::new("user", &text)]);
            let (key, input) = if self.chat {
                ("messages", json!(messages.collect::<Vec<_>>()))
            } else {
                ("prompt", json!(text))
            };
            body[key] = input;
        } else {
            body["prompt"] = json!(self.prompt_ids);
        }
        Talk::open(daemon, self.model, &self.state).await?.reply(body, json).await.map(|_| ExitCode::SUCCESS)
    }
}

async fn piped(model: Option<&str>) -> Result<String> {
    let mut bytes = Vec::new();
    if !std::io::stdin().is_terminal() {
        // What cannot be read counts as no prompt.
        let _ = tokio::io::stdin().take(MAX_INPUT_BYTES).read_to_end(&mut bytes).await;
    }
    if bytes.is_empty() {
        return Err(Error::usage(
            format!(
                "there is no prompt{}",
                model.map(|name| format!(" for the model `{name}`")).unwrap_or_default()
            ),
            "give it after the model's name, with --prompt, or on standard input",
        ));
    }
    Ok(String::from_utf8_lossy(&bytes).into())
}
