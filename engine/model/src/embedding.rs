//! How `sentence-transformers` turns a text into one vector.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config::is_set;
use crate::files::{MODULES, NORMALIZE, POOLING, SENTENCE_CONFIG, SENTENCE_SETTINGS, TOKENIZER_CONFIG};
use crate::{Files, Problem, Result};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Embedding {
    pub pooling: Pooling,
    /// The vector has length 1.
    pub normalize: bool,
    /// Comes before every text.
    pub prompt: String,
    pub lower_case: bool,
    /// Where `sentence-transformers` cuts a text.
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

/// Older configs have a flag for each kind.
const FLAGS: [(&str, &str); 6] = [
    ("pooling_mode_cls_token", "cls"),
    ("pooling_mode_mean_tokens", "mean"),
    ("pooling_mode_max_tokens", "max"),
    ("pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    ("pooling_mode_weightedmean_tokens", "weightedmean"),
    ("pooling_mode_lasttoken", "lasttoken"),
];

impl Embedding {
    /// The GGUF key that holds it as JSON. llama.cpp's own keys say only a part.
    pub const KEY: &str = "enginery.embedding";

    /// Without `modules.json` it is the plain mean, as in `sentence-transformers`.
    pub(crate) fn load(files: &Files) -> Result<Self> {
        let limit = |value: Option<&Value>| Some(value?.as_u64()?.min(1 << 32) as usize);
        let sentence = files.object(SENTENCE_CONFIG)?;
        let max_tokens = limit(sentence.get("max_seq_length"))
            .or(limit(files.object(TOKENIZER_CONFIG)?.get("model_max_length")));
        if sentence.get("modality_config").is_some_and(|kinds| kinds.get("message").is_some()) {
            return Err(unsupported(SENTENCE_CONFIG, "a text that goes through a chat template").into());
        }
        let Some(modules) = modules(files)? else { return Ok(Self { max_tokens, ..Self::default() }) };
        let kinds: Vec<&str> = modules.iter().map(Module::kind).collect();
        let normalize = match kinds[..] {
            ["Transformer", "Pooling"] => false,
            ["Transformer", "Pooling", "Normalize"] => normalizes(files)?,
            _ => return Err(unsupported(MODULES, format!("the modules {:.200}", kinds.join(", "))).into()),
        };
        modules.iter().try_for_each(Module::check)?;
        if let Some((key, _)) = sentence.iter().find(|(key, value)| changes_vectors(key, value)) {
            return Err(unsupported(SENTENCE_CONFIG, format!("`{key:.100}`")).into());
        }
        files.path(POOLING)?;
        let (pool, settings) =
            (Value::from(files.object(POOLING)?), Value::from(files.object(SENTENCE_SETTINGS)?));
        let prompt =
            settings["default_prompt_name"].as_str().and_then(|name| settings["prompts"][name].as_str());
        let prompt = prompt.unwrap_or_default().to_owned();
        if !prompt.is_empty() && pool["include_prompt"] == false {
            return Err(unsupported(POOLING, "a default prompt that is left out of the pooling").into());
        }
        if !settings["truncate_dim"].is_null() {
            return Err(unsupported(SENTENCE_SETTINGS, "`truncate_dim`").into());
        }
        if settings["model_type"].as_str().is_some_and(|kind| kind != "SentenceTransformer") {
            return Err(
                unsupported(SENTENCE_SETTINGS, "a `model_type` other than SentenceTransformer").into()
            );
        }
        let lower_case = sentence.get("do_lower_case") == Some(&Value::Bool(true));
        Ok(Self { pooling: pooling(&pool)?, normalize, prompt, lower_case, max_tokens })
    }

    /// `get` gives a key of a GGUF's header. Another tool's file has only llama.cpp's, whose server normalizes.
    pub fn of_gguf(get: impl Fn(&str) -> Value) -> Option<Self> {
        let own = get(Self::KEY);
        let own = own.as_str().and_then(|text| text.parse().ok()).unwrap_or(own);
        let setting =
            |name: &str| get(&format!("{}.{name}", get("general.architecture").as_str().unwrap_or_default()));
        let pooling = match setting("pooling_type").as_u64() {
            Some(1) => Some(Pooling::Mean),
            Some(2) => Some(Pooling::Cls),
            Some(3) => Some(Pooling::Last),
            _ => (setting("attention.causal") == false).then_some(Pooling::Mean),
        };
        Self::deserialize(own).ok().or(pooling.map(|pooling| Self {
            pooling,
            normalize: true,
            ..Self::default()
        }))
    }

    /// What the tokenizer gets for a text.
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
    fn kind(&self) -> &str {
        self.class.rsplit('.').next().unwrap_or_default()
    }

    /// Refuses a module that runs other code, or has other files, than those that are read here.
    fn check(&self) -> Result<(), Problem> {
        if !self.class.starts_with("sentence_transformers.") {
            return Err(unsupported(MODULES, format!("the checkpoint's own code `{:.200}`", self.class)));
        }
        let folder = self.path.trim_start_matches("./").trim_end_matches('/');
        let is_in_place = match self.kind() {
            "Transformer" => ["", "."].contains(&folder),
            "Pooling" => POOLING.strip_suffix("/config.json") == Some(folder),
            _ => folder.is_empty() || NORMALIZE.strip_suffix("/config.json") == Some(folder),
        };
        if is_in_place {
            return Ok(());
        }
        Err(Problem::new(
            format!("{MODULES}: the `path` of {} is `{:.200}`, which is not read", self.kind(), self.path),
            "load the model with sentence-transformers, and save it again",
        ))
    }
}

fn modules(files: &Files) -> Result<Option<Vec<Module>>> {
    let Some(text) = files.text(MODULES)? else { return Ok(None) };
    Ok(serde_json::from_str(&text).map_err(|cause| Problem::malformed(MODULES, cause))?)
}

/// Whether `sentence-transformers` makes one vector of a text with these files.
pub(crate) fn has_pooling(files: &Files) -> Result<bool> {
    Ok(modules(files)?.iter().flatten().any(|module| module.kind() == "Pooling"))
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

/// For a key of `sentence_bert_config.json`: whether it has an effect that is not reproduced here.
fn changes_vectors(key: &str, value: &Value) -> bool {
    const LOADING_ONLY: [&str; 5] =
        ["trust_remote_code", "add_pooling_layer", "attn_implementation", "dtype", "torch_dtype"];
    match key {
        "max_seq_length" | "do_lower_case" | "unpad_inputs" | "backend" => false,
        // A request names no task, and these hold for one task each.
        "query_length" | "document_length" => false,
        "transformer_task" => value != "feature-extraction",
        "module_output_name" => value != "token_embeddings",
        "modality_config" => {
            value["text"]["method"] != "forward" || value["text"]["method_output_name"] != "last_hidden_state"
        }
        _ => match value.as_object() {
            Some(arguments) => arguments.keys().any(|name| !LOADING_ONLY.contains(&name.as_str())),
            None => is_set(value),
        },
    }
}

fn pooling(config: &Value) -> Result<Pooling, Problem> {
    let modes: Vec<Value> = match &config["pooling_mode"] {
        Value::Null => {
            FLAGS.iter().filter(|(flag, _)| config[flag] == true).map(|(_, mode)| (*mode).into()).collect()
        }
        Value::Array(modes) => modes.clone(),
        mode => vec![mode.clone()],
    };
    if modes.is_empty() && config["pooling_mode"].is_null() {
        return Ok(Pooling::Mean);
    }
    let known = modes.first().filter(|_| modes.len() == 1).and_then(|mode| Pooling::deserialize(mode).ok());
    known.ok_or_else(|| unsupported(POOLING, format!("the pooling {:.200}", Value::from(modes).to_string())))
}

fn unsupported(file: &str, what: impl fmt::Display) -> Problem {
    Problem::new(
        format!("{file}: {what} cannot be served"),
        "an embedding model is a Transformer, one Pooling (mean, cls, max or last token), and perhaps Normalize",
    )
}

impl fmt::Display for Embedding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let length = if self.normalize { "normalized " } else { "" };
        write!(
            f,
            "{length}embeddings by {} pooling",
            serde_json::json!(self.pooling).as_str().unwrap_or_default()
        )
    }
}
