//! Reads how an embedding model turns a text into one vector, from the files of `sentence-transformers`.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::modules::{Modules, unsupported};
use super::{Embedding, PooledHead, Pooling};
use crate::config::{MAX_WIDTH, is_truthy};
use crate::files::{
    DENSE_CONFIGS, MODULES, NORMALIZE, POOLING, SENTENCE_CONFIG, SENTENCE_SETTINGS, TOKENIZER,
    TOKENIZER_CONFIG,
};
use crate::{Description, Files, Problem, Result};

/// The name under which modules pass a text's vector on.
const VECTOR: &str = "sentence_embedding";

/// Older configs have one flag for each pooling mode. Each is listed with the mode's current name.
const POOLING_FLAGS: [(&str, &str); 6] = [
    ("pooling_mode_cls_token", "cls"),
    ("pooling_mode_mean_tokens", "mean"),
    ("pooling_mode_max_tokens", "max"),
    ("pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    ("pooling_mode_weightedmean_tokens", "weightedmean"),
    ("pooling_mode_lasttoken", "lasttoken"),
];

/// What `sentence_bert_config.json` says that the Transformer module computes.
#[derive(Clone, Copy)]
pub(super) struct TransformerTask {
    name: &'static str,
    /// The field that is taken from the model's output.
    model_output: &'static str,
    /// The name under which the module passes that field on.
    pub output_name: &'static str,
    uses_chat_template: bool,
}

impl TransformerTask {
    const FEATURES: Self = Self {
        name: "feature-extraction",
        model_output: "last_hidden_state",
        output_name: "token_embeddings",
        uses_chat_template: false,
    };
    pub const CLASSIFICATION: Self = Self {
        name: "sequence-classification",
        model_output: "logits",
        output_name: "scores",
        uses_chat_template: false,
    };
    pub const GENERATION: Self = Self {
        name: "text-generation",
        model_output: "logits",
        output_name: "causal_logits",
        uses_chat_template: true,
    };
}

impl Embedding {
    /// Without `modules.json` the vector is the plain mean of the tokens' hidden states, as in `sentence-transformers`.
    pub(crate) fn load(model: &Description, files: &Files) -> Result<Self> {
        // Of the SentencePiece models that are converted, only RoBERTa's kind ends a text with a token.
        let adds_eos = files.object(TOKENIZER_CONFIG)?.get("add_eos_token").is_some_and(is_truthy);
        if adds_eos && !files.has(TOKENIZER) && model.gguf.name != "bert" {
            let message =
                format!("{TOKENIZER_CONFIG}: `add_eos_token` is not followed without a {TOKENIZER}");
            return Err(
                Problem::new(message, "load the tokenizer with transformers, and save it again").into()
            );
        }
        if !files.has(MODULES) {
            let max_tokens = read_max_tokens(files, &files.object(SENTENCE_CONFIG)?)?;
            return Ok(Self { max_tokens, ..Self::default() });
        }
        let modules = Modules::read(files)?;
        let classes = modules.classes();
        let (normalize, steps) = match classes.strip_suffix(&["Normalize"]) {
            Some(earlier_steps) => (normalizes(files)?, earlier_steps),
            None => (false, &classes[..]),
        };
        let has_projection = match steps {
            ["Transformer", "Pooling"] => false,
            // llama.cpp has a place for these matrices in this architecture only.
            ["Transformer", "Pooling", "Dense", "Dense"] if model.gguf.name == "gemma-embedding" => true,
            _ => return Err(modules.unsupported().into()),
        };
        modules.check()?;
        let transformer = read_transformer_config(files, TransformerTask::FEATURES)?;

        files.require(POOLING)?;
        let pooling_config = Value::from(files.object(POOLING)?);
        let settings = Value::from(files.object(SENTENCE_SETTINGS)?);
        let prompt = default_prompt(&settings).unwrap_or_default().to_owned();
        if !prompt.is_empty() && pooling_config["include_prompt"] == false {
            return Err(unsupported(POOLING, "a default prompt that is left out of the pooling").into());
        }
        check_settings(&settings, "SentenceTransformer")?;
        let pooling = read_pooling(&pooling_config)?;
        let head = if has_projection { Some(read_projection(files, pooling)?) } else { None };
        Ok(Self { pooling, normalize, prompt, head, ..transformer })
    }
}

/// Reads `sentence_bert_config.json`. The result has the fields that this file decides, and defaults for the others.
pub(super) fn read_transformer_config(files: &Files, task: TransformerTask) -> Result<Embedding> {
    let config = files.object(SENTENCE_CONFIG)?;
    let message = config.get("modality_config").and_then(|modalities| modalities.get("message"));
    if message.is_some() && !task.uses_chat_template {
        return Err(unsupported(SENTENCE_CONFIG, "a text that goes through a chat template").into());
    }
    if task.uses_chat_template && message.is_none_or(|message| message["format"] != "flat") {
        return Err(unsupported(SENTENCE_CONFIG, "a pair that is not passed as `flat` messages").into());
    }
    if let Some((key, _)) = config.iter().find(|(key, value)| changes_vectors(key, value, task)) {
        return Err(unsupported(SENTENCE_CONFIG, format!("`{key:.100}`")).into());
    }
    Ok(Embedding {
        lower_case: config.get("do_lower_case") == Some(&Value::Bool(true)),
        max_tokens: read_max_tokens(files, &config)?,
        ..Embedding::default()
    })
}

fn read_max_tokens(files: &Files, transformer_config: &Map<String, Value>) -> Result<Option<usize>> {
    let tokenizer_limit = token_limit(&files.object(TOKENIZER_CONFIG)?, "model_max_length");
    Ok(token_limit(transformer_config, "max_seq_length").or(tokenizer_limit))
}

/// Reads two Dense modules. llama.cpp applies their matrices to each token, before the pooling. That gives the same
/// vector only if all three steps are linear.
fn read_projection(files: &Files, pooling: Pooling) -> Result<PooledHead> {
    if pooling == Pooling::Max {
        return Err(unsupported(POOLING, "max pooling before a Dense module").into());
    }
    for file in DENSE_CONFIGS {
        files.require(file)?;
        let config = Value::from(files.object(file)?);
        if config["bias"] != false || is_truthy(&config["use_residual"]) {
            return Err(unsupported(file, "a Dense module with a bias or a residual connection").into());
        }
        if !is_identity(&config["activation_function"]) {
            return Err(unsupported(file, "a Dense module with an activation function").into());
        }
        for key in ["module_input_name", "module_output_name"] {
            if !config[key].is_null() && config[key] != VECTOR {
                return Err(unsupported(file, format!("a `{key}` other than {VECTOR}")).into());
            }
        }
    }
    match Value::from(files.object(DENSE_CONFIGS[0])?)["out_features"].as_u64() {
        Some(width) if (1..=MAX_WIDTH as u64).contains(&width) => {
            Ok(PooledHead::Projection { width: width as usize })
        }
        _ => {
            let cause = format!("`out_features` must be a whole number from 1 to {MAX_WIDTH}");
            Err(Problem::malformed(DENSE_CONFIGS[0], cause).into())
        }
    }
}

/// Whether the value names the activation function that changes nothing.
pub(super) fn is_identity(class: &Value) -> bool {
    class == "torch.nn.modules.linear.Identity" || class == "torch.nn.Identity"
}

/// Whether a Normalize module has an effect on a text's vector. It reads one named feature, and writes one.
pub(crate) fn normalizes(files: &Files) -> Result<bool> {
    let config = files.object(NORMALIZE)?;
    let vector = Value::from(VECTOR);
    let input = config.get("module_input_name").unwrap_or(&vector);
    let output = config.get("module_output_name").filter(|name| !name.is_null()).unwrap_or(input);
    if output != VECTOR {
        return Ok(false);
    }
    if input != VECTOR {
        let what = format!("a vector from the `module_input_name` {:.100}", input.to_string());
        return Err(unsupported(NORMALIZE, what).into());
    }
    Ok(true)
}

/// Whether a key of `sentence_bert_config.json` has an effect that is not reproduced here.
fn changes_vectors(key: &str, value: &Value, task: TransformerTask) -> bool {
    const LOADING_ONLY: [&str; 5] =
        ["trust_remote_code", "add_pooling_layer", "attn_implementation", "dtype", "torch_dtype"];
    match key {
        "max_seq_length" | "do_lower_case" | "unpad_inputs" | "backend" => false,
        // A request names no task, and these limits apply only to the tasks of queries and of documents.
        "query_length" | "document_length" => false,
        "transformer_task" => value != task.name,
        "module_output_name" => value != task.output_name,
        "modality_config" => {
            let modality = &value[if task.uses_chat_template { "message" } else { "text" }];
            modality["method"] != "forward" || modality["method_output_name"] != task.model_output
        }
        _ => match value.as_object() {
            Some(arguments) => arguments.keys().any(|name| !LOADING_ONLY.contains(&name.as_str())),
            None => is_truthy(value),
        },
    }
}

/// Reads the Pooling module's config, which must select exactly one supported mode.
fn read_pooling(config: &Value) -> Result<Pooling, Problem> {
    let modes: Vec<Value> = match &config["pooling_mode"] {
        Value::Null => {
            let set_flags = POOLING_FLAGS.iter().filter(|(flag, _)| config[flag] == true);
            set_flags.map(|(_, mode)| Value::from(*mode)).collect()
        }
        Value::Array(modes) => modes.clone(),
        mode => vec![mode.clone()],
    };
    if modes.is_empty() && config["pooling_mode"].is_null() {
        return Ok(Pooling::Mean);
    }
    if let [mode] = &modes[..]
        && let Ok(pooling) = Pooling::deserialize(mode)
    {
        return Ok(pooling);
    }
    Err(unsupported(POOLING, format!("the pooling {:.200}", Value::from(modes).to_string())))
}

/// A tokenizer without a limit saves a huge number, so the value is capped.
fn token_limit(config: &Map<String, Value>, key: &str) -> Option<usize> {
    Some(config.get(key)?.as_u64()?.min(1 << 32) as usize)
}

pub(super) fn default_prompt(settings: &Value) -> Option<&str> {
    let name = settings["default_prompt_name"].as_str()?;
    settings["prompts"][name].as_str()
}

/// Refuses the keys of `config_sentence_transformers.json` that are not followed. `class` is the model's there.
pub(super) fn check_settings(settings: &Value, class: &str) -> Result<(), Problem> {
    if !settings["truncate_dim"].is_null() {
        return Err(unsupported(SENTENCE_SETTINGS, "`truncate_dim`"));
    }
    if settings["model_type"].as_str().is_some_and(|name| name != class) {
        return Err(unsupported(SENTENCE_SETTINGS, format!("a `model_type` other than {class}")));
    }
    Ok(())
}
