//! The model that `chat` and `generate` talk to, and its replies on the terminal.

use std::io::Write;
use std::sync::Arc;

use enginery_artifact::LaunchSettings;
use enginery_base::error::{Error, Result};
use enginery_base::http::LineBuffer;
use enginery_base::state::claims::Claims;
use enginery_base::terminal::sanitize;
use enginery_build::BuildConfig;
use enginery_executor::supervisor::{Replica, ReplicaListener};
use enginery_server::openai::wire::{ChoiceContent, CompletionChoice};
use enginery_server::wire::ModelList;
use enginery_spec::Job;
use enginery_targets::devices::DeviceCatalog;
use reqwest::Method;
use serde_json::Value;

use super::daemon_client::{DaemonClient, error_in_reply};
use super::options::StateOption;
use super::{local, print};

/// A server's choices with a higher index are dropped, so that it cannot make the list grow without bound.
const MAX_CHOICE_INDEX: usize = 1000;

/// A model's name and the server that answers for it.
pub struct ModelClient {
    pub server: DaemonClient,
    pub model: String,
    /// A replica that was started for this command runs as long as this is held.
    _local_replica: Option<Arc<Replica>>,
}

impl ModelClient {
    /// Connects to a job of the daemon, or builds and starts a model from the Hub on this machine.
    pub async fn open(daemon: DaemonClient, model: Option<String>, state: &StateOption) -> Result<Self> {
        let Some(model) = model else {
            let model = default_model(served_models(&daemon).await?)?;
            return Ok(Self { server: daemon, model, _local_replica: None });
        };
        if let Some(job) = local::hub_job(&model) {
            // An alias may look like a Hub id.
            let is_served = served_models(&daemon).await.is_ok_and(|models| models.find(&model).is_ok());
            if !is_served {
                return Self::build_and_start(&job, model, state).await;
            }
        } else if model.starts_with(['.', '/']) {
            let hint = "for an engine's folder, run `enginery serve`; for a checkpoint's, name it in a spec";
            return Err(Error::usage(format!("`{model}` is a path, not a job or a Hub id"), hint));
        }
        Ok(Self { server: daemon, model, _local_replica: None })
    }

    async fn build_and_start(job: &Job, model: String, state: &StateOption) -> Result<Self> {
        let config = BuildConfig::open(state.open()?, None, DeviceCatalog::load(None)?)?;
        let claims = Claims::default();
        let report = local::build(&config, job, &claims).await?;
        if let Some(problem) = report.verdict.refusal() {
            return Err(problem.into());
        }
        let launch = LaunchSettings::new(&report, Default::default(), Default::default());
        let replica = Replica::start(&config.state, &config.tools, launch, None, Arc::new(Terminal)).await?;
        Ok(Self { server: DaemonClient::for_replica(&replica), model, _local_replica: Some(replica) })
    }

    /// Sends a request, prints the first choice as it comes and any others after it, and returns the first.
    pub async fn reply(&self, mut body: Value, json: bool) -> Result<String> {
        body["model"] = self.model.as_str().into();
        body["stream"] = (!json).into();
        // Not every runtime's server takes null for a field that is left out.
        if let Some(fields) = body.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        let path: &[&str] =
            if body["messages"].is_null() { &["v1", "completions"] } else { &["v1", "chat", "completions"] };
        let server = &self.server;
        let mut response = server.send(server.request(Method::POST, path).json(&body)).await?;
        if json {
            let completion: Value = response.json().await.map_err(|cause| server.unreachable_error(cause))?;
            print::json_line(&completion);
            return Ok(completion["choices"][0]["message"]["content"].as_str().unwrap_or_default().into());
        }
        let mut printer = ReplyPrinter { replies: vec![String::new()], is_reasoning: false };
        let mut lines = LineBuffer::default();
        while let Some(bytes) = response.chunk().await.map_err(|cause| server.unreachable_error(cause))? {
            for data in lines.push_chunk(&bytes).lines().filter_map(|line| line.strip_prefix("data: ")) {
                printer.add_event(data)?;
            }
        }
        Ok(printer.finish())
    }
}

/// Collects the choices of a streamed response, and prints the first as it arrives.
struct ReplyPrinter {
    /// This holds each choice's text so far, and is never empty.
    replies: Vec<String>,
    /// Whether the first choice's latest piece had reasoning.
    is_reasoning: bool,
}

impl ReplyPrinter {
    /// Takes the data of one server-sent event. Events without choices, such as `[DONE]`, are skipped.
    fn add_event(&mut self, data: &str) -> Result<()> {
        let mut chunk: Value = data.parse().unwrap_or_default();
        if let Some(error) = error_in_reply(&chunk) {
            print::raw("\n");
            return Err(error);
        }
        if let Some(choices) = chunk.get_mut("choices") {
            for choice in serde_json::from_value::<Vec<CompletionChoice>>(choices.take()).unwrap_or_default()
            {
                self.add_choice(choice);
            }
        }
        Ok(())
    }

    fn add_choice(&mut self, choice: CompletionChoice) {
        let (text, reasoning) = match choice.content {
            ChoiceContent::Text(text) => (text, None),
            ChoiceContent::Message(message) | ChoiceContent::Delta(message) => {
                (message.content.unwrap_or_default(), message.reasoning_content)
            }
        };
        if choice.index == 0 {
            self.print_reasoning(reasoning);
            print::raw(&sanitize(&text));
        }
        let choice_count = choice.index.min(MAX_CHOICE_INDEX) + 1;
        if self.replies.len() < choice_count {
            self.replies.resize(choice_count, String::new());
        }
        if let Some(reply) = self.replies.get_mut(choice.index) {
            reply.push_str(&text);
        }
    }

    /// Prints reasoning to standard error, so that a pipe gets the answer alone. A line break ends it.
    fn print_reasoning(&mut self, reasoning: Option<String>) {
        let was_reasoning = std::mem::replace(&mut self.is_reasoning, reasoning.is_some());
        let text = match reasoning {
            Some(text) => text,
            None if was_reasoning => "\n".into(),
            None => return,
        };
        let _ = std::io::stderr().write_all(sanitize(&text).as_bytes());
    }

    /// Prints the other choices, and returns the first.
    fn finish(mut self) -> String {
        for reply in &self.replies[1..] {
            print::raw(&format!("\n---\n{}", sanitize(reply)));
        }
        print::raw("\n");
        self.replies.swap_remove(0)
    }
}

async fn served_models(daemon: &DaemonClient) -> Result<ModelList> {
    daemon.fetch_json::<ModelList>(daemon.request(Method::GET, &["v1", "models"])).await
}

/// Chooses the model named `default`, or else the daemon's only job.
fn default_model(models: ModelList) -> Result<String> {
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

/// Prints a local replica's log on standard error.
struct Terminal;

impl ReplicaListener for Terminal {
    fn log(&self, line: &str) {
        print::note(line);
    }
}
