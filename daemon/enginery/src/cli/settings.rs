//! The flags for generation, which `chat` and `generate` share. The server checks their ranges.

use std::path::{Path, PathBuf};

use clap::Args;
use enginery_base::error::{Error, Result};
use enginery_spec::{MAX_SPEC_BYTES, read_text_file};
use serde::Serialize;
use serde_json::{Value, json};

#[derive(Args, Serialize)]
#[command(next_help_heading = "Generation")]
pub struct GenerationFlags {
    /// 0 is greedy
    #[arg(long, value_name = "T", value_parser = parse_finite)]
    temperature: Option<f64>,
    /// Sample among this many of the likeliest tokens
    #[arg(long, value_name = "K", allow_negative_numbers = true)]
    top_k: Option<i64>,
    /// Sample among the likeliest tokens that reach this probability together
    #[arg(long, value_name = "P", value_parser = parse_finite)]
    top_p: Option<f64>,
    /// Sample among the tokens that have this share of the likeliest one's probability
    #[arg(long, value_name = "P", value_parser = parse_finite)]
    min_p: Option<f64>,
    /// Whether to sample; with --num-beams, that is beam search with sampling
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    do_sample: Option<bool>,
    /// Makes sampling repeatable
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    seed: Option<i64>,
    /// The longest reply, in tokens
    #[arg(long, visible_alias = "max-new-tokens", value_name = "N")]
    max_tokens: Option<u32>,
    /// The most tokens of prompt plus reply, unless --max-tokens is given
    #[arg(long, value_name = "N")]
    max_length: Option<u32>,
    /// A text that ends the reply; may be repeated
    #[arg(long, value_name = "TEXT")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    stop: Vec<String>,
    /// Tokens that end the reply, besides the model's own
    #[arg(long, value_name = "ID,ID", value_delimiter = ',')]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    stop_token_ids: Vec<u32>,
    /// Go on past the model's own end tokens
    #[arg(long)]
    ignore_eos: bool,
    /// Divides the logits of tokens that the prompt or the reply has
    #[arg(long, value_name = "X", value_parser = parse_finite)]
    repetition_penalty: Option<f64>,
    /// Is subtracted from the logits of tokens that the reply has
    #[arg(long, value_name = "X", value_parser = parse_finite, allow_negative_numbers = true)]
    presence_penalty: Option<f64>,
    /// Is subtracted from a logit each time that the reply has the token
    #[arg(long, value_name = "X", value_parser = parse_finite, allow_negative_numbers = true)]
    frequency_penalty: Option<f64>,
    /// No run of this many tokens comes twice
    #[arg(long, value_name = "N")]
    no_repeat_ngram_size: Option<u32>,
    /// Is added to a token's logit; may be repeated
    #[arg(long, value_name = "ID=X", value_parser = parse_logit_bias)]
    #[serde(skip)]
    logit_bias: Vec<(u32, f64)>,
    /// Search with this many beams; the reply then comes at once
    #[arg(long, value_name = "N")]
    num_beams: Option<u32>,
    /// A beam's log-probability is divided by its length to this power
    #[arg(long, value_name = "X", value_parser = parse_finite, allow_negative_numbers = true)]
    length_penalty: Option<f64>,
    /// When a beam search ends
    #[arg(long, value_name = "WHEN", value_parser = ["true", "false", "never"], num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[serde(skip)]
    early_stopping: Option<String>,
    /// A file with a JSON Schema that the reply must meet
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    schema: Option<PathBuf>,
}

fn parse_finite(text: &str) -> Result<f64, &'static str> {
    match text.parse::<f64>() {
        Ok(number) if number.is_finite() => Ok(number),
        _ => Err("it must be a finite number"),
    }
}

fn parse_logit_bias(text: &str) -> Result<(u32, f64), &'static str> {
    if let Some((token_id, bias)) = text.split_once('=')
        && let Ok(token_id) = token_id.parse()
        && let Ok(bias) = parse_finite(bias)
    {
        return Ok((token_id, bias));
    }
    Err("write a token id, `=` and a number, such as 50256=-100")
}

impl GenerationFlags {
    /// Returns the flags as the fields of a request.
    pub fn to_request_fields(&self) -> Result<Value> {
        let mut fields = json!(self);
        fields["early_stopping"] = match self.early_stopping.as_deref() {
            None => Value::Null,
            Some("true") => true.into(),
            Some("false") => false.into(),
            Some(word) => word.into(),
        };
        for (token_id, bias) in &self.logit_bias {
            fields["logit_bias"][token_id.to_string()] = json!(bias);
        }
        if let Some(path) = &self.schema {
            let schema = read_schema(path)?;
            fields["response_format"] = json!({ "type": "json_schema", "json_schema": { "schema": schema } });
        }
        Ok(fields)
    }
}

fn read_schema(path: &Path) -> Result<Value> {
    let unreadable = |cause: &dyn std::fmt::Display| {
        Error::usage(format!("{}: {cause}", path.display()), "name a JSON Schema")
    };
    let text = read_text_file(path, MAX_SPEC_BYTES).map_err(|problem| unreadable(&problem))?;
    text.parse().map_err(|cause| unreadable(&cause))
}
