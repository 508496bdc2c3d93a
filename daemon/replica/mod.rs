//! `enginery serve`: a whole OpenAI server for one engine.

pub mod embeddings;
mod generate;
pub mod request;
mod tools;
pub mod wire;

use std::path::Path;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use enginery_model::Files;
use enginery_model::files::GGUF;
use enginery_model::text::Text;
use enginery_runtime::llama::{Context, Model};
use enginery_runtime::{Generation, Load, Server};

use self::request::{Input, Parsed};
use self::wire::{Health, Models, Tokens};
use crate::build::engine;
use crate::error::{Error, Result};
use crate::host;
use crate::http::{Rejection, read_body, with_fallbacks};
use crate::supervisor::Launch;

/// The header in which the gateway says for how many microseconds it has held a request.
pub const WAITED: &str = "x-enginery-waited";

pub struct Engine {
    id: String,
    text: Arc<Text>,
    load: Load,
    service: Service,
    defaults: Generation,
    /// `None` behind the gateway, which has matched the name already.
    models: Option<Models>,
}

enum Service {
    Generation(Server),
    Embeddings(embeddings::Service),
}

impl Engine {
    /// Blocking. Nothing is served, and llama.cpp sees no file, before the digests are checked.
    pub fn load(folder: &Path, launch: Launch, models: Option<Models>) -> Result<Self> {
        // Requests may be waiting, and the tokenizer takes as long as a small model's weights.
        let files = Files::in_folder(folder)?;
        let (text, model) = std::thread::scope(|scope| {
            let text = scope.spawn(|| files.has_tokenizer().then(|| Text::load(&files, None)));
            let model = engine::verify(folder, Some(&launch.sha256))
                .and_then(|_| Ok(Model::load(&folder.join(GGUF))?));
            (text.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), model)
        });
        let model = model?;
        let text = Arc::new(text.unwrap_or_else(|| model.text(&files))?.fitted(model.vocabulary()));
        if let Some((key, range)) = launch.defaults.fault(text.tokenizer.size()) {
            return Err(Error::stall(format!("`serve.defaults.{key}` must be {range}"), "correct the spec"));
        }
        let (load, threads) = (launch.load, host::threads());
        let service = match model.embedding() {
            Some(embedding) => {
                Service::Embeddings(embeddings::Service::new(&model, embedding, load, threads)?)
            }
            None => Service::Generation(Server::start(
                Box::new(Context::new(&model, load, threads)?),
                text.clone(),
                load,
            )),
        };
        Ok(Self { id: launch.engine, text, load, service, defaults: launch.defaults, models })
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
    pub async fn stopped(&self) -> Error {
        while self.server().map_or(true, Server::is_running) {
            tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        }
        Error::stall("the engine stopped decoding", "this is a fault in Enginery; report it")
    }

    pub fn router(self: Arc<Self>) -> Router {
        let models = self.models.clone().unwrap_or_default();
        let named = models.clone();
        let router = Router::new()
            .route("/healthz", get(Json(Health::OK)))
            .route("/readyz", get(Json(Health::OK)))
            .route("/v1/models", get(Json(models)))
            .route(
                "/v1/models/{*model}",
                get(async move |axum::extract::Path(name): axum::extract::Path<String>| {
                    named.named(&name).map(Json)
                }),
            )
            .route("/v1/chat/completions", post(generate::chat))
            .route("/v1/completions", post(generate::complete))
            .route("/v1/embeddings", post(embeddings::embed))
            .route("/tokenize", post(tokenize));
        with_fallbacks(router.with_state(self))
    }

    /// Parses a request and tokenizes its input, off the threads that carry other replies.
    async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        body: Body,
        parse: fn(&[u8]) -> Result<Parsed<T>, Rejection>,
    ) -> Result<(String, Vec<u32>, T), Rejection> {
        let (body, engine) = (read_body(body).await?, self.clone());
        let work = move || {
            let Parsed { model, input, options } = parse(&body)?;
            engine.models.as_ref().map(|models| models.named(&model)).transpose()?;
            let ids = match (&input, &engine.service) {
                (Input::Chat(chat), _) => {
                    engine.server()?.text.chat_ids(chat, enginery_model::text::Date::Today)
                }
                (Input::Text(text), Service::Embeddings(service)) => {
                    service.ids(&engine.text, text, usize::MAX)
                }
                (Input::Text(prompt), Service::Generation(_)) => engine.text.tokenizer.encode_prompt(prompt),
            };
            Ok((model, ids.map_err(|problem| Rejection::problem(StatusCode::BAD_REQUEST, problem))?, options))
        };
        tokio::task::spawn_blocking(work).await.map_err(Error::from)?
    }
}

async fn tokenize(State(engine): State<Arc<Engine>>, body: Body) -> Result<Json<Tokens>, Rejection> {
    let (_, tokens, _) = engine.read(body, request::tokenize).await?;
    Ok(Json(Tokens { count: tokens.len(), max_model_len: engine.load.sequence_length, tokens }))
}
