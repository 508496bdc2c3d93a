//! The grammar of a reply whose shape is enforced. Users' text enters it only as JSON.

mod calls;
mod lark;

use enginery_base::http::Rejection;
use enginery_model::text::Tokenizer;
use enginery_model::text::reply::{Pattern, ReplyShape};
use enginery_runtime::Grammar;

use self::calls::CallRules;
use self::lark::{ANY_TEXT, LarkBuilder, OPTIONAL_SPACE, one_of};

/// Text that does not start like a JSON object, and so cannot be taken for a bare call.
const TEXT_WITHOUT_BRACE: &str = r"/\s*[^{\s](?s:.*)/";

/// The grammar for a reply of this shape, or `None` if the model may write what it likes.
pub fn build_grammar(shape: &ReplyShape, tokenizer: &Tokenizer) -> Result<Option<Grammar>, Rejection> {
    if !shape.is_enforced() {
        return Ok(None);
    }
    let mut lark = LarkBuilder::new(tokenizer);
    let answer_open = optional_markup(&lark, &shape.syntax.answer_opens);
    let answer_close =
        optional_markup(&lark, &shape.syntax.answer_closes[..shape.syntax.answer_closes.len().min(1)]);
    let allows_text = !shape.must_call && shape.format.is_none();

    let mut replies = Vec::new();
    if !shape.must_call
        && let Some(schema) = &shape.format
    {
        replies.push(format!("{answer_open} {} {answer_close}", lark.json(schema.clone())));
    }
    if let Some(syntax) = shape.calls() {
        let calls = CallRules::new(shape, syntax, &mut lark)?;
        let mut text = ANY_TEXT;
        for opener in &syntax.openers {
            if allows_text && opener.starts_with_markup() {
                let after_text = calls.after_text(opener, &mut lark);
                replies.push(format!("{answer_open} {after_text}"));
                continue;
            }
            replies.push(calls.at_start(opener, &mut lark));
            if opener.trimmed().to_string().starts_with('{') {
                text = TEXT_WITHOUT_BRACE;
            }
        }
        if allows_text {
            replies.push(format!("{answer_open} {text} {answer_close}"));
        }
    }

    let mut reasoning = String::new();
    if let Some(enclosure) = &shape.reasoning {
        reasoning = format!("{} {OPTIONAL_SPACE}", lark.text_until(&enclosure.close));
        if !shape.starts_in_reasoning {
            reasoning = format!("({OPTIONAL_SPACE} {} {reasoning})?", lark.markup(&enclosure.open));
        }
    }
    Ok(Some(lark.finish(&format!("{reasoning} {}", one_of(&replies)))))
}

fn optional_markup(lark: &LarkBuilder, alternatives: &[Pattern]) -> String {
    if alternatives.is_empty() {
        return String::new();
    }
    let alternatives: Vec<String> = alternatives.iter().map(|pattern| lark.markup(pattern)).collect();
    format!("{}?", one_of(&alternatives))
}
