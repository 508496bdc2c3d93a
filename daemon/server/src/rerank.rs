//! `/v1/rerank`, in the form that Cohere, Jina and vLLM share.

use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use enginery_base::http::Rejection;
use enginery_model::text::{PairEncoder, TextProcessor};
use enginery_model::{Problem, Reranker};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::embedding_service::EmbeddingService;
use crate::embeddings::{InputUsage, MAX_INPUTS};
use crate::engine::Engine;
use crate::fields::{FieldDefaults, Fields, invalid_field, user_for_log};

/// The query is tokenized again with each document, so it has a tighter limit than the body.
const MAX_QUERY_BYTES: usize = 32 << 10;
/// These fields change the scores at Cohere or vLLM, so they cannot be ignored.
const UNSUPPORTED_FIELDS: &FieldDefaults = &[
    ("max_tokens_per_doc", "null"),
    ("max_chunks_per_doc", "null"),
    ("rank_fields", r#"["text"]"#),
    ("truncate_prompt_tokens", "null"),
    ("instruction", "null"),
];

/// A reranker, shared among concurrent requests.
pub(crate) struct RerankService {
    reranker: Reranker,
    pairs: PairEncoder,
    pub embeddings: EmbeddingService,
}

impl RerankService {
    pub fn new(
        reranker: Reranker,
        embeddings: EmbeddingService,
        text: Arc<TextProcessor>,
    ) -> Result<Self, Problem> {
        Ok(Self { reranker, pairs: PairEncoder::new(text, &embeddings.embedding)?, embeddings })
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct RerankRequest {
    model: String,
    query: String,
    #[schemars(length(min = 1, max = 2048))]
    documents: Vec<Document>,
    /// How many of the best documents to return. Default: all.
    #[schemars(range(min = 1))]
    top_n: Option<usize>,
    /// Whether each result repeats its document. Default: false.
    return_documents: Option<bool>,
    /// This is written to the server's log.
    user: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a text, or an object with only a `text`")]
enum Document {
    Text(String),
    Object(DocumentText),
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct DocumentText {
    text: String,
}

impl Document {
    fn text(&self) -> &str {
        let (Self::Text(text) | Self::Object(DocumentText { text })) = self;
        text
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Ranking {
    model: String,
    /// The best document comes first.
    results: Vec<RankedDocument>,
    usage: InputUsage,
}

#[derive(Serialize, JsonSchema)]
struct RankedDocument {
    /// The document's place in the request.
    index: usize,
    /// The score that `sentence-transformers` gives. By the model's own setting, it is a logit or its sigmoid.
    relevance_score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<DocumentText>,
}

/// Parses and checks a body, and returns the request with the ids for each document. The call blocks.
fn parse_request(engine: &Engine, fields: &mut Fields) -> Result<(RerankRequest, Vec<Vec<u32>>), Rejection> {
    fields.refuse_unless_default(UNSUPPORTED_FIELDS)?;
    let request: RerankRequest = fields.take_all(&["model", "query", "documents"])?;
    engine.resolve_model_name(&request.model)?;
    let service = engine.rerank_service()?;
    if !(1..=MAX_INPUTS).contains(&request.documents.len()) {
        return Err(invalid_field("documents", &format!("must hold 1 to {MAX_INPUTS} texts")));
    }
    if request.query.len() > MAX_QUERY_BYTES {
        return Err(invalid_field("query", &format!("is longer than {} KiB", MAX_QUERY_BYTES >> 10)));
    }
    if request.top_n == Some(0) {
        return Err(invalid_field("top_n", "must be 1 or more"));
    }

    let limit = engine.load.sequence_length;
    let max_tokens = engine.max_input_tokens();
    let mut pairs = Vec::new();
    for (index, document) in request.documents.iter().enumerate() {
        let encoded = service.pairs.encode(&request.query, document.text(), max_tokens);
        let ids = encoded.map_err(|problem| Rejection::from_problem(StatusCode::BAD_REQUEST, problem))?;
        if ids.len() > limit {
            let message = format!(
                "the query and `documents[{index}]` have {} tokens, but the limit is {limit}",
                ids.len()
            );
            let hint = "split the document, set `serve.truncate: true`, or raise `target.sequence_length`";
            return Err(Rejection::invalid(message)
                .param("documents")
                .code("context_length_exceeded")
                .hint(hint));
        }
        if ids.is_empty() {
            return Err(invalid_field(
                "documents",
                &format!("has no tokens at {index}, and the query has none"),
            ));
        }
        pairs.push(ids);
    }
    Ok((request, pairs))
}

pub(super) async fn rerank(
    State(engine): State<Arc<Engine>>,
    body: Body,
) -> Result<impl IntoResponse, Rejection> {
    let arrived = Instant::now();
    let parse = |engine: Arc<Engine>, fields: &mut Fields| parse_request(&engine, fields);
    let (ignored, (request, pairs)) = engine.process_body(body, parse).await?;
    let usage = InputUsage::of(&pairs);
    let service = engine.rerank_service()?;
    let scores = service.embeddings.embed(pairs, "documents").await?.concat();
    if let Some(user) = &request.user {
        tracing::info!("{} scores are for the user {:?}", scores.len(), user_for_log(user));
    }
    usage.publish(&engine, arrived);

    // The order is that of the logits, because a sigmoid makes large ones equal. Ties keep the request's order.
    let mut indices: Vec<usize> = (0..scores.len()).collect();
    indices.sort_by(|a, b| scores[*b].total_cmp(&scores[*a]));
    indices.truncate(request.top_n.unwrap_or(usize::MAX));
    let returns_documents = request.return_documents == Some(true);
    let results = indices.into_iter().map(|index| RankedDocument {
        index,
        relevance_score: service.reranker.relevance(scores[index]),
        document: returns_documents.then(|| DocumentText { text: request.documents[index].text().into() }),
    });
    Ok((ignored, Json(Ranking { results: results.collect(), model: request.model, usage })))
}
