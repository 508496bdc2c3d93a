//! The file that `validate.eval` names: one case a line, in JSON.

use enginery_gate::Case;
use enginery_model::Problem;
use serde_json::Value;

use crate::check::excerpt;

const MAX_CASES: usize = 10_000;
const FORM: &str = r#"a case is one line such as {"chat": "What is 2+2?", "expected": "4"}; `prompt` or `messages` can stand for `chat`, and `id` names it"#;

pub fn parse(text: &str) -> Result<Vec<Case>, Problem> {
    let lines: Vec<_> = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()).collect();
    if lines.len() > MAX_CASES {
        return Err(Problem::new(
            format!("there are more than the limit of {MAX_CASES} cases"),
            "keep a sample",
        ));
    }
    let cases = lines.into_iter().map(|(line, number)| {
        case(line, number).map_err(|cause| Problem::new(format!("line {number}: {}", excerpt(&cause)), FORM))
    });
    cases.collect()
}

fn case(line: &str, number: usize) -> Result<Case, String> {
    let mut fields: serde_json::Map<String, Value> = serde_json::from_str(line).map_err(|cause| {
        format!("this is not a JSON object on one line (column {})", cause.column().max(1))
    })?;
    let id = match fields.remove("id") {
        None => format!("line {number}"),
        Some(Value::String(id)) => id,
        Some(id) => id.to_string(),
    };
    fields.insert("id".into(), id.into());
    if let Some(number @ Value::Number(_)) = fields.get_mut("expected") {
        *number = number.to_string().into();
    }
    let case: Case = serde_json::from_value(fields.into()).map_err(|cause| cause.to_string())?;
    match [case.chat.is_some(), case.messages.is_some(), case.prompt.is_some()]
        .iter()
        .filter(|given| **given)
        .count()
    {
        1 if case.expected.trim().is_empty() => Err("`expected` is empty".into()),
        1 => Ok(case),
        _ => Err("a case needs exactly one of `chat`, `messages` and `prompt`".into()),
    }
}
