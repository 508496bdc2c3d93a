//! `enginery chat`: a conversation in the terminal.

use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use clap::Args;
use enginery_model::text::Message;
use reqwest::Method;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::remote::Remote;
use super::settings::Settings;
use super::talk::Talk;
use super::{Outcome, StateFolder, print};

const COMMANDS: &str = "/reset forgets the conversation; /exit or Ctrl-D ends it.";

#[derive(Args)]
pub struct Chat {
    /// A job's name or alias, or a Hub id (owner/name) to build and run here [default: `default`, or the only job]
    model: Option<String>,
    /// Send this one message, print the reply and end
    #[arg(long, short, value_name = "TEXT")]
    message: Option<String>,
    /// The system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    #[command(flatten)]
    state: StateFolder,
    #[command(flatten)]
    settings: Settings,
}

impl Chat {
    pub async fn run(self, daemon: Remote, json: bool) -> Outcome {
        let fields = self.settings.fields()?;
        let talk = Talk::open(daemon, self.model, &self.state).await?;
        let (server, model) = (&talk.server, &talk.model);
        let reply = async |messages: &[Message]| {
            let mut body = fields.clone();
            body["messages"] = json!(messages);
            talk.reply(body, json).await
        };
        let opening: Vec<Message> = self.system.iter().map(|text| Message::new("system", text)).collect();
        let mut messages = opening.clone();
        if let Some(text) = &self.message {
            messages.push(Message::new("user", text));
            return reply(&messages).await.map(|_| ExitCode::SUCCESS);
        }
        // Tells of a wrong name or a missing template before the user has typed anything.
        let probe = json!({ "model": model, "messages": [Message::new("user", "Hello")] });
        server.send(server.request(Method::POST, &["tokenize"]).json(&probe)).await?;

        let interactive = std::io::stdin().is_terminal();
        if interactive {
            print::note(&format!("Talking to {model}. {COMMANDS}"));
        }
        let mut lines = BufReader::new(tokio::io::stdin()).split(b'\n');
        loop {
            if interactive {
                let _ = write!(std::io::stderr(), "\n> ");
            }
            let Ok(Some(line)) = lines.next_segment().await else { return Ok(ExitCode::SUCCESS) };
            match String::from_utf8_lossy(&line).trim() {
                "" => {}
                "/exit" | "/quit" | "/bye" => return Ok(ExitCode::SUCCESS),
                "/help" | "/?" => print::note(COMMANDS),
                "/reset" => messages.clone_from(&opening),
                text => {
                    messages.push(Message::new("user", text));
                    match reply(&messages).await {
                        Ok(reply) => messages.push(Message::new("assistant", &reply)),
                        Err(error) if interactive => {
                            print::error(&error);
                            messages.pop();
                        }
                        Err(error) => return Err(error),
                    }
                }
            }
        }
    }
}
