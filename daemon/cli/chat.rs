//! `enginery chat`: a conversation in the terminal.

use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use clap::Args;
use enginery_model::text::Message;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::remote::Remote;
use super::{Outcome, StateFolder, local, print};
use crate::build::Builder;
use crate::claims::Claims;
use crate::error::{Error, Result};
use crate::http::ErrorBody;
use crate::replica::wire::{Completion, Models, Said};
use crate::supervisor::{Launch, Owner, Replica};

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
    /// 0 is greedy
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
    #[arg(long, value_name = "P")]
    top_p: Option<f64>,
    #[arg(long, value_name = "N")]
    seed: Option<i64>,
    /// The longest reply, in tokens
    #[arg(long, value_name = "N")]
    max_tokens: Option<u32>,
    #[command(flatten)]
    state: StateFolder,
}

impl Chat {
    pub async fn run(self, daemon: Remote, json: bool) -> Outcome {
        if [self.temperature, self.top_p].iter().flatten().any(|number| !number.is_finite()) {
            return Err(Error::usage("--temperature and --top-p must be finite numbers", "correct them"));
        }
        let served = async || daemon.ask::<Models>(daemon.request(Method::GET, &["v1", "models"])).await;
        let Some(model) = self.model.clone() else {
            return self.talk(&daemon, &only(served().await?)?, json).await;
        };
        match local::hub_job(&model) {
            // An alias may look like a Hub id.
            Some(job) if !served().await.is_ok_and(|models| models.named(&model).is_ok()) => {
                let builder = Builder::new(self.state.open()?, 1, None)?;
                let claims = Claims::default();
                let report = local::build(&builder, &job, &claims).await?;
                report.verdict.refusal().map_or(Ok(()), Err)?;
                let replica =
                    Replica::start(&builder.state, Launch::new(&report, Default::default()), None, Terminal)
                        .await?;
                self.talk(&Remote::of_replica(&replica), &model, json).await
            }
            None if model.starts_with(['.', '/']) => {
                let hint =
                    "for an engine's folder, run `enginery serve`; for a checkpoint's, name it in a spec";
                Err(Error::usage(format!("`{model}` is a path, not a job or a Hub id"), hint))
            }
            _ => self.talk(&daemon, &model, json).await,
        }
    }

    async fn talk(&self, server: &Remote, model: &str, json: bool) -> Outcome {
        let opening: Vec<Message> = self.system.iter().map(|text| Message::new("system", text)).collect();
        let mut messages = opening.clone();
        if let Some(text) = &self.message {
            messages.push(Message::new("user", text));
            return self.reply(server, model, &messages, json).await.map(|_| ExitCode::SUCCESS);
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
                    match self.reply(server, model, &messages, json).await {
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

    /// Prints the reply as it comes, and returns it.
    async fn reply(&self, server: &Remote, model: &str, messages: &[Message], json: bool) -> Result<String> {
        let body = json!({
            "model": model, "messages": messages, "stream": !json, "temperature": self.temperature,
            "top_k": self.top_k, "top_p": self.top_p, "seed": self.seed, "max_tokens": self.max_tokens,
        });
        let mut response =
            server.send(server.request(Method::POST, &["v1", "chat", "completions"]).json(&body)).await?;
        if json {
            let whole: Value = response.json().await.map_err(|cause| server.unreachable(cause))?;
            print::json_line(&whole);
            return Ok(whole["choices"][0]["message"]["content"].as_str().unwrap_or_default().into());
        }
        let (mut reply, mut pending) = (String::new(), Vec::new());
        while let Some(bytes) = response.chunk().await.map_err(|cause| server.unreachable(cause))? {
            pending.extend(bytes);
            let whole = pending.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
            let lines = String::from_utf8_lossy(pending.drain(..whole).as_slice()).into_owned();
            for data in lines.lines().filter_map(|line| line.strip_prefix("data: ")) {
                if let Ok(ErrorBody { error }) = serde_json::from_str(data) {
                    return Err(Error::stall(error.message, error.hint.unwrap_or_default()));
                }
                for choice in
                    serde_json::from_str::<Completion>(data).into_iter().flat_map(|chunk| chunk.choices)
                {
                    if let Said::Delta(words) = choice.said {
                        let text = words.content.unwrap_or_default();
                        print::raw(&print::plain(&text));
                        reply.push_str(&text);
                    }
                }
            }
        }
        print::raw("\n");
        Ok(reply)
    }
}

fn only(models: Models) -> Result<String> {
    let names: Vec<&str> = models.data.iter().map(|model| model.id.as_str()).collect();
    match &models.data[..] {
        [] => Err(Error::stall("the daemon serves no model yet", "see `enginery status`")),
        _ if names.contains(&"default") => Ok("default".into()),
        [first, rest @ ..] if rest.iter().all(|model| model.root == first.root) => Ok(first.root.clone()),
        _ => {
            Err(Error::usage("the daemon serves several models", format!("name one of {}", names.join(", "))))
        }
    }
}

struct Terminal;

impl Owner for Terminal {
    fn log(&self, line: &str) {
        print::note(line);
    }
}
