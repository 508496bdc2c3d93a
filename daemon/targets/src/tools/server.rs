//! A vendor's OpenAI server, with devices of its own. It listens on the loopback of a private network.

use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use enginery_artifact::export::Export;
use enginery_base::error::{Class, Error, Result};
use enginery_base::http;
use enginery_base::state::private;
use enginery_spec::{Hardware, Runtime};
use serde_json::json;
use tempfile::TempDir;

use super::{Running, Tool};
use crate::devices::{self, Seats, free_port};

/// Large models load, compile and warm up for many minutes.
const START_PATIENCE: Duration = Duration::from_secs(3600);
const POLL: Duration = Duration::from_millis(200);

/// Dropping it ends the server, and then frees its devices.
pub struct Server {
    /// What it calls the model: a word that no reply has by chance.
    pub model: String,
    url: String,
    key: String,
    client: reqwest::Client,
    running: Mutex<Running>,
    _held: (Option<Seats>, TempDir),
}

/// This one among those that a vLLM server spans.
pub struct Nodes {
    pub count: usize,
    pub rank: usize,
    /// The address of the first.
    pub leader: String,
}

impl Server {
    /// Returns once it takes requests, which of several nodes only the first does. The command comes from the
    /// recipe's settings, never from a file of the engine.
    pub async fn start(
        tool: &Tool,
        (export, engine): (&Export, &Path),
        (hardware, seats): (Hardware, &Path),
        nodes: Option<Nodes>,
        log: Option<&Path>,
    ) -> Result<Self> {
        let random = || hex::encode(rand::random::<[u8; 16]>());
        let (model, key, port) = (random(), random(), free_port().map_err(Error::io(engine))?);
        let (mut words, mut env) = (export.launch_in(engine), export.environment());
        words.extend(["--host", "127.0.0.1", "--port", &port.to_string()].map(String::from));
        if export.runtime != Runtime::TensorrtLlm {
            words.extend(["--served-model-name".into(), model.clone()]);
            env.extend([("VLLM_API_KEY".into(), key.clone()), ("VLLM_NO_USAGE_STATS".into(), "1".into())]);
        }
        let (mut held, mut ranks, mut is_headless) = (None, export.launch.split.world(), false);
        if let Some(Nodes { count, rank, leader }) = nodes {
            (ranks, is_headless) = (ranks / count, rank > 0);
            words.extend(
                ["--nnodes", &count.to_string(), "--node-rank", &rank.to_string(), "--master-addr", &leader]
                    .map(String::from),
            );
            words.extend(is_headless.then(|| "--headless".into()));
        } else {
            // vLLM would look for the address that leads to the internet, and a private network has none.
            env.insert("VLLM_HOST_IP".into(), "127.0.0.1".into());
        }
        if let Some(selector) = devices::selector(hardware) {
            let names = tool.devices(hardware);
            let taken = held.insert(Seats::take(seats, hardware, &names, ranks, false)?);
            env.insert(
                selector.into(),
                taken.indexes.iter().map(|index| &*names[*index]).collect::<Vec<_>>().join(","),
            );
        }
        let (name, scratch) = (words[0].clone(), private::temporary_folder()?);
        words.extend(prefix_cache_flags(export, hardware, scratch.path())?);
        let server = Self {
            running: Running::start(&name, &tool.invoke(words, env, scratch.path()), log)?.into(),
            client: http::client(|builder| http::without_tls(builder).no_proxy())?,
            url: format!("http://127.0.0.1:{port}"),
            model,
            key,
            _held: (held, scratch),
        };
        let ready = async {
            let (start, health) = (Instant::now(), format!("{}/health", server.url));
            while start.elapsed() < START_PATIENCE {
                let reply = server.client.get(&health).timeout(25 * POLL).send().await;
                if reply.is_ok_and(|reply| reply.status().is_success()) {
                    return Ok(());
                }
                tokio::time::sleep(POLL).await;
            }
            Err(Error::new(Class::Stall, format!("{name} was not ready within an hour"), "see the job's log"))
        };
        tokio::select! {
            outcome = ready, if !is_headless => outcome?,
            error = server.stopped() => return Err(error),
        }
        Ok(server)
    }

    pub fn post(&self, path: &str) -> reqwest::RequestBuilder {
        self.client.post(format!("{}{path}", self.url)).bearer_auth(&self.key)
    }

    pub fn death(&self) -> Option<Error> {
        self.running.lock().unwrap().death()
    }

    pub async fn stopped(&self) -> Error {
        loop {
            match self.death() {
                Some(error) => return error,
                None => tokio::time::sleep(POLL).await,
            }
        }
    }
}

/// Has the server reuse a prompt only in whole blocks of 64 tokens or more, or its timing would let one client read
/// another's prompt piece by piece. May write a file into `folder`.
fn prefix_cache_flags(export: &Export, hardware: Hardware, folder: &Path) -> Result<Vec<String>> {
    const BLOCK_TOKENS: usize = 64;
    match export.runtime {
        // On the other hardware, its blocks have 128 tokens or more.
        Runtime::Vllm if matches!(hardware, Hardware::Cuda | Hardware::Rocm) => {
            Ok(vec!["--block-size".into(), BLOCK_TOKENS.to_string()])
        }
        Runtime::TensorrtLlm => {
            let cache = match export.output() {
                // trtllm-build has compiled blocks of 32 tokens into the engine.
                Some(_) => json!({ "enable_block_reuse": false }),
                None => json!({ "enable_partial_reuse": false, "tokens_per_block": BLOCK_TOKENS }),
            };
            let path = folder.join("options.yaml");
            std::fs::write(&path, json!({ "kv_cache_config": cache }).to_string())
                .map_err(Error::io(&path))?;
            Ok(vec!["--extra_llm_api_options".into(), path.display().to_string()])
        }
        _ => Ok(Vec::new()),
    }
}
