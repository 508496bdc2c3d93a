//! The rules that all replies to one request follow.

use std::sync::Arc;

use enginery_model::decoding::Decoding;
use enginery_model::text::TextProcessor;

use super::grammar::GrammarMatcher;
use super::scores::VocabularyMask;
use crate::Request;

pub struct ReplyRules {
    /// The request, with the checkpoint's defaults applied to its settings.
    pub request: Request,
    pub max_new_tokens: usize,
    pub end_tokens: Vec<u32>,
    /// The request's grammar at its start. Each reply works on a copy.
    pub matcher: Option<GrammarMatcher>,
    pub text: Arc<TextProcessor>,
    pub vocabulary: Arc<VocabularyMask>,
}

impl ReplyRules {
    /// The checkpoint's own rules for decoding.
    pub(super) fn decoding(&self) -> &Decoding {
        &self.text.generation.decoding
    }

    /// The checkpoint's stop strings. They count as the model's own end tokens do, so there are none with `ignore_eos`.
    pub(super) fn checkpoint_stop_strings(&self) -> &[String] {
        if self.request.ignore_eos { &[] } else { &self.decoding().stop_strings }
    }
}
