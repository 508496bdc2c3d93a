//! Applies the checkpoint's own rules for decoding, in the order of the logits processors of `transformers`.

use enginery_model::decoding::{LengthPenalty, SequenceBias};
use enginery_model::text::PieceKind;

use super::penalties;
use super::rules::ReplyRules;

/// A reply between two of its tokens.
pub struct DecodingState<'a> {
    pub rules: &'a ReplyRules,
    pub reply: &'a [u32],
}

impl DecodingState<'_> {
    pub fn apply_before_penalties(&self, scores: &mut [f32]) {
        let decoding = self.rules.decoding();
        for SequenceBias { sequence, bias } in &decoding.sequence_bias {
            if let Some(score) =
                self.token_that_completes(sequence).and_then(|id| scores.get_mut(id as usize))
            {
                *score += bias;
            }
        }
        if let Some(reward) = decoding.encoder_repetition_penalty {
            penalties::penalize_repeats(self.prompt().to_vec(), 1.0 / reward, scores);
        }
    }

    pub fn apply_after_penalties(&self, scores: &mut [f32]) {
        let decoding = self.rules.decoding();
        let end_tokens = &self.rules.end_tokens;
        if let Some(size) = decoding.encoder_no_repeat_ngram_size {
            penalties::ban_ngrams(self.prompt(), size, &[self.prompt(), self.reply].concat(), scores);
        }
        for word in &decoding.bad_words_ids {
            let is_end_token = matches!(word[..], [id] if end_tokens.contains(&id));
            if !is_end_token {
                ban(self.token_that_completes(word).as_slice(), scores);
            }
        }
        if self.is_too_short() {
            ban(end_tokens, scores);
        }
        if self.reply.is_empty() {
            force(self.forced_first_token().as_slice(), scores);
        }
        if self.must_end_now() {
            force(&decoding.forced_eos_token_id, scores);
        }
        self.boost_end_tokens(scores);
        ban(&decoding.suppress_tokens, scores);
        let first_free_position = if self.forced_first_token().is_some() { 1 } else { 0 };
        if self.reply.len() == first_free_position {
            ban(&decoding.begin_suppress_tokens, scores);
        }
    }

    /// Whether the next token is the last that fits, and must be an end token.
    pub fn must_end_now(&self) -> bool {
        let rules = self.rules;
        let may_force = rules.matcher.is_none() && !rules.request.ignore_eos;
        may_force
            && !rules.decoding().forced_eos_token_id.is_empty()
            && self.reply.len() + 1 == rules.max_new_tokens
    }

    /// Whether the last token completes a stop string. Unlike a reply's text, this sees the spellings of special
    /// tokens and the end of the prompt, as `transformers` does.
    pub fn completes_stop_string(&self) -> bool {
        let stops = self.rules.checkpoint_stop_strings();
        let Some(longest) = stops.iter().map(String::len).max() else { return false };
        let mut spellings = self.tokens_backwards().map(|id| self.spelling(id));
        let last_token = spellings.next().unwrap_or_default();
        let mut tail = last_token.to_vec();
        for earlier_token in spellings.take(longest) {
            if tail.len() >= longest + last_token.len() {
                break;
            }
            tail = [earlier_token, &tail].concat();
        }
        // A stop string counts only if it ends within the last token.
        let last_token_start = tail.len() - last_token.len();
        (last_token_start + 1..=tail.len())
            .any(|end| stops.iter().any(|stop| tail[..end].ends_with(stop.as_bytes())))
    }

    fn spelling(&self, id: u32) -> &[u8] {
        match self.rules.text.tokenizer.piece(id) {
            Some(piece) if piece.kind == PieceKind::Special => piece.spelling.as_bytes(),
            Some(piece) => &piece.bytes,
            None => &[],
        }
    }

    fn prompt(&self) -> &[u32] {
        &self.rules.request.prompt
    }

    /// The tokens of the prompt and the reply, starting with the last.
    fn tokens_backwards(&self) -> impl Iterator<Item = u32> {
        self.prompt().iter().chain(self.reply).rev().copied()
    }

    /// The last token of the sequence, if the text so far ends with all the others.
    fn token_that_completes(&self, sequence: &[u32]) -> Option<u32> {
        let (last, before) = sequence.split_last()?;
        let text_matches = self.tokens_backwards().take(before.len()).eq(before.iter().rev().copied());
        if text_matches { Some(*last) } else { None }
    }

    fn is_too_short(&self) -> bool {
        let decoding = self.rules.decoding();
        match self.rules.request.min_new_tokens.or(decoding.min_new_tokens) {
            Some(count) => self.reply.len() < count,
            None => self.prompt().len() + self.reply.len() < decoding.min_length,
        }
    }

    /// `forced_bos_token_id` sets the second token of the whole text, so it applies only after a prompt of one token.
    /// A grammar takes precedence over it.
    fn forced_first_token(&self) -> Option<u32> {
        if self.prompt().len() > 1 || self.rules.matcher.is_some() {
            return None;
        }
        self.rules.decoding().forced_bos_token_id
    }

    /// Applies `exponential_decay_length_penalty`, which makes the end likelier with each token past a given length.
    fn boost_end_tokens(&self, scores: &mut [f32]) {
        let Some(LengthPenalty { start, factor }) = self.rules.decoding().exponential_decay_length_penalty
        else {
            return;
        };
        let gain = factor.powf(self.reply.len().saturating_sub(start) as f32) - 1.0;
        let mut end_tokens = self.rules.end_tokens.clone();
        end_tokens.sort_unstable();
        end_tokens.dedup();
        for id in end_tokens {
            if let Some(score) = scores.get_mut(id as usize).filter(|score| score.is_finite()) {
                *score = (*score + score.abs() * gain).min(f32::MAX);
            }
        }
    }
}

fn ban(ids: &[u32], scores: &mut [f32]) {
    set_scores(ids, f32::NEG_INFINITY, scores);
}

/// Bans all tokens but `ids`. It does nothing if none of the `ids` is in the vocabulary.
fn force(ids: &[u32], scores: &mut [f32]) {
    if ids.iter().any(|id| (*id as usize) < scores.len()) {
        scores.fill(f32::NEG_INFINITY);
        set_scores(ids, 0.0, scores);
    }
}

/// Skips unknown ids, because a checkpoint may name ids that its tokenizer lacks.
fn set_scores(ids: &[u32], value: f32, scores: &mut [f32]) {
    for id in ids {
        if let Some(score) = scores.get_mut(*id as usize) {
            *score = value;
        }
    }
}
