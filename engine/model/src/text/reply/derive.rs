//! Derives a reply's syntax from a chat template, by rendering sample turns and comparing them.

use serde_json::{Value, json};

use super::calls::CallSyntax;
use super::parser::{Call, ParsedReply, ReplyParser};
use super::pattern::{Hole, Part, Pattern};
use super::shape::{ReplyShape, Tool};
use super::syntax::{Enclosure, ReplySyntax, add_alternative};
use crate::text::probe::{ANSWER, CallEncoding, IDS, KEYS, NAMES, NUMBER, Prober, THOUGHT, VALUE};

/// What a template shows of the replies of its model.
pub struct Derivation {
    pub syntax: ReplySyntax,
    /// The form in which the template takes calls.
    pub encoding: CallEncoding,
    /// It is `None` if the template writes no calls that can be read back.
    pub sample: Option<SampleCalls>,
}

/// A reply that consists of calls with awkward arguments.
#[derive(Debug, Clone)]
pub struct SampleCalls {
    pub text: String,
    pub tools: Vec<Tool>,
    pub calls: Vec<Call>,
}

impl SampleCalls {
    fn arguments() -> [Value; 2] {
        [json!("a \"b\",\n'c' <d> }"), json!({ "list": [1.5, true], "text": "e" })]
    }

    /// `text` has `count` calls with the arguments above.
    fn new(text: String, count: usize) -> Self {
        let arguments = Self::arguments();
        let tools = NAMES.map(|name| Tool::new(name, Prober::parameters(&arguments)));
        let calls = NAMES.map(|name| Call { name: name.into(), arguments: Prober::arguments(&arguments) });
        Self { text, tools: tools.into(), calls: calls[..count].into() }
    }

    /// The sample for a syntax that no template writes.
    pub(in crate::text) fn written_in(syntax: &CallSyntax) -> Self {
        let count = if syntax.between.is_some() { 2 } else { 1 };
        Self::new(syntax.write(&Prober::calls(&Self::arguments(), count)), count)
    }

    /// Whether a reply consists of just these calls.
    pub fn are_in(&self, reply: &ParsedReply) -> bool {
        reply.calls == self.calls && reply.text.trim().is_empty() && reply.reasoning.is_empty()
    }
}

/// The turns of one template. All start right after the user's message.
struct Sampler<'a> {
    prober: &'a Prober<'a>,
    /// The texts at which a reply ends.
    ends: &'a [String],
    /// What the template writes to ask for a reply.
    prompt: Pattern,
    /// What it writes before and after an answer.
    before_answer: Pattern,
    after_answer: Pattern,
}

/// The form in which a template writes calls at all.
#[derive(Clone, Copy)]
struct CallSample {
    encoding: CallEncoding,
    count: usize,
}

impl Derivation {
    pub(in crate::text) fn new(prober: &Prober, ends: &[String]) -> Self {
        let mut derivation =
            Self { syntax: ReplySyntax::default(), encoding: CallEncoding::default(), sample: None };
        let sampler = Sampler::new(prober, ends);
        let call_sample = sampler.as_ref().and_then(Sampler::find_call_sample);
        let syntax = &mut derivation.syntax;
        syntax.reasoning.extend(sampler.as_ref().and_then(|sampler| sampler.reasoning(call_sample)));
        syntax.add_mentioned_reasoning(&prober.template.source);
        let Some(sampler) = sampler else { return derivation };
        sampler.add_answer_markup(syntax);
        if let Some(call_sample) = call_sample {
            derivation.encoding = call_sample.encoding;
            derivation.sample = sampler.add_calls(call_sample, syntax);
        }
        derivation
    }
}

impl<'a> Sampler<'a> {
    fn new(prober: &'a Prober<'a>, ends: &'a [String]) -> Option<Self> {
        let prompt = Pattern::new(&prober.generation_prompt()?);
        let answer = with_holes(&prober.turn(&prober.reply(ANSWER, ""), &Value::Null)?).split_at_texts();
        let [before_answer, after_answer] = answer.try_into().ok()?;
        Some(Self { prober, ends, prompt, before_answer, after_answer })
    }

    /// Renders a turn with calls. `reply` is the message without them.
    fn call_turn(&self, mut reply: Value, sample: CallSample, values: &[Value; 2]) -> Option<String> {
        reply["tool_calls"] = Prober::calls(values, sample.count).into();
        sample.encoding.apply(std::slice::from_mut(&mut reply));
        self.prober.turn(&reply, &Prober::tools(values))
    }

    /// The markup of a turn with calls whose values are strings, split at its texts.
    fn call_markup(&self, answer: &str, thought: &str, sample: CallSample) -> Option<Vec<Pattern>> {
        let turn =
            self.call_turn(self.prober.reply(answer, thought), sample, &[VALUE.into(), VALUE.into()])?;
        Some(with_holes(&turn).split_at_texts())
    }

    fn find_call_sample(&self) -> Option<CallSample> {
        // A template that prints an object as Python does expects JSON in a string.
        let python_object = Pattern::new("{'⟨key⟩': '");
        for count in [2, 1] {
            for encoding in CallEncoding::all() {
                let sample = CallSample { encoding, count };
                if let Some(markup) = self.call_markup("", "", sample)
                    && markup.len() == 2 * count + 1
                    && markup[0].has_hole(Hole::Name)
                    && markup[0].strip_suffix(&python_object).is_none()
                {
                    return Some(sample);
                }
            }
        }
        None
    }

    /// Takes off the start of a turn what the model does not write, as its prompt has it.
    fn generated(&self, turn: &Pattern) -> Pattern {
        // Some prompts open reasoning, which a turn that is over does not have.
        let shared = turn.common_prefix(&self.before_answer);
        turn.strip_prefix(&self.prompt).or_else(|| turn.strip_prefix(&shared)).unwrap_or_default()
    }

    /// What the model writes before an answer that has no reasoning.
    fn answer_lead(&self) -> Pattern {
        if let Some(lead) = self.before_answer.strip_prefix(&self.prompt) {
            return lead;
        }
        let lead = self.past_prompt(&self.before_answer);
        if lead.has_tag() { lead } else { Pattern::default() }
    }

    /// What is left of a turn from where it departs from the prompt.
    fn past_prompt(&self, turn: &Pattern) -> Pattern {
        let shared = turn.common_prefix(&self.prompt);
        turn.strip_prefix(&self.prompt).or_else(|| turn.strip_prefix(&shared)).unwrap_or_default()
    }

    fn reasoning(&self, call_sample: Option<CallSample>) -> Option<Enclosure> {
        let with_answer = self.prober.turn(&self.prober.reply(ANSWER, THOUGHT), &Value::Null);
        let with_answer = with_answer.map(|turn| with_holes(&turn).split_at_texts());
        let with_answer = with_answer.filter(|markup| markup.len() == 3);
        let with_calls = call_sample.and_then(|sample| {
            self.call_markup("", THOUGHT, sample).filter(|markup| markup.len() == 2 * sample.count + 2)
        });
        // What follows the reasoning is its own end and then the start of the next part.
        let close = match (&with_answer, &with_calls) {
            (Some(answer), calls) => {
                let lead = self.answer_lead();
                let without_lead = answer[1].strip_suffix(&lead).filter(|close| close.has_tag());
                match (without_lead, calls) {
                    (Some(close), _) if !lead.is_blank() => close,
                    (_, Some(calls)) => answer[1].common_prefix(&calls[1]),
                    (_, None) => answer[1].clone(),
                }
            }
            (None, Some(calls)) => Pattern::from_parts(&[calls[1].words().next()?.clone()]),
            (None, None) => return None,
        };
        let before = &with_answer.or(with_calls)?[0];
        let open = self.reasoning_open(before, &close)?;
        close.has_tag().then(|| Enclosure::new(&open, &close))
    }

    fn reasoning_open(&self, before_reasoning: &Pattern, close: &Pattern) -> Option<Pattern> {
        let written_by_model = self.past_prompt(before_reasoning);
        if !written_by_model.is_blank() {
            return Some(written_by_model);
        }
        let only_in_prompt = self.prompt.strip_prefix(before_reasoning).unwrap_or_default();
        if !only_in_prompt.is_blank() && only_in_prompt.after(close).is_none() {
            return Some(only_in_prompt);
        }
        // The prompt opens the reasoning. Its shortest ending counts that does not also stand before an answer.
        let before_reasoning = before_reasoning.trimmed();
        let parts = before_reasoning.parts();
        let mut endings = (0..parts.len()).rev().map(|start| Pattern::from_parts(&parts[start..]));
        endings.find(|ending| self.before_answer.strip_suffix(ending).is_none())
    }

    fn add_answer_markup(&self, syntax: &mut ReplySyntax) {
        let open = after_empty_reasoning(&self.answer_lead(), syntax);
        if !syntax.reasoning.iter().any(|reasoning| open.after(&reasoning.open).is_some()) {
            add_alternative(&mut syntax.answer_opens, open);
        }
        // Without an end token after it, markup may as well belong to the next turn.
        if let Some(close) = self.before_end(&self.after_answer.to_string())
            && let close = Pattern::new(close)
            && close.words().next().is_some_and(Part::is_tag)
        {
            add_alternative(&mut syntax.answer_closes, close);
        }
        // Where reasoning is a message of its own, what ends it also ends an answer that another message follows.
        if let Some(reasoning) = syntax.reasoning.first()
            && reasoning.close.words().count() > 1
            && !syntax.answer_opens.is_empty()
        {
            add_alternative(&mut syntax.answer_closes, reasoning.close.clone());
        }
    }

    /// The text before the first end, if there is one.
    fn before_end<'t>(&self, text: &'t str) -> Option<&'t str> {
        let end = self.ends.iter().filter_map(|end| text.find(end.as_str())).min()?;
        Some(&text[..end])
    }

    /// The reply that a model would generate for a turn of calls.
    fn call_reply(&self, sample: CallSample, values: &[Value; 2], syntax: &ReplySyntax) -> Option<String> {
        let turn = self.call_turn(self.prober.reply("", ""), sample, values)?;
        let reply = after_empty_reasoning(&self.generated(&Pattern::new(&turn)), syntax).to_string();
        Some(self.before_end(&reply).unwrap_or(&reply).trim_end().to_owned())
    }

    /// Adds the syntax of calls if the template's own calls can be read back with it, and returns those.
    fn add_calls(&self, sample: CallSample, syntax: &mut ReplySyntax) -> Option<SampleCalls> {
        let with_strings = self.call_reply(sample, &[VALUE.into(), VALUE.into()], syntax)?;
        let with_numbers = self.call_reply(sample, &[NUMBER.into(), NUMBER.into()], syntax)?;
        let mut calls = CallSyntax::from_samples(&with_holes(&with_strings), &with_holes(&with_numbers))?;

        let close = syntax.reasoning.first().map(|reasoning| &reasoning.close);
        for (answer, thought) in [(ANSWER, ""), ("", THOUGHT)] {
            let Some(markup) = self.call_markup(answer, thought, sample) else { continue };
            if markup.len() != 2 * sample.count + 2 || self.before_end(&markup[1].to_string()).is_some() {
                continue;
            }
            if thought.is_empty() {
                calls.add_opener_from(&markup[1]);
            }
            if let Some(opener) = close.and_then(|close| markup[1].strip_prefix(close)) {
                calls.add_opener_from(&opener);
            }
        }

        let awkward =
            SampleCalls::new(self.call_reply(sample, &SampleCalls::arguments(), syntax)?, sample.count);
        let mut trial = ReplySyntax { calls: Some(calls.clone()), ..syntax.clone() };
        trial.add_habits(&self.prober.template.tools_source);
        let shape = ReplyShape { tools: awkward.tools.clone(), ..ReplyShape::after_prompt(trial.into(), "") };
        if !awkward.are_in(&ReplyParser::new(shape, false).parse_whole(&awkward.text)) {
            return None;
        }
        syntax.calls = Some(calls);
        Some(awkward)
    }
}

/// Some templates write an empty block of reasoning, or only its end, where a turn has none.
fn after_empty_reasoning(markup: &Pattern, syntax: &ReplySyntax) -> Pattern {
    for Enclosure { open, close } in &syntax.reasoning {
        let inside = markup.strip_prefix(open).unwrap_or_else(|| markup.clone());
        if let Some(rest) = inside.strip_prefix(close) {
            return rest;
        }
    }
    markup.clone()
}

/// Puts holes in place of the words of a sample turn.
fn with_holes(turn: &str) -> Pattern {
    let number = NUMBER.to_string();
    let texts = [THOUGHT, ANSWER, VALUE, &number];
    let mut markup = turn.to_owned();
    for (words, hole) in
        [(&texts[..], Hole::Text), (&NAMES, Hole::Name), (&KEYS, Hole::Key), (&IDS, Hole::Id)]
    {
        for word in words {
            markup = markup.replace(word, hole.placeholder());
        }
    }
    let mut pattern = Pattern::new(&markup);
    if pattern.has_hole(Hole::Name) {
        for index in ["0", "1", "2"] {
            pattern = pattern.with_replaced(&Part::Word(index.into()), &Part::Hole(Hole::Index));
        }
    }
    pattern
}
