//! `enginery serve`: a whole server for one engine, with OpenAI's and Anthropic's routes.

pub mod anthropic;
mod ask;
mod cache_salt;
pub mod embeddings;
mod fields;
mod hang;
mod markup;
pub mod openai;
mod openai_ids;
mod prompt;
pub mod proxy;
mod reply;
mod seal;
mod supervised;
mod vendor_chats;
pub mod wire;

use std::path::Path;
use std::sync::{Arc, LazyLock};

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use enginery_artifact::{ATTACHED, Launch, engine};
use enginery_base::error::{Error, Result};
use enginery_base::host;
use enginery_base::http::{Rejection, read_body, with_fallbacks};
use enginery_model::Files;
use enginery_model::files::GGUF;
use enginery_model::text::Text;
use enginery_runtime::llama::{self, Context, Model};
use enginery_runtime::{Draft, Generation, Load, Server, Setup, Tuning};
use enginery_spec::TokenIds;
use enginery_targets::devices;
use futures_util::future::BoxFuture;
use tokio::sync::Semaphore;

use self::ask::{Ask, Input};
use self::prompt::Prompter;
use self::seal::Seal;
pub use self::supervised::{Order, Served};
pub use self::vendor_chats::VendorChats;
use self::wire::{Health, Models, Tokens};

/// The header in which the gateway says for how many microseconds it has held a request.
pub const WAITED: &str = "x-enginery-waited";
/// The one in which it says which adapter the request names, by its index.
pub const ADAPTER: &str = "x-enginery-adapter";

/// How often a replica looks for faults that nothing tells it of. Each look costs an idle host a wake-up.
const LOOK: std::time::Duration = std::time::Duration::from_secs(5);

/// Each reader is a thread with a heap of its own, so a burst of requests must not start hundreds.
static READERS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(host::threads().clamp(4, 16)));

/// An engine that takes requests.
pub struct Loaded {
    pub router: Router,
    /// Ends if it no longer can.
    pub stopped: BoxFuture<'static, Error>,
}

impl Loaded {
    /// Blocking.
    pub fn embedded(
        folder: &Path,
        launch: Launch,
        models: Option<Models>,
        seats: Option<&Path>,
    ) -> Result<Self> {
        // The load has better words for a missing file.
        let seal = Seal::on(&folder.join(GGUF));
        let (engine, seal) = (Arc::new(Engine::load(folder, launch, models, seats)?), seal?);
        let router = engine.clone().router().layer(middleware::from_fn_with_state(seal.clone(), seal::guard));
        let patience = hang::patience(host::size(&folder.join(GGUF)), engine.load.sequence_length);
        let pulse = match &engine.service {
            Service::Generation(server) => server.pulse.clone(),
            Service::Embeddings(service) => service.pulse.clone(),
        };
        let stopped = async move {
            tokio::select! {
                error = hang::watch(pulse, patience) => error,
                error = engine.stopped() => error,
                error = seal.broken() => error,
            }
        };
        Ok(Self { router, stopped: Box::pin(stopped) })
    }

    pub fn vendors(
        server: Arc<enginery_targets::tools::Server>,
        chats: VendorChats,
        models: Option<Models>,
    ) -> Self {
        Self {
            router: proxy::router(server.clone(), chats, models),
            stopped: Box::pin(async move { server.stopped().await }),
        }
    }
}

/// The routes that need no engine.
fn overview<S: Clone + Send + Sync + 'static>(models: Option<Models>) -> Router<S> {
    let models = models.unwrap_or_default();
    let named = models.clone();
    let one =
        async move |axum::extract::Path(name): axum::extract::Path<String>| named.named(&name).map(Json);
    Router::new()
        .route("/healthz", get(Json(Health::OK)))
        .route("/readyz", get(Json(Health::OK)))
        .route("/v1/models", get(Json(models)))
        .route("/v1/models/{*model}", get(one))
}

pub struct Engine {
    id: String,
    text: Arc<Text>,
    prompter: Prompter,
    /// Whose token ids an embedding model takes.
    token_ids: Option<TokenIds>,
    load: Load,
    service: Service,
    defaults: Generation,
    adapters: Vec<String>,
    /// `None` behind the gateway, which has matched the name already.
    models: Option<Models>,
}

enum Service {
    Generation(Server),
    Embeddings(embeddings::Service),
}

impl Engine {
    /// Blocking. Nothing is served, and llama.cpp sees no file, before the digests are checked.
    fn load(folder: &Path, launch: Launch, models: Option<Models>, seats: Option<&Path>) -> Result<Self> {
        // Requests may be waiting, and the tokenizer takes as long as a small model's weights.
        let files = Files::in_folder(folder)?;
        // In a state folder, adapters and drafts lie beside the engines.
        let attached =
            Some(folder.join(ATTACHED)).filter(|own| own.is_dir()).unwrap_or_else(|| folder.join(".."));
        let adapters = launch.attached.adapters.values().map(|adapter| adapter.verified(&attached));
        let adapters = adapters.collect::<Result<Vec<_>>>()?;
        let (serving, most) = (launch.serving, host::threads_of_one(launch.serving.replicas));
        let devices = devices::open(&launch.placement, most, seats)?;
        let (text, model) = std::thread::scope(|scope| {
            let text = scope.spawn(|| files.has_tokenizer().then(|| Text::load(&files, None)));
            let model = engine::verify(folder, Some(&launch.sha256)).and_then(|_| {
                Ok(Model::on(&devices, &folder.join(GGUF), &adapters, launch.load.batch_size)?)
            });
            (text.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), model)
        });
        let model = model?;
        let text = Arc::new(model.text(text.transpose()?, &files)?);
        if let Some((key, range)) = launch.defaults.fault(text.tokenizer.size()) {
            return Err(Error::stall(format!("`serve.defaults.{key}` must be {range}"), "correct the spec"));
        }
        let tuning = launch.tuning.unwrap_or_else(|| Tuning::usual(most));
        let load =
            Load { flash_attention: tuning.flash_attention.or(launch.load.flash_attention), ..launch.load };
        let threads = tuning.threads.min(most);
        let draft = launch.attached.draft.map(|draft| -> Result<_> {
            let model =
                Model::on(&devices.first_gpu(), &draft.files.verified(&attached)?, &[], load.batch_size)?;
            let sequence_length = draft.load.sequence_length.min(load.sequence_length);
            let context = Context::new(
                &model,
                Load { batch_size: load.batch_size, sequence_length, ..draft.load },
                threads,
            )?;
            Ok(Draft::new(Box::new(context), model.vocabulary(), sequence_length, draft.cost))
        });
        let service = match model.embedding() {
            Some(embedding) => {
                Service::Embeddings(embeddings::Service::new(&model, embedding, load, threads)?)
            }
            None => {
                let (context, setup) =
                    (llama::backend(&model, load, threads)?, Setup { load, serving, tuning });
                Service::Generation(Server::start(context, draft.transpose()?, text.clone(), setup)?)
            }
        };
        let adapters = launch.attached.adapters.into_keys().collect();
        let prompter = Prompter::new(text.clone(), launch.tokenization.special_tokens)?;
        let token_ids = launch.tokenization.token_ids;
        Ok(Self {
            id: launch.engine,
            text,
            prompter,
            token_ids,
            load,
            service,
            defaults: launch.defaults,
            adapters,
            models,
        })
    }

    /// Refuses a name that is not served. Behind the gateway, a header tells the adapter.
    fn adapter_of(&self, model: &str) -> Result<Option<usize>, Rejection> {
        let adapter = self
            .models
            .as_ref()
            .map(|models| models.named(model))
            .transpose()?
            .and_then(|model| model.adapter);
        Ok(self.adapters.iter().position(|name| Some(name) == adapter.as_ref()))
    }

    fn server(&self) -> Result<&Server, Rejection> {
        match &self.service {
            Service::Generation(server) => Ok(server),
            Service::Embeddings(_) => {
                Err(Rejection::invalid("this is an embedding model, and generates no text")
                    .param("model")
                    .hint("use /v1/embeddings"))
            }
        }
    }

    /// Returns if decoding has ended for good, which only a fault can cause.
    async fn stopped(&self) -> Error {
        while self.server().map_or(true, Server::is_running) {
            tokio::time::sleep(LOOK).await;
        }
        Error::stall("the engine stopped decoding", "this is a fault in Enginery; report it")
    }

    fn router(self: Arc<Self>) -> Router {
        let router = overview(self.models.clone())
            .route("/v1/chat/completions", post(openai::chat))
            .route("/v1/completions", post(openai::complete))
            .route("/v1/messages", post(anthropic::messages))
            .route("/v1/messages/count_tokens", post(anthropic::count))
            .route("/v1/embeddings", post(embeddings::embed))
            .route("/tokenize", post(tokenize));
        with_fallbacks(router.with_state(self))
    }

    /// Reads a body, and works on it off the threads that carry other replies.
    async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        body: Body,
        work: impl FnOnce(Arc<Self>, &[u8]) -> Result<T, Rejection> + Send + 'static,
    ) -> Result<T, Rejection> {
        let (body, engine) = (read_body(body).await?, self.clone());
        let turn = READERS.acquire().await;
        tokio::task::spawn_blocking(move || (work(engine, &body), turn).0).await.map_err(Error::from)?
    }

    /// Blocking.
    fn tokens(&self, mut ask: Ask) -> Result<Vec<u32>, Rejection> {
        self.adapter_of(&ask.model)?;
        match (&ask.input, &self.service) {
            (Input::Text(text), Service::Embeddings(service)) => service
                .ids(&self.text, text, usize::MAX)
                .map_err(|problem| Rejection::problem(StatusCode::BAD_REQUEST, problem)),
            _ => {
                self.server()?;
                Ok(ask.prompt(&self.prompter)?.ids)
            }
        }
    }
}

async fn tokenize(State(engine): State<Arc<Engine>>, body: Body) -> Result<Json<Tokens>, Rejection> {
    let tokens = engine.read(body, |engine, body| engine.tokens(openai::request::tokenize(body)?)).await?;
    Ok(Json(Tokens { count: tokens.len(), max_model_len: engine.load.sequence_length, tokens }))
}
