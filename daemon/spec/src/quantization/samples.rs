//! The file that `quantization.calibration` names: plain text, or a sample a line in JSON.

use std::path::Path;

use enginery_compiler::calibrate::Sample;
use enginery_model::Problem;
use enginery_model::text::Message;
use serde_json::Value;

use crate::inputs::start_of;

/// About a million tokens. The rest of a longer file is not read.
const READ_BYTES: u64 = 4 << 20;
const JSON_LINES: [&str; 3] = [".jsonl", ".json", ".ndjson"];
pub const PACKED: &str = "Parquet and compressed files are not read; save a part of one as JSON Lines";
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
    let (text, is_cut) = start_of(path, READ_BYTES).map_err(|problem| {
        let hint = match name.to_lowercase().rsplit('.').next().filter(|_| path.is_file()) {
            Some("parquet" | "arrow" | "gz" | "zst" | "xz" | "bz2" | "zip") => PACKED,
            Some("dat" | "imatrix" | "gguf") => {
                "name the text that an importance matrix is made from, not the matrix"
            }
            _ => return problem,
        };
        Problem { hint: hint.into(), ..problem }
    })?;
    let mut samples = if is_json_lines(name) { lines(&text, is_cut)? } else { vec![Sample::Text(text)] };
    samples.retain(|sample| match sample {
        Sample::Text(text) => !text.trim().is_empty(),
        Sample::Messages(messages) => !messages.is_empty(),
    });
    if samples.is_empty() {
        return Err(Problem::new("the file has no text", "fill it, or remove the key"));
    }
    Ok(samples)
}

fn lines(text: &str, is_cut: bool) -> Result<Vec<Sample>, Problem> {
    let too_long = || Problem::new("line 1 is longer than the 4 MiB that are read", FORM);
    let whole = if is_cut { text.rsplit_once('\n').ok_or_else(too_long)?.0 } else { text };
    let lines = whole.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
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
