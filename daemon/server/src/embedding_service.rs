//! Shares one embedding model among concurrent requests.

use std::sync::Arc;

use axum::http::StatusCode;
use enginery_base::error::Error;
use enginery_base::http::Rejection;
use enginery_model::text::TextProcessor;
use enginery_model::{Embedding, Problem};
use enginery_runtime::llama::{Embedder, LlamaModel};
use enginery_runtime::{Heartbeat, Load};
use tokio::sync::{Mutex, Semaphore};

const MAX_WAITING: usize = 256;

pub struct EmbeddingService {
    pub embedding: Embedding,
    /// Requests take the lock for one step at a time, so a query need not wait for a whole batch of documents.
    embedder: Arc<Mutex<Embedder>>,
    queue_places: Semaphore,
    pub heartbeat: Heartbeat,
}

impl EmbeddingService {
    pub fn new(
        model: &Arc<LlamaModel>,
        embedding: Embedding,
        load: Load,
        threads: usize,
    ) -> Result<Self, Problem> {
        let embedder = Arc::new(Mutex::new(Embedder::new(model, embedding.clone(), load, threads)?));
        Ok(Self {
            embedding,
            embedder,
            queue_places: Semaphore::new(MAX_WAITING),
            heartbeat: Heartbeat::default(),
        })
    }

    pub fn tokenize(
        &self,
        text: &TextProcessor,
        input: &str,
        max_tokens: usize,
    ) -> Result<Vec<u32>, Problem> {
        text.tokenizer.encode_for_embedding(&self.embedding.prepare(input), max_tokens)
    }

    /// Returns a vector for each text, or refuses the request if too many are waiting. `field` is the
    /// one that holds the texts.
    pub async fn embed(&self, texts: Vec<Vec<u32>>, field: &str) -> Result<Vec<Vec<f32>>, Rejection> {
        let Ok(_place) = self.queue_places.try_acquire() else {
            let message = format!("{MAX_WAITING} requests are waiting already");
            return Err(Rejection::new(StatusCode::TOO_MANY_REQUESTS, message));
        };
        let texts = Arc::new(texts);
        let mut vectors = Vec::new();
        while vectors.len() < texts.len() {
            let mut embedder = self.embedder.clone().lock_owned().await;
            let texts = texts.clone();
            let next_text = vectors.len();
            let heartbeat = self.heartbeat.clone();
            let step =
                tokio::task::spawn_blocking(move || heartbeat.step(|| embedder.step(&texts[next_text..])));
            let result = step.await.map_err(Error::from)?;
            vectors
                .extend(result.map_err(|problem| {
                    Rejection::from_problem(StatusCode::INTERNAL_SERVER_ERROR, problem)
                })?);
        }
        if let Some(index) = vectors.iter().position(|vector| vector.iter().any(|value| !value.is_finite())) {
            let message = format!("the engine gave NaN or infinity for `{field}[{index}]`");
            return Err(Rejection::new(StatusCode::INTERNAL_SERVER_ERROR, message)
                .hint("build it with `quantization: float32`"));
        }
        Ok(vectors)
    }
}
