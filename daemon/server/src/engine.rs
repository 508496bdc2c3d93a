//! An engine that runs in this process: how it is loaded, and what the routes need of it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::body::Body;
use axum::http::StatusCode;
use enginery_artifact::{ATTACHMENTS_FOLDER, EngineContents, LaunchSettings, engine};
use enginery_base::error::{Error, Result};
use enginery_base::host;
use enginery_base::http::{Rejection, read_body};
use enginery_model::Files;
use enginery_model::files::GGUF;
use enginery_model::text::TextProcessor;
use enginery_runtime::llama::{self, Devices, LlamaContext, LlamaModel, PredictingBackend};
use enginery_runtime::{
    DraftModel, Generation, Heartbeat, InferenceServer, InvalidSetting, Load, ServerSetup, Tuning,
};
use enginery_spec::TokenIds;
use enginery_targets::devices;

use crate::blocking::run_blocking;
use crate::client_request::{ClientRequest, PromptInput, RawPrompt};
use crate::embedding_service::EmbeddingService;
use crate::fields::{Fields, invalid_field};
use crate::ignored::IgnoredFields;
use crate::prompt::PromptBuilder;
use crate::rerank::RerankService;
use crate::watchdog::POLL_INTERVAL;
use crate::wire::ModelList;

pub struct Engine {
    pub id: String,
    pub contents: EngineContents,
    pub text: Arc<TextProcessor>,
    pub prompt_builder: PromptBuilder,
    /// Which tokenizer made the token ids that clients send to an embedding model: OpenAI's or the model's own.
    pub token_ids: Option<TokenIds>,
    /// Whether an input of an embedding model or a reranker is cut to fit, in place of being refused.
    truncates: bool,
    pub load: Load,
    pub defaults: Generation,
    /// The names under which the engine is served. It is `None` behind the gateway, which has matched the name already.
    pub models: Option<ModelList>,
    service: EngineService,
    adapter_names: Vec<String>,
}

enum EngineService {
    Generation(Box<InferenceServer>),
    Embeddings(EmbeddingService),
    Reranking(Box<RerankService>),
}

impl EngineService {
    /// The error for a request to a route that this kind of model does not answer. `lack` says what it does not do.
    fn wrong_route(&self, lack: &str) -> Rejection {
        let (subject, route) = match self {
            Self::Generation(_) => ("this model generates text", "/v1/chat/completions"),
            Self::Embeddings(_) => ("this is an embedding model", "/v1/embeddings"),
            Self::Reranking(_) => ("this is a reranker", "/v1/rerank"),
        };
        Rejection::invalid(format!("{subject}, and {lack}"))
            .param("model")
            .hint(format!("use {route}, or name another model"))
    }
}

impl Engine {
    /// Loads the engine, and blocks meanwhile. llama.cpp sees no file before that file's digest is checked.
    pub fn load(
        folder: &Path,
        launch: LaunchSettings,
        models: Option<ModelList>,
        device_leases: Option<&Path>,
    ) -> Result<Self> {
        let files = Files::in_folder(folder)?;
        let attachments = attachments_folder(folder);
        let mut adapter_files = Vec::new();
        for adapter in launch.attached.adapters.values() {
            adapter_files.push(adapter.verified_path(&attachments)?);
        }
        let max_threads = host::threads_per_replica(launch.serving.replicas);
        let devices = devices::open_devices(&launch.placement, max_threads, device_leases)?
            .with_prediction_layer(launch.serving.mtp);
        let (model, text) = load_weights_and_text(folder, &files, &launch, &devices, &adapter_files)?;
        if let Some(InvalidSetting { key, range }) =
            launch.defaults.find_invalid_setting(text.tokenizer.size())
        {
            return Err(Error::stall(format!("`serve.defaults.{key}` must be {range}"), "correct the spec"));
        }

        let tuning = launch.tuning.clone().unwrap_or_else(|| Tuning::unmeasured(max_threads));
        let load =
            Load { flash_attention: tuning.flash_attention.or(launch.load.flash_attention), ..launch.load };
        let threads = tuning.threads.min(max_threads);
        let service = if let Some(embedding) = model.embedding() {
            let service = EmbeddingService::new(&model, embedding, load, threads)?;
            match service.embedding.reranker.clone() {
                Some(reranker) => {
                    EngineService::Reranking(Box::new(RerankService::new(reranker, service, text.clone())?))
                }
                None => EngineService::Embeddings(service),
            }
        } else {
            let backend = if launch.serving.mtp {
                Box::new(PredictingBackend::new(&model, load, threads)?)
            } else {
                llama::create_backend(&model, load, threads)?
            };
            let draft_model = load_draft_model(&launch, &attachments, &devices, threads)?;
            let setup = ServerSetup { load, serving: launch.serving, tuning };
            EngineService::Generation(Box::new(InferenceServer::start(
                backend,
                draft_model,
                text.clone(),
                setup,
            )?))
        };
        let prompt_builder = PromptBuilder::new(text.clone(), &launch)?;
        Ok(Self {
            id: launch.engine,
            contents: engine::Manifest::read(folder)?.contents,
            prompt_builder,
            text,
            token_ids: launch.tokenization.token_ids,
            truncates: launch.tokenization.truncate,
            load,
            defaults: launch.defaults,
            models,
            service,
            adapter_names: launch.attached.adapters.into_keys().collect(),
        })
    }

    pub fn is_behind_gateway(&self) -> bool {
        self.models.is_none()
    }

    /// The length to which the spec has the inputs of an embedding model or a reranker cut.
    pub fn max_input_tokens(&self) -> usize {
        if self.truncates { self.load.sequence_length } else { usize::MAX }
    }

    /// Refuses a model name that is not served, and returns the index of the adapter that the name selects. Behind the
    /// gateway it returns `None`, because a header selects the adapter there.
    pub fn resolve_model_name(&self, name: &str) -> Result<Option<usize>, Rejection> {
        let Some(models) = &self.models else { return Ok(None) };
        let Some(adapter) = models.find(name)?.adapter else { return Ok(None) };
        Ok(self.adapter_names.iter().position(|name| *name == adapter))
    }

    pub fn generation_server(&self) -> Result<&InferenceServer, Rejection> {
        match &self.service {
            EngineService::Generation(server) => Ok(server),
            other => Err(other.wrong_route("generates no text")),
        }
    }

    pub fn embedding_service(&self) -> Result<&EmbeddingService, Rejection> {
        match &self.service {
            EngineService::Embeddings(service) => Ok(service),
            other => Err(other.wrong_route("gives no embeddings")),
        }
    }

    pub fn rerank_service(&self) -> Result<&RerankService, Rejection> {
        match &self.service {
            EngineService::Reranking(service) => Ok(service),
            other => Err(other.wrong_route("ranks no documents")),
        }
    }

    pub fn heartbeat(&self) -> Heartbeat {
        match &self.service {
            EngineService::Generation(server) => server.heartbeat.clone(),
            EngineService::Embeddings(service) => service.heartbeat.clone(),
            EngineService::Reranking(service) => service.embeddings.heartbeat.clone(),
        }
    }

    /// Waits until the scheduler's thread has ended, which only a fault can cause. For a model that generates no
    /// text, it waits forever.
    pub async fn wait_for_failure(&self) -> Error {
        while self.generation_server().map_or(true, InferenceServer::is_running) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Error::stall("the engine stopped decoding", "this is a fault in Enginery; report it")
    }

    /// Reads a request's body, and passes its fields to `work` on a blocking thread. Also returns those it ignored.
    pub async fn process_body<T: Send + 'static>(
        self: &Arc<Self>,
        body: Body,
        work: impl FnOnce(Arc<Self>, &mut Fields) -> Result<T, Rejection> + Send + 'static,
    ) -> Result<(IgnoredFields, T), Rejection> {
        let body = read_body(body).await?;
        let engine = self.clone();
        run_blocking(move || {
            let mut fields = Fields::parse(&body)?;
            let result = work(engine, &mut fields)?;
            Ok((fields.into_ignored(), result))
        })
        .await
    }

    /// The ids that the model would get for this request. The call blocks.
    pub fn tokenize(&self, mut request: ClientRequest) -> Result<Vec<u32>, Rejection> {
        self.resolve_model_name(&request.model)?;
        if matches!(&request.input, PromptInput::Raw(prompts) if prompts.len() > 1) {
            return Err(invalid_field("prompt", "must be a single prompt here"));
        }
        if let PromptInput::Raw(prompts) = &request.input
            && let [RawPrompt::Text(input)] = &prompts[..]
            && let EngineService::Embeddings(service) = &self.service
        {
            return service
                .tokenize(&self.text, input, usize::MAX)
                .map_err(|problem| Rejection::from_problem(StatusCode::BAD_REQUEST, problem));
        }
        // The call only refuses a reranker, and an embedding model that is given a chat.
        self.generation_server()?;
        Ok(request.build_prompts(&self.prompt_builder)?.swap_remove(0).ids)
    }
}

/// The folder with an engine's adapters and draft model. It is inside the folder that `build --out` writes. In a state
/// folder, they lie beside the engine.
fn attachments_folder(engine_folder: &Path) -> PathBuf {
    let inside = engine_folder.join(ATTACHMENTS_FOLDER);
    if inside.is_dir() { inside } else { engine_folder.join("..") }
}

/// Loads the weights and the tokenizer in parallel, because requests may be waiting, and the tokenizer takes as long as
/// a small model's weights.
fn load_weights_and_text(
    folder: &Path,
    files: &Files,
    launch: &LaunchSettings,
    devices: &Devices,
    adapter_files: &[PathBuf],
) -> Result<(Arc<LlamaModel>, Arc<TextProcessor>)> {
    let load_text =
        || if files.has_tokenizer() { TextProcessor::load(files, None).map(Some) } else { Ok(None) };
    let load_weights = || -> Result<Arc<LlamaModel>> {
        engine::verify(folder, Some(&launch.sha256))?;
        Ok(LlamaModel::load_on(devices, &folder.join(GGUF), adapter_files, launch.load.batch_size)?)
    };
    let (model, text) = std::thread::scope(|scope| {
        let text_thread = scope.spawn(load_text);
        let model = load_weights();
        let text = text_thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        (model, text)
    });
    let model = model?;
    let text = model.text(text?, files)?;
    Ok((model, Arc::new(text)))
}

fn load_draft_model(
    launch: &LaunchSettings,
    attachments: &Path,
    devices: &Devices,
    threads: usize,
) -> Result<Option<DraftModel>> {
    let Some(draft) = &launch.attached.draft else { return Ok(None) };
    let batch_size = launch.load.batch_size;
    let sequence_length = draft.load.sequence_length.min(launch.load.sequence_length);
    // A draft model is not split, and has no adapters.
    let model =
        LlamaModel::load_on(&devices.first_gpu(), &draft.files.verified_path(attachments)?, &[], batch_size)?;
    let context = LlamaContext::new(&model, Load { batch_size, sequence_length, ..draft.load }, threads)?;
    Ok(Some(DraftModel::new(Box::new(context), model.vocabulary_size(), sequence_length, draft.cost)))
}
