//! A vendor's OpenAI server, with devices of its own. It listens on the loopback of a private network.

use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use enginery_artifact::export::ExportRecipe;
use enginery_base::error::{Error, Result};
use enginery_base::http;
use enginery_base::state::private;
use enginery_spec::{Hardware, Runtime};
use serde_json::json;
use tempfile::TempDir;

use super::config::VendorTool;
use super::process::ToolProcess;
use crate::devices::{DeviceLease, Sharing, free_port, visibility_variable};

/// Large models load, compile and warm up for many minutes.
const START_TIMEOUT: Duration = Duration::from_secs(3600);
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const HEALTH_TIMEOUT: Duration = Duration::from_secs(5);

/// A running server of a vendor. Dropping it ends the server, and then frees its devices.
pub struct VendorServer {
    /// The name under which it serves the model. It is random, so that no reply contains it by chance.
    pub model: String,
    url: String,
    api_key: String,
    client: reqwest::Client,
    // Fields are dropped in this order, so the process ends before what it uses is released.
    process: Mutex<ToolProcess>,
    _lease: Option<DeviceLease>,
    _working_folder: TempDir,
}

/// The place of this node among those that one vLLM server spans.
pub struct NodeGroup {
    pub count: usize,
    pub rank: usize,
    /// The address of the node with rank 0.
    pub leader: String,
}

impl NodeGroup {
    /// Only the leader takes requests.
    fn is_headless(&self) -> bool {
        self.rank > 0
    }

    fn flags(&self) -> Vec<String> {
        let count = self.count.to_string();
        let rank = self.rank.to_string();
        let mut flags = vec!["--nnodes", &count, "--node-rank", &rank, "--master-addr", &self.leader];
        if self.is_headless() {
            flags.push("--headless");
        }
        flags.into_iter().map(String::from).collect()
    }
}

impl VendorServer {
    /// Starts the server, and returns once it takes requests. A node that is not the leader returns when it has ended.
    ///
    /// The command comes from the recipe's settings, never from a file of the engine.
    pub async fn start(
        tool: &VendorTool,
        export: &ExportRecipe,
        engine_folder: &Path,
        hardware: Hardware,
        leases_folder: &Path,
        nodes: Option<NodeGroup>,
        log_path: Option<&Path>,
    ) -> Result<Self> {
        let model = random_name();
        let api_key = random_name();
        let port = free_port().map_err(Error::io(engine_folder))?;
        let mut words = export.server_command_in(engine_folder)?;
        let mut env = export.environment();
        words.extend(["--host", "127.0.0.1", "--port", &port.to_string()].map(String::from));
        // The other runtimes' servers are vLLM.
        if export.runtime != Runtime::TensorrtLlm {
            words.extend(["--served-model-name".into(), model.clone()]);
            env.insert("VLLM_API_KEY".into(), api_key.clone());
            env.insert("VLLM_NO_USAGE_STATS".into(), "1".into());
        }

        let mut local_ranks = export.launch.split.world_size();
        if let Some(nodes) = &nodes {
            local_ranks /= nodes.count;
            words.extend(nodes.flags());
        } else {
            // vLLM would look for the address that leads to the internet, and a private network has none.
            env.insert("VLLM_HOST_IP".into(), "127.0.0.1".into());
        }

        let mut device_lease = None;
        if let Some(variable) = visibility_variable(hardware) {
            let names = tool.devices(hardware);
            let lease = DeviceLease::take(leases_folder, hardware, &names, local_ranks, Sharing::Exclusive)?;
            let leased_names: Vec<&str> = lease.indexes.iter().map(|index| names[*index].as_str()).collect();
            env.insert(variable.into(), leased_names.join(","));
            device_lease = Some(lease);
        }

        let program = words[0].clone();
        let working_folder = private::temporary_folder()?;
        words.extend(prefix_cache_flags(export, hardware, working_folder.path())?);
        let process =
            ToolProcess::start(&program, &tool.invocation(words, env, working_folder.path()), log_path)?;
        let server = Self {
            model,
            url: format!("http://127.0.0.1:{port}"),
            api_key,
            client: http::client(|builder| http::without_tls(builder).no_proxy())?,
            process: process.into(),
            _lease: device_lease,
            _working_folder: working_folder,
        };
        let is_headless = nodes.is_some_and(|nodes| nodes.is_headless());
        tokio::select! {
            outcome = server.wait_until_healthy(&program), if !is_headless => outcome?,
            error = server.wait_for_exit() => return Err(error),
        }
        Ok(server)
    }

    async fn wait_until_healthy(&self, program: &str) -> Result<()> {
        let started_at = Instant::now();
        let health_url = format!("{}/health", self.url);
        while started_at.elapsed() < START_TIMEOUT {
            let reply = self.client.get(&health_url).timeout(HEALTH_TIMEOUT).send().await;
            if reply.is_ok_and(|reply| reply.status().is_success()) {
                return Ok(());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Err(Error::stall(format!("{program} was not ready within an hour"), "see the job's log"))
    }

    /// Begins a request to the server, with its key.
    pub fn post(&self, path: &str) -> reqwest::RequestBuilder {
        self.client.post(format!("{}{path}", self.url)).bearer_auth(&self.api_key)
    }

    /// Says why the server has ended, if it has.
    pub fn exit_error(&self) -> Option<Error> {
        self.process.lock().unwrap().unexpected_exit()
    }

    /// Waits until the server ends, and says why it did.
    pub async fn wait_for_exit(&self) -> Error {
        loop {
            if let Some(error) = self.exit_error() {
                return error;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

fn random_name() -> String {
    hex::encode(rand::random::<[u8; 16]>())
}

/// Returns flags that make the server reuse a prompt only in whole blocks of 64 tokens or more. Otherwise its timing
/// would let one client read another's prompt piece by piece. It may write a file into `folder`.
fn prefix_cache_flags(export: &ExportRecipe, hardware: Hardware, folder: &Path) -> Result<Vec<String>> {
    const BLOCK_TOKENS: usize = 64;
    match export.runtime {
        // On the other hardware, its blocks have 128 tokens or more.
        Runtime::Vllm if matches!(hardware, Hardware::Cuda | Hardware::Rocm) => {
            Ok(vec!["--block-size".into(), BLOCK_TOKENS.to_string()])
        }
        Runtime::TensorrtLlm => {
            let cache = match export.tool_output() {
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
