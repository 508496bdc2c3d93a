//! Sends the gate's requests to a vendor's server.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use enginery_artifact::Report;
use enginery_artifact::engine::Manifest;
use enginery_base::error::{Error, Result, root_cause};
use enginery_gate::{EndpointReply, GateSetup, NextTokenProbes, RuntimeEndpoint};
use enginery_model::Problem;
use enginery_targets::tools::VendorServer;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(1200);

/// Checks a server that the build could not start, by comparing its next tokens with `probes`, which the gate's
/// simulation made. The call blocks.
pub fn check_server(
    server: Arc<VendorServer>,
    engine: &Path,
    report: &Report,
    probes: &NextTokenProbes,
) -> Result<()> {
    let client = VendorClient { server, runtime: new_runtime(engine)? };
    let contents = Manifest::read(engine)?.contents;
    let setup = GateSetup {
        engine,
        devices: &Default::default(),
        load: report.load,
        serving: report.serving,
        threads: 1,
        limits: &report.limits,
        eval: None,
    };
    let refusal = probes.verify_server(&client, setup, contents.summary.vocabulary)?;
    client.require_alive()?;
    match refusal {
        Some(problem) => Err(problem.into()),
        None => Ok(()),
    }
}

/// `context` is the path that an error names.
fn new_runtime(context: &Path) -> Result<Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::io(context))
}

/// A blocking client of a vendor's OpenAI-compatible server.
pub(crate) struct VendorClient {
    server: Arc<VendorServer>,
    runtime: Runtime,
}

impl VendorClient {
    /// Runs `start`, which starts a server that writes to `log`, and blocks until the server is ready.
    pub fn start(start: impl Future<Output = Result<VendorServer>>, log: &Path) -> Result<Self> {
        let runtime = new_runtime(log)?;
        let server = Arc::new(runtime.block_on(start)?);
        Ok(Self { server, runtime })
    }

    /// Fails if the server has died. Its missing replies then say nothing about the engine.
    pub fn require_alive(&self) -> Result<()> {
        match self.server.exit_error() {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    /// Asks for a greedy reply. `text_pointer` is the JSON pointer to its text in the response.
    fn request(&self, path: &str, mut body: Value, text_pointer: &str) -> Result<EndpointReply, Problem> {
        body["model"] = self.server.model.clone().into();
        body["temperature"] = 0.into();
        // A penalty of 1 is none. The gate's simulation applies none, whatever the model's own defaults say.
        body["repetition_penalty"] = 1.into();
        let response = self.runtime.block_on(async {
            let response = self.server.post(path).json(&body).timeout(REQUEST_TIMEOUT).send().await?;
            Ok::<_, reqwest::Error>((response.status(), response.text().await?))
        });
        let (status, text) = response
            .map_err(|cause| server_problem(&format!("failed: {}", root_cause(&cause.without_url()))))?;
        match parse_reply(&text, text_pointer) {
            Some(reply) if status.is_success() => Ok(reply),
            _ => Err(server_problem(&format!("answered {status}: {text}"))),
        }
    }
}

fn parse_reply(response: &str, text_pointer: &str) -> Option<EndpointReply> {
    let response: Value = response.parse().ok()?;
    // A server that parses reasoning has the start of a reply here, and may have no answer yet.
    let message = &response["choices"][0]["message"];
    let reasoning = message["reasoning"].as_str().or(message["reasoning_content"].as_str());
    let answer = response.pointer(text_pointer)?.as_str();
    Some(EndpointReply {
        text: [reasoning, answer].into_iter().flatten().collect(),
        prompt_tokens: response["usage"]["prompt_tokens"].as_u64()? as usize,
        completion_tokens: response["usage"]["completion_tokens"].as_u64()? as usize,
    })
}

fn server_problem(what_happened: &str) -> Problem {
    Problem::new(format!("the runtime's server {what_happened:.300}"), "see its output in the job's log")
}

impl RuntimeEndpoint for VendorClient {
    fn complete(&self, prompt: &[u32], tokens: u32, ignore_eos: bool) -> Result<EndpointReply, Problem> {
        let body = json!({ "prompt": prompt, "max_tokens": tokens, "ignore_eos": ignore_eos });
        self.request("/v1/completions", body, "/choices/0/text")
    }

    fn chat(&self, question: &str, tokens: u32) -> Result<EndpointReply, Problem> {
        let body = json!({ "messages": [{ "role": "user", "content": question }], "max_tokens": tokens });
        self.request("/v1/chat/completions", body, "/choices/0/message/content")
    }
}
