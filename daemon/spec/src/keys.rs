//! The keys of a spec. The doc comments are the help text that editors show.

use enginery_gate::{Metric, Prompt, Skip};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::quantization::{Quantization, Weights};
use crate::target::{Auto, Parallelism, Target};
use crate::{Labels, Publish, Serve};

/// A model, and how Enginery is to compile, prove and serve it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "Enginery job")]
pub struct Spec {
    /// The version of the spec format.
    #[schemars(range(min = 1, max = 1))]
    pub version: Option<u32>,
    /// The job's name, which requests give as `model`. Default: the file's name.
    pub name: Option<String>,
    /// A file whose spec this one is merged over; relative to the spec. Files that start with `_` are not jobs.
    pub extends: Option<String>,
    /// Names and values by which `enginery run --select` chooses its jobs.
    #[serde(default)]
    pub labels: Labels,
    /// Stops builds and new releases. The release serves on.
    #[serde(default)]
    pub suspend: bool,
    /// The checkpoint: a Hub id such as `HuggingFaceTB/SmolLM2-135M-Instruct`, or a mapping.
    #[schemars(with = "Either<String, Model>")]
    pub model: Model,
    /// Where and how the engine runs.
    #[serde(default)]
    pub target: Target,
    /// How the work is spread over devices: `auto`, or a mapping.
    #[serde(default)]
    #[schemars(with = "Either<Auto, Parallelism>")]
    pub parallelism: Parallelism,
    /// How the weights are stored: a type such as `int4`, or a mapping. Default: int8, or as a quantized checkpoint has them.
    #[serde(default)]
    #[schemars(with = "Either<Weights, Quantization>")]
    pub quantization: Quantization,
    /// The gate's limits. The defaults suit the model and the precision.
    #[serde(default)]
    pub validate: Validate,
    /// How the release is served. `false` builds only.
    #[serde(default = "served")]
    #[schemars(with = "Either<bool, Serve>")]
    pub serve: Option<Serve>,
    /// Uploads each engine that passes, such as `{hub: owner/name}`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub publish: Option<Publish>,
}

fn served() -> Option<Serve> {
    Some(Serve::default())
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Model {
    /// A model on the Hugging Face Hub, as `owner/name`.
    pub hub: Option<String>,
    /// A folder that holds the checkpoint or a built engine, or a GGUF, in place of `hub`; absolute, or relative to the spec.
    pub path: Option<String>,
    /// A branch, tag or commit of `hub`. It is resolved once, then pinned until `enginery rebuild`. Default: main.
    pub revision: Option<String>,
    /// How often to look for a newer commit of that revision, such as `6h`.
    pub follow: Option<String>,
    /// Exactly the engine that another daemon built, in place of `hub`: `ID@DIGEST`, as `enginery pin` prints it.
    pub engine: Option<String>,
    /// A Jinja file that replaces the model's chat template; absolute, or relative to the spec.
    pub chat_template: Option<String>,
    /// A ready GGUF or NVIDIA's `.npz` among the model's files (of one that is split, any part), or a published engine's manifest.json.
    pub file: Option<String>,
    /// Keys of config.json with other values, such as `{rope_theta: 1000000}`.
    #[serde(default)]
    #[schemars(extend("maxProperties" = 64))]
    pub overrides: serde_json::Map<String, Value>,
    /// Keys of generation_config.json that cannot be applied, and that the model is to be served without.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub ignore_generation_keys: Vec<String>,
    /// LoRA adapters, merged into the weights in this order, such as `[{path: ./adapter}]`.
    #[serde(default)]
    #[schemars(length(max = 16))]
    pub lora: Vec<Lora>,
    /// A soft prompt from `peft`, put before every prompt, such as `{path: ./soft-prompt}`.
    pub prompt_tuning: Option<Source>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Source {
    /// A repository on the Hugging Face Hub, as `owner/name`.
    pub hub: Option<String>,
    /// A folder, in place of `hub`; absolute, or relative to the spec.
    pub path: Option<String>,
    /// A branch, tag or commit of `hub`. It is resolved once, then pinned until `enginery rebuild`. Default: main.
    pub revision: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Lora {
    #[serde(flatten)]
    pub source: Source,
    /// Multiplies the adapter's change of the weights. Default: 1.
    #[schemars(range(min = -100, max = 100))]
    pub scale: Option<f64>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Validate {
    /// The highest mean KL(reference || engine), in nats.
    #[schemars(range(min = 0, max = 1000))]
    pub max_kl: Option<f64>,
    /// The highest 99th percentile of that KL.
    #[schemars(range(min = 0, max = 1000))]
    pub max_kl_p99: Option<f64>,
    /// The lowest share of positions at which engine and reference have the same likeliest token.
    #[schemars(range(min = 0, max = 1))]
    pub min_top1: Option<f64>,
    /// The highest perplexity on plain English. Default: 200, or none for models of up to 50M parameters.
    #[schemars(range(min = 1))]
    pub max_perplexity: Option<f64>,
    /// For an embedding model, the lowest cosine similarity of a text's vector with the reference's.
    #[schemars(range(min = 0, max = 1))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_cosine: Option<f64>,
    /// The unquantized original to compare with, for a ready GGUF or a checkpoint that is already quantized, such as `{hub: owner/name}`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reference: Option<Source>,
    /// The lowest decoding speed for one client.
    #[schemars(range(min = 0))]
    pub min_tokens_per_second: Option<f64>,
    /// A UTF-8 text to compare on, in place of the built-in one; absolute, or relative to the spec.
    pub file: Option<String>,
    /// How many tokens to compare, in windows of 512. Default: 2048, or the whole text if it is shorter.
    #[schemars(range(min = 16, max = 65_536))]
    pub tokens: Option<usize>,
    /// Questions, each with a text that the greedy reply must contain.
    #[serde(default)]
    #[schemars(length(max = 256))]
    pub prompts: Vec<Prompt>,
    /// Checks to leave out. The report names them as skipped.
    #[serde(default)]
    pub skip: Vec<Skip>,
    /// Your own cases, scored on the new engine and on the current release.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval: Option<Eval>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Eval {
    /// JSON Lines: each case has `expected`, and `chat`, `messages` or `prompt`; relative to the spec.
    pub file: String,
    /// `contains` and `exact` judge the greedy reply; `loss` is that of `expected`. Default: contains.
    pub metric: Option<Metric>,
    /// How far the share of right replies may fall, or the loss may rise, from the release's. Default: 0.01.
    #[schemars(range(min = 0, max = 1000))]
    pub max_regression: Option<f64>,
    /// The longest reply, in tokens. Default: 128.
    #[schemars(range(min = 1, max = 32_768))]
    pub max_new_tokens: Option<u32>,
}

impl Default for Spec {
    fn default() -> Self {
        let (extends, labels, suspend, model, target, parallelism, quantization, validate) =
            Default::default();
        Self {
            version: None,
            name: None,
            extends,
            labels,
            suspend,
            model,
            target,
            parallelism,
            quantization,
            validate,
            serve: served(),
            publish: None,
        }
    }
}

impl Model {
    /// Each adapter with its key, in the order of merging, and the soft prompt last.
    pub fn adapters(&self) -> impl Iterator<Item = (String, &Source)> {
        let lora =
            self.lora.iter().enumerate().map(|(index, lora)| (format!("model.lora.{index}"), &lora.source));
        lora.chain(self.prompt_tuning.iter().map(|source| ("model.prompt_tuning".into(), source)))
    }

    /// `path` may name the file itself.
    pub fn folder_and_file(&self) -> (Option<&str>, Option<&str>) {
        match self
            .path
            .as_deref()
            .filter(|path| self.file.is_none() && (path.ends_with(".gguf") || path.ends_with(".npz")))
        {
            Some(path) => {
                let (folder, file) = path.split_at(path.rfind('/').map_or(0, |at| at + 1));
                (Some(if folder.is_empty() { "." } else { folder }), Some(file))
            }
            None => (self.path.as_deref(), self.file.as_deref()),
        }
    }
}

/// In the schema, a key with a short form. [`expand`] turns it into the long one.
struct Either<Short, Long>(std::marker::PhantomData<(Short, Long)>);

impl<Short: JsonSchema, Long: JsonSchema> JsonSchema for Either<Short, Long> {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        format!("{}Or{}", Short::schema_name(), Long::schema_name()).into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        json_schema!({ "anyOf": [generator.subschema_for::<Short>(), generator.subschema_for::<Long>()] })
    }
}

/// The key within `key` that a short form stands for.
pub(super) fn long_form(key: &str, text: &str) -> Option<&'static str> {
    match key {
        "model" if text.starts_with(['.', '/', '~']) => Some("path"),
        "model" => Some("hub"),
        "quantization" => Some("weights"),
        "parallelism" => Some("layout"),
        _ => None,
    }
}

pub(super) fn expand(spec: &mut Value) {
    for (key, value) in spec.as_object_mut().into_iter().flatten() {
        *value = match (key.as_str(), value.take()) {
            (key, Value::String(text)) => {
                long_form(key, &text).map_or(json!(text), |inner| json!({ inner: text }))
            }
            ("serve", Value::Bool(true)) => json!({}),
            ("serve", Value::Bool(false)) => Value::Null,
            (_, long) => long,
        };
    }
}

/// The contents of `schemas/job.schema.json`. An editor sees no base, so `extends` may stand for `model`.
pub fn schema() -> Value {
    let mut schema = schema_of::<Spec>();
    schema.as_object_mut().and_then(|keys| keys.shift_remove("required"));
    schema["anyOf"] = json!([{ "required": ["model"] }, { "required": ["extends"] }]);
    schema
}

/// Specs are checked against it, so editors agree with the daemon.
pub(super) fn schema_of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let mut schema = settings.into_generator().into_root_schema_for::<T>().to_value();
    simplify(&mut schema);
    schema
}

/// Takes null out, as a key is either given or left out, and joins choices among words into one list.
fn simplify(schema: &mut Value) {
    let Value::Object(keys) = schema else { return };
    for (key, inner) in keys.iter_mut() {
        match (key.as_str(), inner) {
            ("properties", Value::Object(all)) => all.values_mut().for_each(simplify),
            ("anyOf", Value::Array(all)) => all.iter_mut().for_each(simplify),
            ("items" | "additionalProperties", inner) => simplify(inner),
            ("enum", Value::Array(words)) => words.retain(|word| !word.is_null()),
            ("type", kinds @ Value::Array(_)) => *kinds = kinds[0].take(),
            _ => {}
        }
    }
    // The help text names the real defaults, which depend on the model.
    keys.retain(|key, _| key != "format" && key != "default");
    if let Some(Value::Array(choices)) = keys.get("anyOf") {
        let choices = choices.iter().filter(|choice| choice["type"] != "null");
        let words = choices.map(|choice| {
            choice["enum"].as_array().cloned().or_else(|| Some(vec![choice.get("const")?.clone()]))
        });
        if let Some(words) = words.collect::<Option<Vec<_>>>() {
            keys.shift_remove("anyOf");
            keys.extend([("type".into(), "string".into()), ("enum".into(), words.concat().into())]);
        }
    }
}
