//! Checks a request against a server's limits, and works out what the request needs to run.

use enginery_model::text::GenerationConfig;

use crate::quota::{KvQuota, KvReservation};
use crate::{Capabilities, Generation, InvalidSetting, Load, Request, Serving, SubmitError};

const MAX_CHOICES: usize = 128;
/// The most log-probabilities that one response may hold.
const MAX_LOGPROBS: usize = 1 << 22;

pub struct RequestLimits {
    pub load: Load,
    pub serving: Serving,
    pub capabilities: Capabilities,
    pub vocabulary_size: usize,
}

/// The length of a request's longest reply, and what the request takes if all its replies get that long.
pub struct RequestSize {
    pub max_new_tokens: usize,
    pub reservation: KvReservation,
}

fn invalid(field: &'static str, range: impl Into<String>) -> SubmitError {
    SubmitError::Invalid { field, range: range.into() }
}

impl RequestLimits {
    /// Fills in the request's unset settings from the checkpoint, and checks the result.
    pub fn resolve(
        &self,
        request: &mut Request,
        config: &GenerationConfig,
    ) -> Result<RequestSize, SubmitError> {
        // A reply of no tokens is valid only with `echo`, so that setting bypasses the check.
        let only_echoes = request.echo && request.settings.max_new_tokens == Some(0);
        if only_echoes {
            request.settings.max_new_tokens = None;
        }
        self.apply_checkpoint_defaults(request, config);
        self.validate(request)?;
        if only_echoes {
            request.settings.max_new_tokens = Some(0);
            request.settings.num_beams = None;
        }
        let size = self.size(request)?;
        self.check_logprob_count(request, size.max_new_tokens)?;
        Ok(size)
    }

    /// Takes the checkpoint's length and beam count only as far as they fit, so that no request is refused for a
    /// setting that it did not ask for.
    fn apply_checkpoint_defaults(&self, request: &mut Request, config: &GenerationConfig) {
        request.settings = std::mem::take(&mut request.settings).with_checkpoint_defaults(config);
        if request.settings.max_length.is_none() {
            let prompt_length = request.prompt.len();
            request.settings.max_length = config.max_length.filter(|length| *length as usize > prompt_length);
        }
        if request.settings.num_beams.is_none()
            && let Some(checkpoint_beams) = config.num_beams
        {
            for beams in (1..=checkpoint_beams.min(Generation::MAX_BEAMS as u32)).rev() {
                request.settings.num_beams = Some(beams);
                if self.validate(request).is_ok() && self.size(request).is_ok() {
                    break;
                }
            }
        }
    }

    fn validate(&self, request: &Request) -> Result<(), SubmitError> {
        let vocabulary_size = self.vocabulary_size;
        if let Some(InvalidSetting { key, range }) = request.settings.find_invalid_setting(vocabulary_size) {
            return Err(invalid(key, range));
        }
        if request.prompt.is_empty() {
            return Err(invalid("prompt", "at least one token long"));
        }
        if request.prompt.iter().any(|id| *id as usize >= vocabulary_size) {
            return Err(invalid("prompt", format!("made of ids below {vocabulary_size}")));
        }
        let beams = request.settings.beams();
        let choices = request.choice_count();
        if beams > 1 && !(1..=beams).contains(&choices) {
            return Err(invalid("n", format!("from 1 to {beams}, the number of beams")));
        }
        if !(1..=MAX_CHOICES).contains(&choices) {
            return Err(invalid("n", format!("from 1 to {MAX_CHOICES}")));
        }
        let slots = self.capabilities.slots;
        if beams > slots {
            return Err(invalid("num_beams", format!("at most {slots} for this model at this `batch_size`")));
        }
        Ok(())
    }

    fn size(&self, request: &Request) -> Result<RequestSize, SubmitError> {
        let prompt_length = request.prompt.len();
        let requested_length = requested_reply_length(request)?;
        // With attention sinks, a single reply can outgrow the context, and its prompt may fill the whole KV cache.
        let can_outgrow_context = self.serving.attention_sinks.is_some()
            && request.settings.beams() == 1
            && request.choice_count() == 1;
        let context_length = if can_outgrow_context {
            self.load.cells().min(self.capabilities.max_positions).max(self.load.sequence_length)
        } else {
            self.load.sequence_length
        };
        let shortest_reply = if requested_length == Some(0) { 0 } else { 1 };
        if prompt_length + shortest_reply > context_length {
            return Err(SubmitError::TooLong { prompt: prompt_length, limit: context_length });
        }
        if !can_outgrow_context {
            return self.fit_into_cache(request, requested_length, context_length - prompt_length);
        }
        let cells_per_share = self.load.cells() / self.load.batch_size;
        Ok(RequestSize {
            max_new_tokens: requested_length.unwrap_or(usize::MAX),
            reservation: KvReservation { slots: 1, kv_shares: prompt_length.div_ceil(cells_per_share) },
        })
    }

    /// Replies that do not fit side by side run one after the other. Beams must run together, so their replies are
    /// shortened instead. If the request has asked for a length, it is refused.
    fn fit_into_cache(
        &self,
        request: &Request,
        requested_length: Option<usize>,
        context_left: usize,
    ) -> Result<RequestSize, SubmitError> {
        let beams = request.settings.beams();
        let quota = KvQuota {
            load: self.load,
            capabilities: self.capabilities,
            use_cache: self.serving.use_cache,
            prompt_length: request.prompt.len(),
            beams,
        };
        let mut reply_length = requested_length.unwrap_or(usize::MAX).min(context_left);
        let max_lanes = quota.max_lanes(reply_length);
        let slots = if beams > 1 {
            beams
        } else {
            request.choice_count().min(max_lanes).min(self.capabilities.slots)
        };
        if slots > max_lanes {
            reply_length = quota.longest_reply(beams, reply_length);
            if requested_length.is_some() || reply_length == 0 {
                let capacity = format!("the KV cache holds {beams} replies of {reply_length} tokens");
                return Err(invalid("num_beams", format!("at most {max_lanes} for this length: {capacity}")));
            }
        }
        let reservation = KvReservation { slots, kv_shares: quota.shares(slots, reply_length) };
        Ok(RequestSize { max_new_tokens: reply_length, reservation })
    }

    fn check_logprob_count(&self, request: &Request, max_new_tokens: usize) -> Result<(), SubmitError> {
        let Some(top_count) = request.logprobs else { return Ok(()) };
        let echoed = if request.echo { request.prompt.len() } else { 0 };
        let positions = echoed + max_new_tokens.min(self.load.cells());
        if request.choice_count() * positions * (1 + top_count) > MAX_LOGPROBS {
            let range = format!("at most {MAX_LOGPROBS} figures in all; lower it, `n` or `max_tokens`");
            return Err(invalid("logprobs", range));
        }
        Ok(())
    }
}

/// The reply length that `max_new_tokens`, or else `max_length`, asks for.
fn requested_reply_length(request: &Request) -> Result<Option<usize>, SubmitError> {
    if let Some(count) = request.settings.max_new_tokens {
        return Ok(Some(count as usize));
    }
    let Some(max_length) = request.settings.max_length else { return Ok(None) };
    let prompt_length = request.prompt.len();
    if max_length as usize <= prompt_length {
        return Err(invalid("max_length", format!("above the prompt's {prompt_length} tokens")));
    }
    Ok(Some(max_length as usize - prompt_length))
}
