//! One reply as it grows, and the rules that all replies of a request follow.

use std::sync::Arc;

use enginery_model::Problem;
use enginery_model::text::Text;

use super::decoding::Step;
use super::grammar::Guide;
use super::reply::Reply;
use super::scores::{Vocabulary, finite, log_sum, scored};
use super::{Sampler, penalties};
use crate::{Finish, Part, Request, Scored};

pub struct Rules {
    /// With all gaps in its settings filled.
    pub request: Request,
    pub max_new_tokens: usize,
    pub end_tokens: Vec<u32>,
    pub guide: Option<Guide>,
    pub text: Arc<Text>,
    pub vocabulary: Arc<Vocabulary>,
}

#[derive(Clone)]
pub struct Choice {
    pub tokens: Vec<u32>,
    reply: Reply,
    guide: Option<Guide>,
}

impl Choice {
    pub fn new(rules: &Rules) -> Self {
        let mut stops = rules.request.settings.stop.clone().unwrap_or_default();
        stops.extend_from_slice(rules.stop_strings());
        if rules.request.is_chat && !rules.request.ignore_eos {
            stops.extend_from_slice(&rules.text.ends.texts);
        }
        Self { tokens: Vec::new(), reply: Reply::new(stops), guide: rules.guide.clone() }
    }

    /// The logits, or for beams the log-probabilities, as the rules leave them.
    pub fn scores(&mut self, rules: &Rules, logits: &[f32]) -> Result<Vec<f32>, Problem> {
        let Request { settings, prompt, .. } = &rules.request;
        let mut scores = finite(logits)?.to_vec();
        if settings.beams() > 1 {
            let total = log_sum(logits);
            scores.iter_mut().for_each(|score| *score -= total);
        }
        rules.vocabulary.confine(&mut scores);
        let step = Step { rules, reply: &self.tokens };
        step.before_penalties(&mut scores);
        penalties::apply(settings, prompt, &self.tokens, &mut scores);
        step.after_penalties(&mut scores);
        if let Some(budget) = rules.request.budget.filter(|budget| budget.is_spent(&self.tokens)) {
            scores.fill(f32::NEG_INFINITY);
            scores.get_mut(budget.close as usize).into_iter().for_each(|score| *score = 0.0);
            return Ok(scores);
        }
        self.guide.as_mut().map(|guide| guide.confine(&mut scores, &rules.end_tokens)).transpose()?;
        Ok(scores)
    }

    pub fn sample(&mut self, rules: &Rules, sampler: &mut Sampler, logits: &[f32]) -> Result<Part, Problem> {
        let token = sampler.choose(&self.scores(rules, logits)?).ok_or_else(no_token)?;
        self.add(
            rules,
            token,
            rules.request.logprobs.map(|others| scored(logits, token, others)).transpose()?,
        )
    }

    pub fn add(&mut self, rules: &Rules, token: u32, scored: Option<Scored>) -> Result<Part, Problem> {
        let is_cut_off = Step { rules, reply: &self.tokens }.forces_end();
        self.tokens.push(token);
        let ends = rules.end_tokens.contains(&token);
        let mut text = String::new();
        if let (false, Some(piece)) = (ends, rules.text.tokenizer.piece(token)) {
            let spelled = rules.request.spelled.contains(&token);
            text = self.reply.push(if spelled { piece.spelling.as_bytes() } else { &piece.bytes });
            self.guide.as_mut().map(|guide| guide.add(token)).transpose()?;
        }
        let finish = if is_cut_off { Some(Finish::Length) } else { self.finish(rules, ends) };
        if finish.is_some() {
            text += &self.reply.finish();
        }
        Ok(Part { choice: 0, text, scored, finish })
    }

    /// Why the reply ends with its last token, if it does.
    fn finish(&self, rules: &Rules, is_end_token: bool) -> Option<Finish> {
        if is_end_token || self.guide.as_ref().is_some_and(Guide::is_complete) {
            return Some(Finish::EndToken);
        }
        match &self.reply.stopped {
            Some(stop) if rules.request.settings.stop.iter().flatten().any(|own| own == stop) => {
                Some(Finish::StopText(stop.clone()))
            }
            // To a client, a stop string of the checkpoint or its template is the model's own end.
            Some(_) => Some(Finish::EndToken),
            None if (Step { rules, reply: &self.tokens }).completes_stop_string() => Some(Finish::EndToken),
            None => (self.tokens.len() >= rules.max_new_tokens).then_some(Finish::Length),
        }
    }
}

/// The one failure of a reply that is its request's fault.
pub fn no_token() -> Problem {
    Problem::new(
        "the settings allow no further token",
        "leave out `no_repeat_ngram_size` or the output's format",
    )
}
