//! Puts the gate's questions to a vendor's server.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use enginery_artifact::Report;
use enginery_artifact::engine::Manifest;
use enginery_artifact::export::Export;
use enginery_base::error::{Error, Result, root_cause};
use enginery_gate::{Choices, Endpoint, Reply, Trial};
use enginery_model::Problem;
use enginery_spec::Hardware;
use enginery_targets::tools::{Server, Tool};
use serde_json::{Value, json};

const PATIENCE: Duration = Duration::from_secs(1200);

pub struct Asked {
    server: Arc<Server>,
    threads: tokio::runtime::Runtime,
}

/// Blocking. Puts the gate's questions to a server that the build of this report could not start.
pub fn hold(server: Arc<Server>, engine: &Path, report: &Report, choices: &Choices) -> Result<()> {
    let (asked, contents) = (Asked { server, threads: threads(engine)? }, Manifest::read(engine)?.contents);
    let trial = Trial {
        engine,
        devices: &Default::default(),
        load: report.load,
        serving: report.serving,
        threads: 1,
        limits: &report.limits,
        eval: None,
    };
    let refusal = choices.hold(&asked, trial, contents.expect("an export has them").summary.vocabulary)?;
    asked.require_alive()?;
    refusal.map_or(Ok(()), |problem| Err(problem.into()))
}

fn threads(place: &Path) -> Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::io(place))
}

impl Asked {
    /// Blocking.
    pub fn start(
        tool: &Tool,
        engine: (&Export, &Path),
        place: (Hardware, &Path),
        log: &Path,
    ) -> Result<Self> {
        let threads = threads(log)?;
        Ok(Self {
            server: threads.block_on(Server::start(tool, engine, place, None, Some(log)))?.into(),
            threads,
        })
    }

    /// One that has died says nothing of the engine.
    pub fn require_alive(&self) -> Result<()> {
        self.server.death().map_or(Ok(()), Err)
    }

    fn ask(&self, path: &str, mut body: Value, text: &str) -> Result<Reply, Problem> {
        (body["model"], body["temperature"]) = (self.server.model.clone().into(), 0.into());
        // The simulation has none, whatever the model's own defaults say.
        body["repetition_penalty"] = 1.into();
        let reply = self.threads.block_on(async {
            let reply = self.server.post(path).json(&body).timeout(PATIENCE).send().await?;
            Ok::<_, reqwest::Error>((reply.status(), reply.text().await?))
        });
        let failed = |cause: String| {
            Problem::new(format!("the runtime's server {cause:.300}"), "see its output in the job's log")
        };
        let (status, reply) =
            reply.map_err(|cause| failed(format!("failed: {}", root_cause(&cause.without_url()))))?;
        let all: Value = reply.parse().unwrap_or_default();
        let count = |key: &str| all["usage"][key].as_u64().map(|count| count as usize);
        match (all.pointer(text), count("prompt_tokens"), count("completion_tokens")) {
            (Some(text), Some(prompt_tokens), Some(completion_tokens)) if status.is_success() => {
                Ok(Reply { text: text.as_str().unwrap_or_default().into(), prompt_tokens, completion_tokens })
            }
            _ => Err(failed(format!("answered {status}: {reply}"))),
        }
    }
}

impl Endpoint for Asked {
    fn complete(&self, prompt: &[u32], tokens: u32, ignore_eos: bool) -> Result<Reply, Problem> {
        let body = json!({ "prompt": prompt, "max_tokens": tokens, "ignore_eos": ignore_eos });
        self.ask("/v1/completions", body, "/choices/0/text")
    }

    fn chat(&self, question: &str, tokens: u32) -> Result<Reply, Problem> {
        let body = json!({ "messages": [{ "role": "user", "content": question }], "max_tokens": tokens });
        self.ask("/v1/chat/completions", body, "/choices/0/message/content")
    }
}
