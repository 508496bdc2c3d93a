//! The file that `quantization.calibration` names: plain text, or a sample a line in JSON.

use std::path::Path;

use enginery_compiler::calibrate::Sample;
use enginery_model::Problem;
use enginery_model::text::Message;
use serde_json::Value;

use crate::spec::inputs::start_of;

/// About a million tokens. The rest of a longer file is not read.
const READ_BYTES: u64 = 4 << 20;
const JSON_LINES: [&str; 3] = [".jsonl", ".json", ".ndjson"];
const FORM: &str =
    r#"a sample is one line such as {"text": "..."} or {"messages": [{"role": "user", "content": "..."}]}"#;

pub fn is_in_dataset(name: &str) -> bool {
    let is_plain = |part: &str| !part.is_empty() && !part.starts_with('.') && !part.contains(['\\', '\0']);
    name.len() <= 500 && name.split('/').all(is_plain) && (is_json_lines(name) || name.ends_with(".txt"))
}

fn is_json_lines(name: &str) -> bool {
    JSON_LINES.iter().any(|end| name.to_lowercase().ends_with(end))
}

pub fn read(path: &Path, name: &str) -> Result<Vec<Sample>, Problem> {
    let text = start_of(path, READ_BYTES)?;
    if !is_json_lines(name) {
        return Ok(vec![Sample::Text(text)]);
    }
    let lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
    lines
        .map(|(line, number)| {
            sample(line).map_err(|cause| Problem::new(format!("line {number}: {cause}"), FORM))
        })
        .collect()
}

/// Datasets have more fields, which do no harm.
fn sample(line: &str) -> Result<Sample, &'static str> {
    let fields = serde_json::from_str(line)
        .ok()
        .filter(Value::is_object)
        .ok_or("this is not a JSON object on one line")?;
    let message = |fields: &Value| Some(Message::new(fields["role"].as_str()?, fields["content"].as_str()?));
    match (&fields["messages"], &fields["text"]) {
        (Value::Array(messages), _) => messages
            .iter()
            .map(message)
            .collect::<Option<_>>()
            .map(Sample::Messages)
            .ok_or("each message needs a `role` and a `content` that are text"),
        (_, Value::String(text)) => Ok(Sample::Text(text.clone())),
        _ => Err("it has neither `text` nor `messages`"),
    }
}
