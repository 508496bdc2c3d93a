//! What a reranker has beyond an embedding model: how it joins a query and a document, and how it reports a score.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::loading::{TransformerTask, check_settings, default_prompt, is_identity, read_transformer_config};
use super::modules::{Modules, unsupported};
use super::{Embedding, PooledHead, Pooling};
use crate::files::{CONFIG, LOGIT_SCORE, MODULES, SENTENCE_CONFIG, SENTENCE_SETTINGS};
use crate::text::read_pair_format;
use crate::{Description, Files, Problem, Result};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Reranker {
    /// Whether a client gets the sigmoid of the head's score, in place of the score itself.
    pub applies_sigmoid: bool,
    /// Without this, the chat template writes the input, from messages with the roles `query` and `document`.
    pub pair_format: Option<PairFormat>,
}

/// The input is `prefix`, the query, `separator`, the document and `suffix`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PairFormat {
    pub prefix: Vec<u32>,
    pub separator: Vec<u32>,
    pub suffix: Vec<u32>,
    /// Whether the tokens after the separator are of the second type. The separator is then one token.
    pub has_segments: bool,
}

impl Reranker {
    /// The score as `CrossEncoder.predict` of `sentence-transformers` reports it.
    pub fn relevance(&self, score: f32) -> f32 {
        if self.applies_sigmoid { 1.0 / (1.0 + (-score).exp()) } else { score }
    }
}

impl Embedding {
    /// The settings of an encoder with a classification head, as far as its config tells them.
    pub(crate) fn cross_encoder(pooling: Pooling, head: PooledHead) -> Self {
        Self { pooling, head: Some(head), reranker: Some(Reranker::default()), ..Self::default() }
    }

    /// Completes the settings of [`Self::cross_encoder`] from the checkpoint's other files.
    pub(crate) fn load_cross_encoder(self, model: &Description, files: &Files) -> Result<Self> {
        let modules = Modules::read(files)?;
        if !matches!(modules.classes()[..], [] | ["Transformer"]) {
            return Err(modules.unsupported().into());
        }
        let mut pair_format = read_pair_format(files)?;
        // A model without token types ignores the segments.
        pair_format.has_segments &= model.token_types > 0;
        if pair_format.has_segments && model.token_types == 1 {
            let message = "the tokenizer gives a document the second token type, but the model has only one";
            return Err(Problem::new(message, "check that the tokenizer belongs to these weights").into());
        }
        let settings = load_reranker(files, &modules, TransformerTask::CLASSIFICATION, Some(pair_format))?;
        Ok(Self { pooling: self.pooling, head: self.head, ..settings })
    }

    /// Reads the settings of a model that generates text, and that ranks by the logits of two tokens.
    pub(crate) fn load_logit_score(model: &Description, files: &Files) -> Result<Self> {
        let modules = Modules::read(files)?;
        if modules.classes() != ["Transformer", "LogitScore"] {
            return Err(modules.unsupported().into());
        }
        let settings = load_reranker(files, &modules, TransformerTask::GENERATION, None)?;
        if settings.lower_case {
            return Err(unsupported(SENTENCE_CONFIG, "`do_lower_case` with a chat template").into());
        }
        let head = read_logit_score(files, model.vocabulary)?;
        Ok(Self { pooling: Pooling::Last, is_causal: true, head: Some(head), ..settings })
    }
}

/// Reads the settings that all rerankers have.
fn load_reranker(
    files: &Files,
    modules: &Modules,
    task: TransformerTask,
    pair_format: Option<PairFormat>,
) -> Result<Embedding> {
    modules.check()?;
    // Without `modules.json`, `sentence-transformers` reads none of its own files.
    let mut files = files.clone();
    if !files.has(MODULES) {
        files.0.remove(SENTENCE_CONFIG);
        files.0.remove(SENTENCE_SETTINGS);
    }
    let transformer = read_transformer_config(&files, task)?;
    let settings = Value::from(files.object(SENTENCE_SETTINGS)?);
    check_settings(&settings, "CrossEncoder")?;
    let applies_sigmoid = applies_sigmoid(&settings, &Value::from(files.object(CONFIG)?))?;
    Ok(Embedding {
        prompt: default_prompt(&settings).unwrap_or_default().into(),
        reranker: Some(Reranker { applies_sigmoid, pair_format }),
        ..transformer
    })
}

/// Reads the activation function. Versions of `sentence-transformers` have saved it in three places.
fn applies_sigmoid(settings: &Value, config: &Value) -> Result<bool, Problem> {
    let places = [
        (SENTENCE_SETTINGS, &settings["activation_fn"]),
        (CONFIG, &config["sentence_transformers"]["activation_fn"]),
        (CONFIG, &config["sbert_ce_default_activation_function"]),
    ];
    let Some((file, class)) = places.into_iter().find(|(_, class)| !class.is_null()) else { return Ok(true) };
    match class.as_str() {
        Some("torch.nn.modules.activation.Sigmoid" | "torch.nn.Sigmoid") => Ok(true),
        _ if is_identity(class) => Ok(false),
        _ => Err(Problem::new(
            format!(
                "{file}: a score with the activation function {:.200} cannot be served",
                class.to_string()
            ),
            "use `torch.nn.Identity` or `torch.nn.Sigmoid`",
        )),
    }
}

fn read_logit_score(files: &Files, vocabulary: usize) -> Result<PooledHead> {
    files.require(LOGIT_SCORE)?;
    let config = Value::from(files.object(LOGIT_SCORE)?);
    if config["false_token_id"].is_null() {
        return Err(unsupported(LOGIT_SCORE, "a score without a `false_token_id`").into());
    }
    if config.get("module_input_name").is_some_and(|name| name != TransformerTask::GENERATION.output_name) {
        return Err(unsupported(LOGIT_SCORE, "a score from another `module_input_name`").into());
    }
    let token = |key: &str| match config[key].as_u64() {
        Some(id) if id < vocabulary as u64 => Ok(id as u32),
        _ => Err(Problem::malformed(LOGIT_SCORE, format!("`{key}` must be an id below {vocabulary}"))),
    };
    Ok(PooledHead::TokenLogits { true_token: token("true_token_id")?, false_token: token("false_token_id")? })
}
