//! Parses the file that `validate.eval` names, which holds one case on each line, in JSON.

use enginery_gate::Case;
use enginery_model::Problem;
use serde_json::{Map, Value};

use crate::location::excerpt;

const MAX_CASES: usize = 10_000;
const FORMAT_HINT: &str = r#"a case is one line such as {"chat": "What is 2+2?", "expected": "4"}; `prompt` or `messages` can stand for `chat`, and `id` names it"#;

pub fn parse_cases(text: &str) -> Result<Vec<Case>, Problem> {
    let numbered_lines: Vec<_> = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()).collect();
    if numbered_lines.len() > MAX_CASES {
        return Err(Problem::new(
            format!("there are more than the limit of {MAX_CASES} cases"),
            "keep a sample",
        ));
    }
    let mut cases = Vec::new();
    for (line, line_number) in numbered_lines {
        match parse_case(line, line_number) {
            Ok(case) => cases.push(case),
            Err(cause) => {
                return Err(Problem::new(format!("line {line_number}: {}", excerpt(&cause)), FORMAT_HINT));
            }
        }
    }
    Ok(cases)
}

fn parse_case(line: &str, line_number: usize) -> Result<Case, String> {
    let mut fields: Map<String, Value> = serde_json::from_str(line).map_err(|cause| {
        format!("this is not a JSON object on one line (column {})", cause.column().max(1))
    })?;

    // Datasets often have numbers as ids and as answers, but a case holds both as text.
    let id = match fields.remove("id") {
        None => format!("line {line_number}"),
        Some(Value::String(id)) => id,
        Some(id) => id.to_string(),
    };
    fields.insert("id".into(), id.into());
    if let Some(expected @ Value::Number(_)) = fields.get_mut("expected") {
        *expected = expected.to_string().into();
    }

    let case: Case = serde_json::from_value(fields.into()).map_err(|cause| cause.to_string())?;
    let has_one_input = matches!(
        (&case.chat, &case.messages, &case.prompt),
        (Some(_), None, None) | (None, Some(_), None) | (None, None, Some(_))
    );
    if !has_one_input {
        return Err("a case needs exactly one of `chat`, `messages` and `prompt`".into());
    }
    if case.expected.trim().is_empty() {
        return Err("`expected` is empty".into());
    }
    Ok(case)
}
