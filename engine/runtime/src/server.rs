//! An engine that takes requests: the serving path, without HTTP.

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use enginery_model::Problem;
use enginery_model::text::TextProcessor;

use crate::handle::RequestCounter;
use crate::limits::RequestLimits;
use crate::request::MAX_WAITING;
use crate::schedule::{Scheduler, Task};
use crate::search::{GrammarCompiler, Hypothesis, ReplyRules, VocabularyMask};
use crate::{
    Backend, DraftModel, EventSink, Heartbeat, Load, ReplyEvent, ReplyPart, Request, RequestHandle,
    ServerSetup, SubmitError, Usage,
};

/// Checks requests, and queues them for a scheduler that runs on a thread of its own.
pub struct InferenceServer {
    pub text: Arc<TextProcessor>,
    pub load: Load,
    pub heartbeat: Heartbeat,
    limits: RequestLimits,
    vocabulary: Arc<VocabularyMask>,
    grammar_compiler: GrammarCompiler,
    queue: mpsc::Sender<Task>,
    unfinished_requests: RequestCounter,
    scheduler: JoinHandle<()>,
}

/// The result of [`InferenceServer::generate`].
pub struct WholeReply {
    pub text: String,
    pub usage: Usage,
}

impl InferenceServer {
    pub fn start(
        backend: Box<dyn Backend>,
        draft: Option<DraftModel>,
        text: Arc<TextProcessor>,
        setup: ServerSetup,
    ) -> Result<Self, Problem> {
        let ServerSetup { load, serving, .. } = setup;
        let capabilities = backend.capabilities();
        if let Some(sinks) = serving.attention_sinks
            && (!capabilities.can_shift || 2 * sinks > load.sequence_length)
        {
            return Err(Problem::new(
                "this model's positions cannot be shifted",
                "remove `serve.attention_sinks`",
            ));
        }
        let (queue, arrivals) = mpsc::channel();
        let scheduler = Scheduler::new(backend, draft, setup);
        let heartbeat = Heartbeat::default();
        Ok(Self {
            limits: RequestLimits { load, serving, capabilities, vocabulary_size: text.tokenizer.size() },
            vocabulary: Arc::new(VocabularyMask::new(&text.tokenizer)),
            grammar_compiler: GrammarCompiler::default(),
            text,
            load,
            heartbeat: heartbeat.clone(),
            queue,
            unfinished_requests: RequestCounter::default(),
            scheduler: thread::spawn(move || scheduler.run(arrivals, heartbeat)),
        })
    }

    pub fn is_running(&self) -> bool {
        !self.scheduler.is_finished()
    }

    /// Finishes the requests that are not cancelled, and frees the KV cache.
    pub fn stop(self) {
        drop(self.queue);
        // If the scheduler panicked, the panic has been printed, and its requests have been refused.
        let _ = self.scheduler.join();
    }

    /// Queues a request, whose events then go to `sink`. This blocks while the request's grammar is compiled.
    pub fn submit(&self, mut request: Request, sink: EventSink) -> Result<RequestHandle, SubmitError> {
        let size = self.limits.resolve(&mut request, &self.text.generation)?;
        let permit = self
            .unfinished_requests
            .try_acquire(self.load.batch_size + MAX_WAITING)
            .ok_or(SubmitError::Busy)?;
        let rules = self.reply_rules(request, size.max_new_tokens)?;
        let handle = permit.handle();
        self.queue
            .send(Task::new(rules, size.reservation, sink, permit))
            .map_err(|_| SubmitError::Stopped)?;
        Ok(handle)
    }

    fn reply_rules(&self, request: Request, max_new_tokens: usize) -> Result<ReplyRules, SubmitError> {
        let matcher = match &request.grammar {
            Some(grammar) => {
                Some(self.grammar_compiler.compile(&self.text, grammar).map_err(SubmitError::Grammar)?)
            }
            None => None,
        };
        let mut end_tokens = request.settings.stop_token_ids.clone().unwrap_or_default();
        if !request.ignore_eos {
            end_tokens.extend(&self.text.generation.end_tokens);
        }
        Ok(ReplyRules {
            request,
            max_new_tokens,
            end_tokens,
            matcher,
            text: self.text.clone(),
            vocabulary: self.vocabulary.clone(),
        })
    }

    /// Whether the reply to a chat would end if the model chose these tokens. The model does not run.
    pub fn would_end_chat_reply(&self, reply: &[u32]) -> Result<bool, Problem> {
        let parts = self.replay(Request { is_chat: true, ..Request::default() }, reply)?;
        Ok(parts.last().is_some_and(|part| part.finish.is_some()))
    }

    /// What a request without a grammar would get if the model chose these tokens. The model does not run.
    pub fn replay(&self, request: Request, reply: &[u32]) -> Result<Vec<ReplyPart>, Problem> {
        let rules = self.reply_rules(request, usize::MAX).expect("only a grammar can be refused");
        let mut choice = Hypothesis::new(&rules);
        let mut parts = Vec::new();
        for token in reply {
            let part = choice.push(&rules, *token, None)?;
            let has_ended = part.finish.is_some();
            parts.push(part);
            if has_ended {
                return Ok(parts);
            }
        }
        parts.push(ReplyPart { text: choice.withheld_text(), ..ReplyPart::default() });
        Ok(parts)
    }

    /// Submits a request, and blocks until it has the whole reply.
    pub fn generate(&self, request: Request) -> Result<WholeReply, Problem> {
        let to_problem = |error: SubmitError| {
            Problem::new(error.to_string(), "shorten the prompt, or raise `target.sequence_length`")
        };
        let (sender, events) = mpsc::channel();
        let sink = Box::new(move |event| sender.send(event).is_ok());
        let _handle = self.submit(request, sink).map_err(to_problem)?;
        let mut reply = String::new();
        for event in events {
            match event {
                ReplyEvent::Prompt(_) => {}
                ReplyEvent::Part(part) => reply.push_str(&part.text),
                ReplyEvent::Done(usage) => return Ok(WholeReply { text: reply, usage }),
                ReplyEvent::Failed(problem) => return Err(problem),
            }
        }
        Err(to_problem(SubmitError::Stopped))
    }
}
