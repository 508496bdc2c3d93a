//! Reads the file that `quantization.calibration` names: plain text, or one sample on each line in JSON.

use std::path::Path;

use enginery_compiler::calibrate::CalibrationSample;
use enginery_model::Problem;
use enginery_model::text::Message;
use serde_json::Value;

use crate::text_file::{TextPrefix, read_text_prefix};

/// This is about a million tokens. The rest of a longer file is not read.
const MAX_READ_BYTES: u64 = 4 << 20;
const JSON_LINES_SUFFIXES: [&str; 3] = [".jsonl", ".json", ".ndjson"];
pub(crate) const BINARY_FORMAT_HINT: &str =
    "Parquet and compressed files are not read; save a part of one as JSON Lines";
const FORMAT_HINT: &str =
    r#"a sample is one line such as {"text": "..."} or {"messages": [{"role": "user", "content": "..."}]}"#;

/// Whether this can name a calibration file within a dataset on the Hub.
pub fn is_dataset_file_name(name: &str) -> bool {
    let is_safe_part =
        |part: &str| !part.is_empty() && !part.starts_with('.') && !part.contains(['\\', '\0']);
    name.len() <= 500 && name.split('/').all(is_safe_part) && (is_json_lines(name) || name.ends_with(".txt"))
}

fn is_json_lines(name: &str) -> bool {
    JSON_LINES_SUFFIXES.iter().any(|suffix| name.to_lowercase().ends_with(suffix))
}

/// Reads the samples at `path`. The format follows from `name`, the file's name in the spec.
pub fn read(path: &Path, name: &str) -> Result<Vec<CalibrationSample>, Problem> {
    let prefix = read_text_prefix(path, MAX_READ_BYTES).map_err(|mut problem| {
        if path.is_file()
            && let Some(hint) = hint_for_binary_file(name)
        {
            problem.hint = hint.into();
        }
        problem
    })?;
    let mut samples = if is_json_lines(name) {
        parse_json_lines(&prefix)?
    } else {
        vec![CalibrationSample::Text(prefix.text)]
    };
    samples.retain(|sample| match sample {
        CalibrationSample::Text(text) => !text.trim().is_empty(),
        CalibrationSample::Messages(messages) => !messages.is_empty(),
    });
    if samples.is_empty() {
        return Err(Problem::new("the file has no text", "fill it, or remove the key"));
    }
    Ok(samples)
}

fn hint_for_binary_file(name: &str) -> Option<&'static str> {
    match name.to_lowercase().rsplit('.').next()? {
        "parquet" | "arrow" | "gz" | "zst" | "xz" | "bz2" | "zip" => Some(BINARY_FORMAT_HINT),
        "dat" | "imatrix" | "gguf" => {
            Some("name the text that an importance matrix is made from, not the matrix")
        }
        _ => None,
    }
}

fn parse_json_lines(prefix: &TextPrefix) -> Result<Vec<CalibrationSample>, Problem> {
    let mut text = prefix.text.as_str();
    if prefix.is_truncated {
        let Some((complete_lines, _)) = text.rsplit_once('\n') else {
            return Err(Problem::new("line 1 is longer than the 4 MiB that are read", FORMAT_HINT));
        };
        text = complete_lines;
    }
    let mut samples = Vec::new();
    for (line, line_number) in text.lines().zip(1..) {
        if line.trim().is_empty() {
            continue;
        }
        match parse_sample(line) {
            Ok(sample) => samples.push(sample),
            Err(cause) => return Err(Problem::new(format!("line {line_number}: {cause}"), FORMAT_HINT)),
        }
    }
    Ok(samples)
}

/// Parses one line. Fields other than `messages` and `text` are ignored, as most datasets have some.
fn parse_sample(line: &str) -> Result<CalibrationSample, &'static str> {
    let Ok(fields @ Value::Object(_)) = serde_json::from_str(line) else {
        return Err("this is not a JSON object on one line");
    };
    if let Some(messages) = fields["messages"].as_array() {
        let messages: Option<Vec<Message>> = messages.iter().map(parse_message).collect();
        return messages
            .map(CalibrationSample::Messages)
            .ok_or("each message needs a `role` and a `content` that are text");
    }
    match fields["text"].as_str() {
        Some(text) => Ok(CalibrationSample::Text(text.into())),
        None => Err("it has neither `text` nor `messages`"),
    }
}

fn parse_message(fields: &Value) -> Option<Message> {
    Some(Message::new(fields["role"].as_str()?, fields["content"].as_str()?))
}
