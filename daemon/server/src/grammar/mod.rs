//! The grammar of a reply whose shape is enforced. Users' text enters it only as JSON.

mod calls;
mod lark;

use enginery_base::http::Rejection;
use enginery_model::text::Tokenizer;
use enginery_model::text::reply::{Part, Pattern, ReplyShape};
use enginery_runtime::Grammar;

use self::calls::{CallRules, without_leading_space};
use self::lark::{ANY_TEXT, LarkBuilder, OPTIONAL_SPACE, one_of};

/// Text that does not start like a JSON object, and so cannot be taken for a bare call.
const TEXT_WITHOUT_BRACE: &str = r"/\s*[^{\s](?s:.*)/";

/// How a call differs from a text at its start. A text must not be able to run on into a call that is not checked.
#[derive(Clone, Copy, PartialEq)]
enum CallStart {
    /// It has markup of its own, which may follow a text.
    Anywhere,
    BareObject,
    /// It starts like any message of the model, and only the answer's header tells an answer from it.
    OwnMessage,
}

impl CallStart {
    fn of(opener: &Pattern, has_answer_header: bool) -> Self {
        if opener.trimmed().to_string().starts_with('{') {
            Self::BareObject
        } else if has_answer_header && !opener.words().next().is_some_and(Part::is_tag) {
            Self::OwnMessage
        } else {
            Self::Anywhere
        }
    }
}

/// The grammar for a reply of this shape, or `None` if the model may write what it likes.
pub fn build_grammar(shape: &ReplyShape, tokenizer: &Tokenizer) -> Result<Option<Grammar>, Rejection> {
    if !shape.is_enforced() {
        return Ok(None);
    }
    let mut lark = LarkBuilder::new(tokenizer);
    let answer_open = any_markup(&lark, &shape.syntax.answer_opens);
    let optional_open = optional(&answer_open);
    let optional_close =
        optional(&any_markup(&lark, shape.syntax.answer_closes.get(..1).unwrap_or_default()));
    let allows_text = !shape.must_call && shape.format.is_none();

    let mut replies = Vec::new();
    if !shape.must_call
        && let Some(schema) = &shape.format
    {
        replies.push(format!("{optional_open} {} {optional_close}", lark.json(schema.clone())));
    }
    if let Some(syntax) = shape.calls() {
        let calls = CallRules::new(shape, syntax, &mut lark)?;
        let start = CallStart::of(&syntax.openers[0], !answer_open.is_empty());
        for opener in &syntax.openers {
            if allows_text && start == CallStart::Anywhere && opener.starts_with_markup() {
                replies.push(format!("{optional_open} {}", calls.after_text(opener, &mut lark)));
            } else {
                replies.push(calls.at_start(opener, &mut lark));
            }
        }
        if allows_text {
            replies.push(match start {
                CallStart::Anywhere => format!("{optional_open} {ANY_TEXT} {optional_close}"),
                CallStart::BareObject => TEXT_WITHOUT_BRACE.into(),
                CallStart::OwnMessage => format!("{answer_open} {ANY_TEXT} {optional_close}"),
            });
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

/// Matches any of these. Without any, the expression is empty.
fn any_markup(lark: &LarkBuilder, alternatives: &[Pattern]) -> String {
    let alternatives = alternatives.iter().map(|pattern| match pattern.leading_space() {
        "" => lark.markup(pattern),
        _ => format!("{OPTIONAL_SPACE} {}", lark.markup(&without_leading_space(pattern))),
    });
    let alternatives: Vec<String> = alternatives.collect();
    if alternatives.is_empty() { String::new() } else { one_of(&alternatives) }
}

fn optional(expression: &str) -> String {
    if expression.is_empty() { String::new() } else { format!("{expression}?") }
}
