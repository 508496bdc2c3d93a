//! The check `conversion` for an export: its runtime's server predicts the next tokens that the simulation does.

use enginery_model::Problem;
use enginery_model::text::{PieceKind, TextProcessor};
use serde::{Deserialize, Serialize};

use super::endpoint::RuntimeEndpoint;
use crate::check::{Check, CheckName};

/// The server is asked for the next token after this many prefixes of a text.
const PROBE_COUNT: usize = 32;
/// Kernels round differently from the reference, so any of this many likeliest tokens is accepted, provided that it
/// lies within [`MAX_LOGIT_GAP`] of the likeliest.
const MAX_ACCEPTED_TOKENS: usize = 5;
const MAX_LOGIT_GAP: f32 = 1.0;
const MIN_AGREEMENT: f64 = 0.9;

/// Pairs of a prompt and the tokens that are accepted after it. Reports store them in this form.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NextTokenProbes(Vec<(Vec<u32>, Vec<u32>)>);

impl NextTokenProbes {
    /// Makes probes of evenly spaced prefixes of `ids`. `logits` has the simulation's row for each of `ids`.
    pub(super) fn from_logits(logits: &[f32], ids: &[u32]) -> Self {
        let vocabulary = logits.len() / ids.len();
        let mut probes = Vec::new();
        for prompt_length in (1..ids.len()).step_by(ids.len().div_ceil(PROBE_COUNT)) {
            let row = &logits[(prompt_length - 1) * vocabulary..][..vocabulary];
            let mut accepted = likeliest_tokens(row, MAX_ACCEPTED_TOKENS);
            let min_logit = row[accepted[0] as usize] - MAX_LOGIT_GAP;
            accepted.retain(|&token| row[token as usize] >= min_logit);
            probes.push((ids[..prompt_length].to_vec(), accepted));
        }
        Self(probes)
    }

    pub(super) fn check_conversion(
        &self,
        server: &dyn RuntimeEndpoint,
        text: &TextProcessor,
    ) -> Result<Check, Problem> {
        let mut tally = Tally::default();
        for (prompt, accepted) in &self.0 {
            let accepted_texts: Vec<String> =
                accepted.iter().map(|&token| detokenize(text, &[token])).collect();
            tally.add(&server.complete(prompt, 1, false)?.text, &accepted_texts);
        }
        let Some(agreement) = tally.agreement() else {
            return Ok(Check::skipped(
                CheckName::Conversion,
                "none of the model's next tokens shows any text",
            ));
        };
        Ok(Check::at_least(
            CheckName::Conversion,
            "the share of the runtime's next tokens that are among the simulation's likeliest",
            agreement,
            MIN_AGREEMENT,
            "the runtime computes another model than its files hold: try another version of it, or another `quantization`",
        ))
    }
}

#[derive(Default)]
struct Tally {
    agreed: u32,
    disagreed: u32,
}

impl Tally {
    fn add(&mut self, reply: &str, accepted: &[String]) {
        let reply = normalize(reply);
        if !accepted.iter().any(|text| normalize(text) == reply) {
            self.disagreed += 1;
        } else if !reply.is_empty() {
            // Many tokens show no text, and so does a broken server, so only a match of some text counts.
            self.agreed += 1;
        }
    }

    /// The share of the replies that agreed, if any reply counted.
    fn agreement(&self) -> Option<f64> {
        let counted = self.agreed + self.disagreed;
        (counted > 0).then(|| f64::from(self.agreed) / f64::from(counted))
    }
}

/// Removes the parts of a token's text in which servers differ: surrounding spaces, and the replacement character for
/// an incomplete UTF-8 sequence.
fn normalize(token_text: &str) -> String {
    token_text.replace(char::REPLACEMENT_CHARACTER, "").trim().to_owned()
}

/// Returns the `count` likeliest tokens, the likeliest first.
pub fn likeliest_tokens(logits: &[f32], count: usize) -> Vec<u32> {
    let mut tokens: Vec<u32> = (0..logits.len() as u32).collect();
    tokens.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    tokens.truncate(count);
    tokens
}

/// Returns the text that a server shows for these tokens, which leaves out special ones.
pub fn detokenize(text: &TextProcessor, ids: &[u32]) -> String {
    let pieces = ids.iter().filter_map(|id| text.tokenizer.piece(*id));
    let shown_pieces = pieces.filter(|piece| piece.kind != PieceKind::Special);
    let bytes: Vec<u8> = shown_pieces.flat_map(|piece| piece.bytes.clone()).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_empty_reply_never_counts_as_agreement() {
        let mut tally = Tally::default();
        for _ in 0..20 {
            tally.add("", &["\n".into(), " the".into()]);
        }
        assert_eq!(tally.agreement(), None);
        tally.add("", &[" the".into()]);
        assert_eq!(tally.agreement(), Some(0.0));
        tally.add("the", &[" the".into()]);
        assert_eq!(tally.agreement(), Some(0.5));
    }

    #[test]
    fn a_probe_accepts_the_tokens_near_the_likeliest_and_is_stored_as_a_pair() {
        let logits = [[0.0, 5.0, 4.5], [9.0, 0.0, 0.0], [0.0, 0.0, 0.0]].concat();
        let probes = NextTokenProbes::from_logits(&logits, &[2, 1, 0]);
        assert_eq!(json!(probes), json!([[[2], [1, 2]], [[2, 1], [0]]]));
    }
}
