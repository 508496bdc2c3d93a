//! Keeps the tokens of recent chats, so that a chat's next turn tokenizes only what is new.
//!
//! As in the prefix cache, reuse ends only between messages and only requests with the same salt share. So the time
//! that it saves tells a client nothing that the prefix cache would not.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use enginery_model::Problem;
use enginery_model::text::{ChatEncoder, EncodedPrompt, RenderedPrompt};
use enginery_runtime::CacheSalt;

/// A shorter prompt is tokenized in about a millisecond.
const MIN_TEXT_BYTES: usize = 2048;
/// With their tokens, the prompts take about four times as much.
const MAX_TEXT_BYTES: usize = 4 << 20;
const MAX_PROMPTS: usize = 64;

pub struct TokenizedPrompt {
    pub rendered: RenderedPrompt,
    pub encoded: EncodedPrompt,
    salt: Option<CacheSalt>,
}

pub struct RecentPrompts {
    is_enabled: bool,
    /// The newest is first.
    prompts: Mutex<VecDeque<Arc<TokenizedPrompt>>>,
}

impl RecentPrompts {
    pub fn new(is_enabled: bool) -> Self {
        Self { is_enabled, prompts: Mutex::default() }
    }

    pub fn tokenize(
        &self,
        encoder: &ChatEncoder,
        rendered: RenderedPrompt,
        salt: Option<&CacheSalt>,
    ) -> Result<Arc<TokenizedPrompt>, Problem> {
        let mut candidates = self.prompts.lock().unwrap().clone();
        candidates.retain(|earlier| earlier.salt.as_ref() == salt);
        let encoded = match candidates.iter().max_by_key(|earlier| earlier.rendered.common_length(&rendered))
        {
            Some(earlier) => encoder.encode_after(&rendered, &earlier.rendered, &earlier.encoded)?,
            None => encoder.encode(&rendered)?,
        };
        let prompt = Arc::new(TokenizedPrompt { rendered, encoded, salt: salt.cloned() });
        if self.is_enabled && (MIN_TEXT_BYTES..=MAX_TEXT_BYTES).contains(&prompt.rendered.text.len()) {
            self.keep(prompt.clone());
        }
        Ok(prompt)
    }

    fn keep(&self, prompt: Arc<TokenizedPrompt>) {
        let mut prompts = self.prompts.lock().unwrap();
        prompts.push_front(prompt);
        prompts.truncate(MAX_PROMPTS);
        while prompts.iter().map(|prompt| prompt.rendered.text.len()).sum::<usize>() > MAX_TEXT_BYTES {
            prompts.pop_back();
        }
    }
}
