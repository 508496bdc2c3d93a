//! OpenAI's `/v1/embeddings`.

use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use base64::Engine as _;
use enginery_base::http::Rejection;
use enginery_model::text::Tokenizer;
use enginery_spec::TokenIds;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::cache_salt::SaltField;
use crate::embedding_service::EmbeddingService;
use crate::engine::Engine;
use crate::fields::{Fields, invalid_field, user_for_log};
use crate::openai::ADVISORY_FIELDS;
use crate::openai_ids;
use crate::supervised::ReplyStats;

/// OpenAI has the same limit.
pub(crate) const MAX_INPUTS: usize = 2048;

#[derive(Deserialize, JsonSchema)]
pub struct EmbeddingRequest {
    model: String,
    /// Token ids need the spec's `serve.token_ids`.
    input: Inputs,
    encoding_format: Option<Encoding>,
    /// This can only be the length of the model's vectors.
    dimensions: Option<usize>,
    /// Cuts each text to this many tokens; -1 stands for the engine's limit. Without it or the spec's
    /// `serve.truncate`, a longer text is refused.
    #[schemars(range(min = -1))]
    truncate_prompt_tokens: Option<i64>,
    /// This is written to the server's log.
    user: Option<String>,
    /// This changes nothing, as no request for embeddings shares work with another.
    #[serde(rename = "cache_salt")]
    _cache_salt: Option<SaltField>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a text or token ids, or a list of either")]
pub(crate) enum Inputs {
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
    usage: InputUsage,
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
    /// The values are little-endian float32.
    Base64(String),
}

/// The tokens of a request that generates none.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "EmbeddingUsage")]
pub(crate) struct InputUsage {
    prompt_tokens: usize,
    total_tokens: usize,
}

impl InputUsage {
    pub fn of(texts: &[Vec<u32>]) -> Self {
        let tokens = texts.iter().map(Vec::len).sum();
        Self { prompt_tokens: tokens, total_tokens: tokens }
    }

    /// Reports a request that has been answered, for the daemon's metrics.
    pub fn publish(&self, engine: &Engine, arrived: Instant) {
        if engine.is_behind_gateway() {
            let stats = ReplyStats {
                prompt_tokens: self.prompt_tokens,
                completion_tokens: 0,
                first_token_seconds: arrived.elapsed().as_secs_f64(),
                decode_seconds: 0.0,
            };
            stats.publish();
        }
    }
}

/// Parses and checks a body, and returns the request with the ids of each input. The call blocks.
fn parse_request(
    engine: &Engine,
    fields: &mut Fields,
) -> Result<(EmbeddingRequest, Vec<Vec<u32>>), Rejection> {
    fields.discard(ADVISORY_FIELDS);
    fields.refuse_unless_default(&[
        ("add_special_tokens", "true"),
        ("normalize", "null"),
        ("input_type", "null"),
    ])?;
    let request: EmbeddingRequest = fields.take_all(&["model", "input"])?;
    let max_tokens = match request.truncate_prompt_tokens {
        Some(requested) => truncation_length(requested, &engine.text.tokenizer, engine.load.sequence_length)?,
        None => engine.max_input_tokens(),
    };
    let texts = encode_inputs(engine, &request.model, &request.input, max_tokens)?;
    Ok((request, texts))
}

/// The checked ids of each input, with at most `max_tokens` in each. The call blocks.
pub(crate) fn encode_inputs(
    engine: &Engine,
    model: &str,
    input: &Inputs,
    max_tokens: usize,
) -> Result<Vec<Vec<u32>>, Rejection> {
    engine.resolve_model_name(model)?;
    let texts = input_ids(engine, engine.embedding_service()?, input, max_tokens)?;
    for (index, ids) in texts.iter().enumerate() {
        check_input(index, ids, &engine.text.tokenizer, engine.load.sequence_length)?;
    }
    Ok(texts)
}

/// Embeds the texts of a request, and reports it. `dimensions` is the length of the vectors that it asks for.
pub(crate) async fn vectors_for(
    engine: &Engine,
    texts: Vec<Vec<u32>>,
    dimensions: Option<usize>,
    arrived: Instant,
) -> Result<Vec<Vec<f32>>, Rejection> {
    let usage = InputUsage::of(&texts);
    let vectors = engine.embedding_service()?.embed(texts, "input").await?;
    let width = vectors[0].len();
    if dimensions.is_some_and(|dimensions| dimensions != width) {
        return Err(invalid_field("dimensions", &format!("can only be {width} for this model")));
    }
    usage.publish(engine, arrived);
    Ok(vectors)
}

/// The length to which `truncate_prompt_tokens` cuts each input.
fn truncation_length(requested: i64, tokenizer: &Tokenizer, limit: usize) -> Result<usize, Rejection> {
    // The tokens that the tokenizer adds must fit, with one token of the text.
    let shortest = tokenizer.prefix().len() + tokenizer.suffix().len() + 1;
    match requested {
        -1 => Ok(limit),
        length if (shortest as i64..=limit as i64).contains(&length) => Ok(length as usize),
        _ => Err(invalid_field(
            "truncate_prompt_tokens",
            &format!("must be -1, or from {shortest} to {limit}"),
        )),
    }
}

fn check_input(index: usize, ids: &[u32], tokenizer: &Tokenizer, limit: usize) -> Result<(), Rejection> {
    let invalid = |cause: String| Rejection::invalid(format!("`input[{index}]` {cause}")).param("input");
    if ids.len() > limit {
        let cause = format!("has {} tokens, but the limit is {limit}", ids.len());
        let hint = "split it, send `truncate_prompt_tokens: -1`, set `serve.truncate: true`, or raise \
                    `target.sequence_length`";
        return Err(invalid(cause).code("context_length_exceeded").hint(hint));
    }
    if ids.is_empty() || ids.iter().any(|id| *id as usize >= tokenizer.size()) {
        let cause = format!("must be one or more ids below {}", tokenizer.size());
        return Err(invalid(cause).hint("send text, or this model's own ids"));
    }
    if let Some(padding) = tokenizer.roberta_padding()
        && ids.contains(&padding)
    {
        return Err(invalid(format!("holds the padding token, id {padding}"))
            .hint("send each text's ids without padding"));
    }
    Ok(())
}

/// The model's ids for each input, with at most `max_tokens` in each.
fn input_ids(
    engine: &Engine,
    service: &EmbeddingService,
    input: &Inputs,
    max_tokens: usize,
) -> Result<Vec<Vec<u32>>, Rejection> {
    let input_count = match input {
        Inputs::Text(_) | Inputs::Ids(_) => 1,
        Inputs::Texts(texts) => texts.len(),
        Inputs::Lists(lists) => lists.len(),
    };
    if !(1..=MAX_INPUTS).contains(&input_count) {
        return Err(invalid_field("input", &format!("must hold 1 to {MAX_INPUTS} texts")));
    }
    let encode = |texts: &[String]| {
        let encoded: Result<_, _> =
            texts.iter().map(|text| service.tokenize(&engine.text, text, max_tokens)).collect();
        encoded.map_err(|problem| Rejection::from_problem(StatusCode::BAD_REQUEST, problem))
    };
    let id_lists = match input {
        Inputs::Text(text) => return encode(std::slice::from_ref(text)),
        Inputs::Texts(texts) => return encode(texts),
        Inputs::Ids(ids) => std::slice::from_ref(ids),
        Inputs::Lists(lists) => lists,
    };
    match engine.token_ids {
        Some(TokenIds::Openai) => encode(&openai_ids::decode(id_lists)?),
        Some(TokenIds::Model) => Ok(id_lists
            .iter()
            .map(|ids| truncated(ids, max_tokens, engine.text.tokenizer.suffix()))
            .collect()),
        // The ids of a wrong tokenizer would still give a vector, and nothing would show that it is wrong. Clients show
        // only an error's message and not its hint, so the remedy is in the message.
        None => {
            let remedy = "send text (in LangChain, set check_embedding_ctx_length=False), or set the spec's \
                    `serve.token_ids` to `openai` for OpenAI's ids, which LangChain sends, or to `model` for this \
                    model's own";
            let message = format!("`input` holds token ids, and it is not known whose they are: {remedy}");
            Err(Rejection::invalid(message).param("input").hint("send text, or set `serve.token_ids`"))
        }
    }
}

/// Cuts the ids to `limit`, but keeps `suffix`, the tokens that end a text. Some models take the text's vector at those
/// tokens.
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
) -> Result<impl IntoResponse, Rejection> {
    let arrived = Instant::now();
    let parse = |engine: Arc<Engine>, fields: &mut Fields| parse_request(&engine, fields);
    let (ignored, (request, texts)) = engine.process_body(body, parse).await?;
    let usage = InputUsage::of(&texts);
    let vectors = vectors_for(&engine, texts, request.dimensions, arrived).await?;
    if let Some(user) = &request.user {
        tracing::info!("{} embeddings are for the user {:?}", vectors.len(), user_for_log(user));
    }
    let data = vectors.into_iter().enumerate().map(|(index, vector)| Embedded {
        object: "embedding",
        index,
        embedding: encode_vector(vector, request.encoding_format),
    });
    Ok((ignored, Json(Embeddings { object: "list", data: data.collect(), model: request.model, usage })))
}

fn encode_vector(vector: Vec<f32>, encoding: Option<Encoding>) -> Vector {
    match encoding {
        Some(Encoding::Base64) => {
            let bytes: Vec<u8> = vector.iter().flat_map(|value| value.to_le_bytes()).collect();
            Vector::Base64(base64::engine::general_purpose::STANDARD.encode(bytes))
        }
        Some(Encoding::Float) | None => Vector::Floats(vector),
    }
}
