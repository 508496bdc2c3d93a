//! OpenAI's `/v1/embeddings`.

use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use base64::Engine as _;
use enginery_base::error::Error;
use enginery_base::http::{Rejection, read_body};
use enginery_model::text::Text;
use enginery_model::{Embedding, Problem};
use enginery_runtime::llama::{Embedder, Model};
use enginery_runtime::{Load, Pulse};
use enginery_spec::TokenIds;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, Semaphore};

use crate::cache_salt::SaltField;
use crate::fields::{Fields, typed, unsupported};
use crate::supervised::Served;
use crate::{Engine, openai_ids};

/// OpenAI's limit.
const MAX_INPUTS: usize = 2048;
const MAX_WAITING: usize = 256;
const FIELDS: [&str; 7] =
    ["model", "input", "encoding_format", "dimensions", "truncate_prompt_tokens", "user", "cache_salt"];

pub(super) struct Service {
    embedding: Embedding,
    /// Requests take turns step by step, so a query need not wait for a whole batch of documents.
    embedder: Arc<Mutex<Embedder>>,
    room: Semaphore,
    pub pulse: Pulse,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EmbeddingRequest {
    model: String,
    /// Token ids need the spec's `serve.token_ids`.
    input: Inputs,
    encoding_format: Option<Encoding>,
    /// Can only be the model's own.
    dimensions: Option<usize>,
    /// Cuts each text to this many tokens; -1 stands for the engine's limit. Without it, a longer text is refused.
    #[schemars(range(min = -1))]
    truncate_prompt_tokens: Option<i64>,
    /// Written to the server's log.
    user: Option<String>,
    /// Changes nothing, as no request for embeddings shares work with another.
    #[serde(rename = "cache_salt")]
    _cache_salt: Option<SaltField>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a text or token ids, or a list of either")]
enum Inputs {
    Text(String),
    Texts(Vec<String>),
    Ids(Vec<u32>),
    Lists(Vec<Vec<u32>>),
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Float,
    Base64,
}

#[derive(Serialize, JsonSchema)]
pub struct Embeddings {
    object: &'static str,
    data: Vec<Embedded>,
    model: String,
    usage: EmbeddingUsage,
}

#[derive(Serialize, JsonSchema)]
struct Embedded {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    /// Of little-endian float32.
    Base64(String),
}

#[derive(Serialize, JsonSchema)]
struct EmbeddingUsage {
    prompt_tokens: usize,
    total_tokens: usize,
}

impl Service {
    pub fn new(
        model: &Arc<Model>,
        embedding: Embedding,
        load: Load,
        threads: usize,
    ) -> Result<Self, Problem> {
        let embedder = Arc::new(Embedder::new(model, embedding.clone(), load, threads)?.into());
        Ok(Self { embedding, embedder, room: Semaphore::new(MAX_WAITING), pulse: Pulse::default() })
    }

    pub fn ids(&self, text: &Text, input: &str, limit: usize) -> Result<Vec<u32>, Problem> {
        text.tokenizer.encode_whole(&self.embedding.prepare(input), limit)
    }

    async fn vectors(&self, texts: Vec<Vec<u32>>) -> Result<Vec<Vec<f32>>, Rejection> {
        let (texts, mut vectors) = (Arc::new(texts), Vec::new());
        while vectors.len() < texts.len() {
            let (mut embedder, texts, done) =
                (self.embedder.clone().lock_owned().await, texts.clone(), vectors.len());
            let pulse = self.pulse.clone();
            let step = tokio::task::spawn_blocking(move || pulse.step(|| embedder.step(&texts[done..])))
                .await
                .map_err(Error::from)?;
            vectors.extend(
                step.map_err(|problem| Rejection::problem(StatusCode::INTERNAL_SERVER_ERROR, problem))?,
            );
        }
        match vectors.iter().position(|vector| vector.iter().any(|value| !value.is_finite())) {
            None => Ok(vectors),
            Some(index) => {
                let message = format!("the engine gave NaN or infinity for `input[{index}]`");
                Err(Rejection::new(StatusCode::INTERNAL_SERVER_ERROR, message)
                    .hint("build it with `quantization: float32`"))
            }
        }
    }
}

impl Engine {
    fn embeddings(&self) -> Result<&Service, Rejection> {
        match &self.service {
            crate::Service::Embeddings(service) => Ok(service),
            crate::Service::Generation(_) => {
                Err(Rejection::invalid("this model generates text, and gives no embeddings")
                    .param("model")
                    .hint("name a job whose model is an embedding model"))
            }
        }
    }

    /// Blocking. With the ids of each input.
    fn read_embedding(&self, body: &[u8]) -> Result<(EmbeddingRequest, Vec<Vec<u32>>), Rejection> {
        let Fields(fields) = Fields::parse(body)?;
        if let Some(key) = fields.keys().find(|key| !FIELDS.contains(&key.as_str())) {
            return Err(unsupported(key, "", &FIELDS));
        }
        if let Some(key) = FIELDS[..2].iter().find(|key| !fields.contains_key(**key)) {
            return Err(Rejection::invalid(format!("`{key}` is missing")).param(*key));
        }
        let request: EmbeddingRequest = typed(fields.into(), "")?;
        self.models.as_ref().map(|models| models.named(&request.model)).transpose()?;
        let (service, limit, tokenizer) =
            (self.embeddings()?, self.load.sequence_length, &self.text.tokenizer);
        let shortest = tokenizer.prefix().len() + tokenizer.suffix().len() + 1;
        let cut = match request.truncate_prompt_tokens {
            None => usize::MAX,
            Some(-1) => limit,
            Some(cut) if (shortest as i64..=limit as i64).contains(&cut) => cut as usize,
            Some(_) => {
                let message = format!("`truncate_prompt_tokens` must be -1, or from {shortest} to {limit}");
                return Err(Rejection::invalid(message).param("truncate_prompt_tokens"));
            }
        };
        let texts = self.input_ids(service, &request.input, cut)?;
        let invalid = |message: String| Rejection::invalid(message).param("input");
        for (index, ids) in texts.iter().enumerate() {
            if ids.len() > limit {
                let message = format!("`input[{index}]` has {} tokens, but the limit is {limit}", ids.len());
                let hint = "split it, send `truncate_prompt_tokens: -1`, or raise `target.sequence_length`";
                return Err(invalid(message).code("context_length_exceeded").hint(hint));
            } else if ids.is_empty() || ids.iter().any(|id| *id as usize >= tokenizer.size()) {
                return Err(invalid(format!(
                    "`input[{index}]` must be one or more ids below {}",
                    tokenizer.size()
                ))
                .hint("send text, or this model's own ids"));
            } else if let Some(padding) = tokenizer.roberta_padding()
                && ids.contains(&padding)
            {
                return Err(invalid(format!("`input[{index}]` holds the padding token, id {padding}"))
                    .hint("send each text's ids without padding"));
            }
        }
        Ok((request, texts))
    }

    /// The model's ids for each input, with at most `cut` in each.
    fn input_ids(&self, service: &Service, input: &Inputs, cut: usize) -> Result<Vec<Vec<u32>>, Rejection> {
        let (texts, lists): (&[String], &[Vec<u32>]) = match input {
            Inputs::Text(text) => (std::slice::from_ref(text), &[]),
            Inputs::Texts(texts) => (texts, &[]),
            Inputs::Ids(ids) => (&[], std::slice::from_ref(ids)),
            Inputs::Lists(lists) => (&[], lists),
        };
        if !(1..=MAX_INPUTS).contains(&(texts.len() + lists.len())) {
            return Err(
                Rejection::invalid(format!("`input` must hold 1 to {MAX_INPUTS} texts")).param("input")
            );
        }
        let encode = |texts: &[String]| {
            let all = texts.iter().map(|text| service.ids(&self.text, text, cut));
            all.collect::<Result<_, _>>()
                .map_err(|problem| Rejection::problem(StatusCode::BAD_REQUEST, problem))
        };
        if lists.is_empty() {
            return encode(texts);
        }
        match self.token_ids {
            Some(TokenIds::Openai) => encode(&openai_ids::decode(lists)?),
            Some(TokenIds::Model) => {
                Ok(lists.iter().map(|ids| truncated(ids, cut, self.text.tokenizer.suffix())).collect())
            }
            // Any tokenizer's ids would give a vector, and nothing would show that it is wrong. Clients show
            // only the message, so that has the remedy.
            None => {
                let remedy = "send text (in LangChain, set check_embedding_ctx_length=False), or set the spec's \
                    `serve.token_ids` to `openai` for OpenAI's ids, which LangChain sends, or to `model` for this \
                    model's own";
                let message =
                    format!("`input` holds token ids, and it is not known whose they are: {remedy}");
                Err(Rejection::invalid(message).param("input").hint("send text, or set `serve.token_ids`"))
            }
        }
    }
}

/// The first `limit` ids, but with the tokens that end a text, at which some models take its vector.
fn truncated(ids: &[u32], limit: usize, suffix: &[u32]) -> Vec<u32> {
    if ids.len() <= limit {
        return ids.to_vec();
    }
    let suffix = if ids.ends_with(suffix) { suffix } else { &[] };
    [&ids[..limit - suffix.len()], suffix].concat()
}

pub(super) async fn embed(
    State(engine): State<Arc<Engine>>,
    body: Body,
) -> Result<Json<Embeddings>, Rejection> {
    let (arrived, body, reader) = (Instant::now(), read_body(body).await?, engine.clone());
    let (request, texts) =
        tokio::task::spawn_blocking(move || reader.read_embedding(&body)).await.map_err(Error::from)??;
    let (service, tokens) = (engine.embeddings()?, texts.iter().map(Vec::len).sum());
    let busy = |_| {
        Rejection::new(StatusCode::TOO_MANY_REQUESTS, format!("{MAX_WAITING} requests are waiting already"))
    };
    let _place = service.room.try_acquire().map_err(busy)?;
    let vectors = service.vectors(texts).await?;
    if let Some(width) =
        Some(vectors[0].len()).filter(|width| request.dimensions.is_some_and(|wanted| wanted != *width))
    {
        return Err(Rejection::invalid(format!("`dimensions` can only be {width} for this model"))
            .param("dimensions"));
    }
    if let Some(user) = &request.user {
        tracing::info!(
            "{} embeddings are for the user {:?}",
            vectors.len(),
            &user[..user.floor_char_boundary(200)]
        );
    }
    if engine.models.is_none() {
        let first_token_seconds = arrived.elapsed().as_secs_f64();
        Served::tell(Served {
            prompt_tokens: tokens,
            completion_tokens: 0,
            first_token_seconds,
            decode_seconds: 0.0,
        });
    }
    let data = vectors.into_iter().enumerate().map(|(index, vector)| {
        let bytes = || vector.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
        let embedding = match request.encoding_format {
            Some(Encoding::Base64) => {
                Vector::Base64(base64::engine::general_purpose::STANDARD.encode(bytes()))
            }
            Some(Encoding::Float) | None => Vector::Floats(vector),
        };
        Embedded { object: "embedding", index, embedding }
    });
    let usage = EmbeddingUsage { prompt_tokens: tokens, total_tokens: tokens };
    Ok(Json(Embeddings { object: "list", data: data.collect(), model: request.model, usage }))
}
