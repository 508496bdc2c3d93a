//! Applies the checkpoint's own rules for decoding, in the order of the logits processors of `transformers`.

use enginery_model::decoding::Decoding;
use enginery_model::text::PieceKind;

use super::{Rules, penalties};

impl Rules {
    fn decoding(&self) -> &Decoding {
        &self.text.generation.decoding
    }

    /// The checkpoint's. They are the model's own ends, so `ignore_eos` goes past them.
    pub(super) fn stop_strings(&self) -> &[String] {
        if self.request.ignore_eos { &[] } else { &self.decoding().stop_strings }
    }
}

/// A reply between two of its tokens.
pub struct Step<'a> {
    pub rules: &'a Rules,
    pub reply: &'a [u32],
}

impl Step<'_> {
    pub fn before_penalties(&self, scores: &mut [f32]) {
        let decoding = self.rules.decoding();
        for (sequence, bias) in &decoding.sequence_bias {
            if let Some(score) = self.completing(sequence).and_then(|id| scores.get_mut(id as usize)) {
                *score += bias;
            }
        }
        if let Some(reward) = decoding.encoder_repetition_penalty {
            penalties::penalize(self.prompt().to_vec(), 1.0 / reward, scores);
        }
    }

    pub fn after_penalties(&self, scores: &mut [f32]) {
        let decoding = self.rules.decoding();
        let end_tokens = &self.rules.end_tokens;
        if let Some(size) = decoding.encoder_no_repeat_ngram_size {
            penalties::ban_runs(self.prompt(), size, &[self.prompt(), self.reply].concat(), scores);
        }
        for word in &decoding.bad_words_ids {
            let is_end_token = matches!(word[..], [id] if end_tokens.contains(&id));
            if !is_end_token {
                ban(self.completing(word).as_slice(), scores);
            }
        }
        if self.is_too_short() {
            ban(end_tokens, scores);
        }
        if self.reply.is_empty() {
            force(self.forced_start().as_slice(), scores);
        }
        if self.forces_end() {
            force(&decoding.forced_eos_token_id, scores);
        }
        self.favour_the_end(scores);
        ban(&decoding.suppress_tokens, scores);
        if self.reply.len() == usize::from(self.forced_start().is_some()) {
            ban(&decoding.begin_suppress_tokens, scores);
        }
    }

    /// Whether the next token is the last that there is room for, and must be an end token.
    pub fn forces_end(&self) -> bool {
        let rules = self.rules;
        let may_force = rules.guide.is_none() && !rules.request.ignore_eos;
        may_force
            && !rules.decoding().forced_eos_token_id.is_empty()
            && self.reply.len() + 1 == rules.max_new_tokens
    }

    /// Whether the last token completes a stop string. Unlike a reply's text, this sees the spellings of special
    /// tokens and the end of the prompt, as `transformers` does.
    pub fn completes_stop_string(&self) -> bool {
        let stops = self.rules.stop_strings();
        let Some(longest) = stops.iter().map(String::len).max() else { return false };
        let mut backwards = self.backwards().map(|id| self.spelling(id));
        let last = backwards.next().unwrap_or_default();
        let mut tail = last.to_vec();
        for earlier in backwards.take(longest) {
            if tail.len() >= longest + last.len() {
                break;
            }
            tail = [earlier, &tail].concat();
        }
        let mut ends = tail.len() - last.len() + 1..=tail.len();
        ends.any(|end| stops.iter().any(|stop| tail[..end].ends_with(stop.as_bytes())))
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

    /// The tokens of prompt and reply, from the last.
    fn backwards(&self) -> impl Iterator<Item = u32> {
        self.prompt().iter().chain(self.reply).rev().copied()
    }

    /// The last token of the sequence, if the text so far ends with all the others.
    fn completing(&self, sequence: &[u32]) -> Option<u32> {
        let (last, before) = sequence.split_last()?;
        self.backwards().take(before.len()).eq(before.iter().rev().copied()).then_some(*last)
    }

    fn is_too_short(&self) -> bool {
        let decoding = self.rules.decoding();
        match decoding.min_new_tokens {
            Some(count) => self.reply.len() < count,
            None => self.prompt().len() + self.reply.len() < decoding.min_length,
        }
    }

    /// The second token of a text is forced, so only after a prompt of one token. A format wins over it.
    fn forced_start(&self) -> Option<u32> {
        if self.prompt().len() > 1 || self.rules.guide.is_some() {
            return None;
        }
        self.rules.decoding().forced_bos_token_id
    }

    fn favour_the_end(&self, scores: &mut [f32]) {
        let Some((start, factor)) = self.rules.decoding().exponential_decay_length_penalty else { return };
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

/// A checkpoint may name ids that its tokenizer lacks.
fn ban(ids: &[u32], scores: &mut [f32]) {
    set(ids, f32::NEG_INFINITY, scores);
}

fn force(ids: &[u32], scores: &mut [f32]) {
    if ids.iter().any(|id| (*id as usize) < scores.len()) {
        scores.fill(f32::NEG_INFINITY);
        set(ids, 0.0, scores);
    }
}

fn set(ids: &[u32], value: f32, scores: &mut [f32]) {
    for id in ids {
        if let Some(score) = scores.get_mut(*id as usize) {
            *score = value;
        }
    }
}
