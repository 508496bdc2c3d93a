//! The model that `chat` and `generate` talk to, and its replies on the terminal.

use std::sync::Arc;

use enginery_artifact::Launch;
use enginery_base::error::{Error, Result};
use enginery_base::http::Lines;
use enginery_base::state::claims::Claims;
use enginery_base::terminal::plain;
use enginery_build::BuildConfig;
use enginery_executor::supervisor::{Owner, Replica};
use enginery_server::openai::wire::{Choice, Said};
use enginery_server::wire::Models;
use enginery_targets::devices::Catalog;
use reqwest::Method;
use serde_json::Value;

use super::remote::{Remote, refusal};
use super::{StateFolder, local, print};

pub struct Talk {
    pub server: Remote,
    pub model: String,
    _own: Option<Arc<Replica>>,
}

impl Talk {
    /// A job of the daemon's, or a Hub id that is built and run here.
    pub async fn open(daemon: Remote, model: Option<String>, state: &StateFolder) -> Result<Self> {
        let served = async || daemon.ask::<Models>(daemon.request(Method::GET, &["v1", "models"])).await;
        let Some(model) = model else {
            return Ok(Self { model: only(served().await?)?, server: daemon, _own: None });
        };
        match local::hub_job(&model) {
            // An alias may look like a Hub id.
            Some(job) if !served().await.is_ok_and(|models| models.named(&model).is_ok()) => {
                let config = BuildConfig::open(state.open()?, None, Catalog::load(None)?)?;
                let claims = Claims::default();
                let report = local::build(&config, &job, &claims).await?;
                report.verdict.refusal().map_or(Ok(()), Err)?;
                let launch = Launch::new(&report, Default::default(), Default::default());
                let replica =
                    Replica::start(&config.state, &config.tools, launch, None, Arc::new(Terminal)).await?;
                Ok(Self { server: Remote::of_replica(&replica), model, _own: Some(replica) })
            }
            None if model.starts_with(['.', '/']) => {
                let hint =
                    "for an engine's folder, run `enginery serve`; for a checkpoint's, name it in a spec";
                Err(Error::usage(format!("`{model}` is a path, not a job or a Hub id"), hint))
            }
            _ => Ok(Self { server: daemon, model, _own: None }),
        }
    }

    /// Prints the first choice as it comes and any others after it, and returns the first.
    pub async fn reply(&self, mut body: Value, json: bool) -> Result<String> {
        (body["model"], body["stream"]) = (self.model.as_str().into(), (!json).into());
        // Not every runtime's server takes null for a field that is left out.
        body.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        let path: &[&str] =
            if body["messages"].is_null() { &["v1", "completions"] } else { &["v1", "chat", "completions"] };
        let server = &self.server;
        let mut response = server.send(server.request(Method::POST, path).json(&body)).await?;
        if json {
            let whole: Value = response.json().await.map_err(|cause| server.unreachable(cause))?;
            print::json_line(&whole);
            return Ok(whole["choices"][0]["message"]["content"].as_str().unwrap_or_default().into());
        }
        let (mut replies, mut lines, mut is_reasoning) = (vec![String::new()], Lines::default(), false);
        while let Some(bytes) = response.chunk().await.map_err(|cause| server.unreachable(cause))? {
            for data in lines.complete(&bytes).lines().filter_map(|line| line.strip_prefix("data: ")) {
                let mut chunk: Value = data.parse().unwrap_or_default();
                if let Some(error) = refusal(&chunk) {
                    print::raw("\n");
                    return Err(error);
                }
                let choices =
                    chunk.get_mut("choices").map(|all| serde_json::from_value::<Vec<Choice>>(all.take()));
                for choice in choices.into_iter().flatten().flatten() {
                    let (text, reasoning) = match choice.said {
                        Said::Text(text) => (text, None),
                        Said::Message(words) | Said::Delta(words) => {
                            (words.content.unwrap_or_default(), words.reasoning_content)
                        }
                    };
                    if choice.index == 0 {
                        // Reasoning goes to standard error, so that a pipe gets the answer alone.
                        let was_reasoning = std::mem::replace(&mut is_reasoning, reasoning.is_some());
                        let aside = reasoning.or(was_reasoning.then(|| "\n".into())).unwrap_or_default();
                        let _ = std::io::Write::write_all(&mut std::io::stderr(), plain(&aside).as_bytes());
                        print::raw(&plain(&text));
                    }
                    replies.resize(replies.len().max(choice.index.min(1000) + 1), String::new());
                    replies.get_mut(choice.index).into_iter().for_each(|reply| *reply += &text);
                }
            }
        }
        replies[1..].iter().for_each(|reply| print::raw(&format!("\n---\n{}", plain(reply))));
        print::raw("\n");
        Ok(replies.swap_remove(0))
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
