//! The check `calls`: if the model wrote tool calls as its template does, a client would get them whole.
//!
//! The model does not run. The calls become tokens, pass the server's rules for ending a reply and for showing special
//! tokens, and are parsed.

use enginery_model::Problem;
use enginery_model::text::reply::{ReplyParser, ReplyShape};
use enginery_model::text::{ChatFormat, ToolSupport};
use enginery_runtime::{InferenceServer, Request};

use crate::check::{Check, CheckName};
use crate::limits::{Limits, Skip};
use crate::verdict::Verdict;

/// A model has this check only if its template has tools.
pub(crate) fn add_check(server: &InferenceServer, limits: &Limits, verdict: &mut Verdict) {
    let Some(format) = server.text.format() else { return };
    if format.capabilities().tools != ToolSupport::Native {
        return;
    }
    if limits.applies(Skip::Calls) {
        verdict.add(Check::or_failed(CheckName::Calls, check_sample(server, format)));
    } else {
        verdict.add(Check::skipped_by_spec(CheckName::Calls));
    }
}

fn check_sample(server: &InferenceServer, format: &ChatFormat) -> Result<Check, Problem> {
    let tokenizer = &server.text.tokenizer;
    let sample = &format.sample_calls;
    let shape =
        ReplyShape { tools: sample.tools.clone(), ..ReplyShape::after_prompt(format.syntax.clone(), "") };
    let request = Request {
        is_chat: true,
        visible_special_tokens: shape.markup_tokens(tokenizer),
        ..Request::default()
    };
    let tokens = tokenizer.encode(&sample.text)?;
    let text: String = server.replay(request, &tokens)?.into_iter().map(|part| part.text).collect();
    let reply = ReplyParser::new(shape, false).parse_whole(&text);
    if sample.are_in(&reply) {
        let opener = format.syntax.calls.as_ref().map(|calls| calls.openers[0].trimmed().to_string());
        let detail = format!("calls that start with {:?} are read back whole", opener.unwrap_or_default());
        return Ok(Check::passed(CheckName::Calls, detail));
    }
    if tokenizer.spelling_of(&tokens) != sample.text {
        return Ok(Check::skipped(CheckName::Calls, "the tokenizer cannot spell the sample calls exactly"));
    }
    let detail = format!("the calls {:.300} would be read from {text:.300?}", format!("{:?}", sample.text));
    let hint = "an end token may stand within a call: correct `eos_token_id`, or name the right template in \
                `model.chat_template`";
    Ok(Check::failed(CheckName::Calls, detail, hint))
}
