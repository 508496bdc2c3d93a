//! Reads how an embedding model turns a text into one vector, from the files of `sentence-transformers`.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::config::is_truthy;
use crate::files::{MODULES, NORMALIZE, POOLING, SENTENCE_CONFIG, SENTENCE_SETTINGS, TOKENIZER_CONFIG};
use crate::{Files, Problem, Result};

/// How an embedding model prepares a text, and makes one vector from the hidden states of its tokens.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Embedding {
    pub pooling: Pooling,
    /// Whether the vector is scaled to length 1.
    pub normalize: bool,
    /// This comes before every text.
    pub prompt: String,
    pub lower_case: bool,
    /// The number of tokens at which `sentence-transformers` cuts a text.
    pub max_tokens: Option<usize>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pooling {
    #[default]
    Mean,
    Cls,
    Max,
    MeanSqrtLenTokens,
    #[serde(alias = "lasttoken")]
    Last,
}

/// Older configs have one flag for each pooling mode. Each is listed with the mode's current name.
const POOLING_FLAGS: [(&str, &str); 6] = [
    ("pooling_mode_cls_token", "cls"),
    ("pooling_mode_mean_tokens", "mean"),
    ("pooling_mode_max_tokens", "max"),
    ("pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    ("pooling_mode_weightedmean_tokens", "weightedmean"),
    ("pooling_mode_lasttoken", "lasttoken"),
];

impl Embedding {
    /// The GGUF key that holds these settings as JSON. llama.cpp's own keys can express only some of them.
    pub const KEY: &str = "enginery.embedding";

    /// Without `modules.json` the vector is the plain mean of the tokens' hidden states, as in `sentence-transformers`.
    pub(crate) fn load(files: &Files) -> Result<Self> {
        let transformer_config = files.object(SENTENCE_CONFIG)?;
        let tokenizer_config = files.object(TOKENIZER_CONFIG)?;
        let max_tokens = token_limit(&transformer_config, "max_seq_length")
            .or(token_limit(&tokenizer_config, "model_max_length"));
        if transformer_config
            .get("modality_config")
            .is_some_and(|modalities| modalities.get("message").is_some())
        {
            return Err(unsupported(SENTENCE_CONFIG, "a text that goes through a chat template").into());
        }
        let Some(modules) = read_modules(files)? else { return Ok(Self { max_tokens, ..Self::default() }) };
        let classes: Vec<&str> = modules.iter().map(Module::class_name).collect();
        let normalize = match classes[..] {
            ["Transformer", "Pooling"] => false,
            ["Transformer", "Pooling", "Normalize"] => normalizes(files)?,
            _ => return Err(unsupported(MODULES, format!("the modules {:.200}", classes.join(", "))).into()),
        };
        for module in &modules {
            module.check()?;
        }
        if let Some((key, _)) = transformer_config.iter().find(|(key, value)| changes_vectors(key, value)) {
            return Err(unsupported(SENTENCE_CONFIG, format!("`{key:.100}`")).into());
        }

        files.require(POOLING)?;
        let pooling_config = Value::from(files.object(POOLING)?);
        let settings = Value::from(files.object(SENTENCE_SETTINGS)?);
        let prompt = default_prompt(&settings).unwrap_or_default().to_owned();
        if !prompt.is_empty() && pooling_config["include_prompt"] == false {
            return Err(unsupported(POOLING, "a default prompt that is left out of the pooling").into());
        }
        check_settings(&settings)?;
        let lower_case = transformer_config.get("do_lower_case") == Some(&Value::Bool(true));
        Ok(Self { pooling: read_pooling(&pooling_config)?, normalize, prompt, lower_case, max_tokens })
    }

    /// Reads the settings from a GGUF's header, whose keys `get` looks up. Returns `None` if it is no embedding model.
    pub fn from_gguf(get: impl Fn(&str) -> Value) -> Option<Self> {
        let stored = get(Self::KEY);
        let stored = stored.as_str().and_then(|json| json.parse().ok()).unwrap_or(stored);
        if let Ok(embedding) = Self::deserialize(stored) {
            return Some(embedding);
        }
        // Another tool's file has only llama.cpp's keys, and llama.cpp's server normalizes its vectors.
        let architecture = get("general.architecture");
        let architecture = architecture.as_str().unwrap_or_default();
        let pooling = match get(&format!("{architecture}.pooling_type")).as_u64() {
            Some(1) => Pooling::Mean,
            Some(2) => Pooling::Cls,
            Some(3) => Pooling::Last,
            _ if get(&format!("{architecture}.attention.causal")) == false => Pooling::Mean,
            _ => return None,
        };
        Some(Self { pooling, normalize: true, ..Self::default() })
    }

    /// Turns a text into the tokenizer's input.
    pub fn prepare(&self, text: &str) -> String {
        let text = format!("{}{text}", self.prompt);
        // As in `tokenizers`, each character is taken alone, so a final sigma is no special case.
        if self.lower_case { text.chars().flat_map(char::to_lowercase).collect() } else { text }
    }
}

/// An entry of `modules.json`.
#[derive(Deserialize)]
struct Module {
    /// A Python class, with its package.
    #[serde(rename = "type")]
    class: String,
    /// The folder that holds its files.
    #[serde(default)]
    path: String,
}

impl Module {
    /// The class without its package.
    fn class_name(&self) -> &str {
        self.class.rsplit('.').next().unwrap_or_default()
    }

    /// Refuses a module that runs other code, or has other files, than those that are read here.
    fn check(&self) -> Result<(), Problem> {
        if !self.class.starts_with("sentence_transformers.") {
            return Err(unsupported(MODULES, format!("the checkpoint's own code `{:.200}`", self.class)));
        }
        let folder = self.path.trim_start_matches("./").trim_end_matches('/');
        let is_in_place = match self.class_name() {
            "Transformer" => ["", "."].contains(&folder),
            "Pooling" => POOLING.strip_suffix("/config.json") == Some(folder),
            _ => folder.is_empty() || NORMALIZE.strip_suffix("/config.json") == Some(folder),
        };
        if is_in_place {
            return Ok(());
        }
        Err(Problem::new(
            format!(
                "{MODULES}: the `path` of {} is `{:.200}`, which is not read",
                self.class_name(),
                self.path
            ),
            "load the model with sentence-transformers, and save it again",
        ))
    }
}

fn read_modules(files: &Files) -> Result<Option<Vec<Module>>> {
    let Some(text) = files.text(MODULES)? else { return Ok(None) };
    Ok(serde_json::from_str(&text).map_err(|cause| Problem::malformed(MODULES, cause))?)
}

/// Whether `sentence-transformers` makes one vector of a text with these files.
pub(crate) fn has_pooling(files: &Files) -> Result<bool> {
    Ok(read_modules(files)?.iter().flatten().any(|module| module.class_name() == "Pooling"))
}

/// Whether a Normalize module has an effect on a text's vector. It reads one named feature, and writes one.
pub(crate) fn normalizes(files: &Files) -> Result<bool> {
    const VECTOR: &str = "sentence_embedding";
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
fn changes_vectors(key: &str, value: &Value) -> bool {
    const LOADING_ONLY: [&str; 5] =
        ["trust_remote_code", "add_pooling_layer", "attn_implementation", "dtype", "torch_dtype"];
    match key {
        "max_seq_length" | "do_lower_case" | "unpad_inputs" | "backend" => false,
        // A request names no task, and these limits apply only to the tasks of queries and of documents.
        "query_length" | "document_length" => false,
        "transformer_task" => value != "feature-extraction",
        "module_output_name" => value != "token_embeddings",
        "modality_config" => {
            value["text"]["method"] != "forward" || value["text"]["method_output_name"] != "last_hidden_state"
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

fn default_prompt(settings: &Value) -> Option<&str> {
    let name = settings["default_prompt_name"].as_str()?;
    settings["prompts"][name].as_str()
}

/// Refuses the keys of `config_sentence_transformers.json` that are not followed.
fn check_settings(settings: &Value) -> Result<(), Problem> {
    if !settings["truncate_dim"].is_null() {
        return Err(unsupported(SENTENCE_SETTINGS, "`truncate_dim`"));
    }
    if settings["model_type"].as_str().is_some_and(|name| name != "SentenceTransformer") {
        return Err(unsupported(SENTENCE_SETTINGS, "a `model_type` other than SentenceTransformer"));
    }
    Ok(())
}

fn unsupported(file: &str, what: impl fmt::Display) -> Problem {
    Problem::new(
        format!("{file}: {what} cannot be served"),
        "an embedding model is a Transformer, one Pooling (mean, cls, max or last token), and perhaps Normalize",
    )
}

impl fmt::Display for Embedding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = if self.normalize { "normalized " } else { "" };
        write!(
            f,
            "{prefix}embeddings by {} pooling",
            serde_json::json!(self.pooling).as_str().unwrap_or_default()
        )
    }
}
