//! `enginery chat`: a conversation in the terminal.

use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use clap::Args;
use enginery_base::error::Result;
use enginery_model::text::Message;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::daemon_client::DaemonClient;
use super::exit::CommandResult;
use super::model_client::ModelClient;
use super::options::StateOption;
use super::print;
use super::settings::GenerationFlags;

const COMMANDS: &str = "/reset forgets the conversation; /exit or Ctrl-D ends it.";

#[derive(Args)]
pub struct ChatCommand {
    /// A job's name or alias, or a Hub id (owner/name) to build and run here [default: `default`, or the only job]
    model: Option<String>,
    /// Send this one message, print the reply and end
    #[arg(long, short, value_name = "TEXT")]
    message: Option<String>,
    /// The system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    #[command(flatten)]
    state: StateOption,
    #[command(flatten)]
    settings: GenerationFlags,
}

impl ChatCommand {
    pub async fn run(self, daemon: DaemonClient, json: bool) -> CommandResult {
        let request_fields = self.settings.to_request_fields()?;
        let client = ModelClient::open(daemon, self.model, &self.state).await?;
        let messages = self.system.iter().map(|text| Message::new("system", text)).collect();
        let mut conversation = Conversation { client, request_fields, messages, json };
        match &self.message {
            Some(text) => conversation.send(text).await?,
            None => conversation.read_from_stdin().await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

struct Conversation {
    client: ModelClient,
    /// The fields that every request has beside its messages.
    request_fields: Value,
    messages: Vec<Message>,
    json: bool,
}

impl Conversation {
    /// Sends a user's message and prints the reply. After an error, the conversation is as it was before.
    async fn send(&mut self, text: &str) -> Result<()> {
        let mut messages = self.messages.clone();
        messages.push(Message::new("user", text));
        let mut body = self.request_fields.clone();
        body["messages"] = json!(messages);
        let reply = self.client.reply(body, self.json).await?;
        messages.push(Message::new("assistant", &reply));
        self.messages = messages;
        Ok(())
    }

    /// Takes each line of standard input as a message or a command, until the input ends.
    async fn read_from_stdin(&mut self) -> Result<()> {
        self.check_model().await?;
        let is_interactive = std::io::stdin().is_terminal();
        if is_interactive {
            print::note(&format!("Talking to {}. {COMMANDS}", self.client.model));
        }
        let first_messages = self.messages.clone();
        let mut lines = BufReader::new(tokio::io::stdin()).split(b'\n');
        loop {
            if is_interactive {
                let _ = write!(std::io::stderr(), "\n> ");
            }
            let Ok(Some(line)) = lines.next_segment().await else {
                return Ok(());
            };
            match String::from_utf8_lossy(&line).trim() {
                "" => {}
                "/exit" | "/quit" | "/bye" => return Ok(()),
                "/help" | "/?" => print::note(COMMANDS),
                "/reset" => self.messages.clone_from(&first_messages),
                text => match self.send(text).await {
                    // A person can try again, but a script must learn of the error.
                    Err(error) if is_interactive => _ = print::error(&error),
                    outcome => outcome?,
                },
            }
        }
    }

    /// Reports a wrong name or a missing template before the user has typed anything.
    async fn check_model(&self) -> Result<()> {
        let server = &self.client.server;
        let probe = json!({ "model": self.client.model, "messages": [Message::new("user", "Hello")] });
        server.send(server.request(Method::POST, &["tokenize"]).json(&probe)).await?;
        Ok(())
    }
}
