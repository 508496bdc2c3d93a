//! Beam search, as `transformers` does it.

use enginery_model::Problem;

use super::choice::no_token;
use super::{Choice, Rules, Sampler, scored};
use crate::{EarlyStopping, Part, Scored};

#[derive(Clone)]
struct Beam {
    score: f32,
    choice: Choice,
    parts: Vec<Part>,
}

struct Offer {
    key: f32,
    score: f32,
    parent: usize,
    token: u32,
    scored: Option<Scored>,
}

pub struct Beams {
    sampler: Sampler,
    running: Vec<Beam>,
    /// The best first, by scores with the length penalty.
    finished: Vec<Beam>,
    offers: Vec<Offer>,
    heard: usize,
}

impl Beams {
    pub fn new(rules: &Rules) -> Self {
        Self {
            sampler: Sampler::new(&rules.request.settings, 0),
            running: vec![Beam { score: 0.0, choice: Choice::new(rules), parts: Vec::new() }],
            finished: Vec::new(),
            offers: Vec::new(),
            heard: 0,
        }
    }

    /// Takes the logits after one running beam. After the last one's, gives each new beam's parent and token;
    /// there are none once the search is over.
    pub fn hear(
        &mut self,
        rules: &Rules,
        parent: usize,
        logits: &[f32],
    ) -> Result<Option<Vec<(usize, u32)>>, Problem> {
        // Enough to go on with, even if every beam's best tokens end it.
        let fewest = 1 + rules.end_tokens.len().max(1);
        let count = fewest * rules.request.settings.beams();
        let beam = &mut self.running[parent];
        let first = rules.request.logprobs.map(|others| scored(logits, 0, others)).transpose()?;
        for (key, (score, token)) in self.sampler.offer(&beam.choice.scores(rules, logits)?, count, fewest) {
            let lead = logits[token as usize] - logits[0];
            let scored = first.clone().map(|first| Scored { token, logprob: first.logprob + lead, ..first });
            self.offers.push(Offer {
                key: beam.score + key,
                score: beam.score + score,
                parent,
                token,
                scored,
            });
        }
        self.heard += 1;
        (self.heard == self.running.len()).then(|| self.advance(rules, count)).transpose()
    }

    fn advance(&mut self, rules: &Rules, count: usize) -> Result<Vec<(usize, u32)>, Problem> {
        let width = rules.request.settings.beams();
        let mut offers = std::mem::take(&mut self.offers);
        offers.sort_by(|a, b| b.key.total_cmp(&a.key));
        offers.truncate(count);
        offers.sort_by(|a, b| b.score.total_cmp(&a.score));
        let (mut running, mut steps) = (Vec::new(), Vec::new());
        for (rank, Offer { score, parent, token, scored, .. }) in offers.into_iter().enumerate() {
            if running.len() == width {
                break;
            }
            let mut beam = Beam { score, ..self.running[parent].clone() };
            let part = beam.choice.add(rules, token, scored)?;
            let ends = part.finish.is_some();
            beam.parts.push(part);
            if !ends {
                running.push(beam);
                steps.push((parent, token));
            } else if rank < width {
                self.finished.push(Beam { score: penalized(rules, score, beam.parts.len()), ..beam });
            }
        }
        self.finished.sort_by(|a, b| b.score.total_cmp(&a.score));
        self.finished.truncate(width);
        (self.running, self.heard) = (running, 0);
        if self.running.is_empty() && self.finished.is_empty() {
            return Err(no_token());
        }
        Ok(if self.may_improve(rules) { steps } else { Vec::new() })
    }

    fn may_improve(&self, rules: &Rules) -> bool {
        let settings = &rules.request.settings;
        let Some((best, worst)) = self.running.first().zip(self.finished.get(settings.beams() - 1)) else {
            return true;
        };
        let length = match settings.early_stopping {
            Some(EarlyStopping::Early(true)) => return false,
            Some(EarlyStopping::Never) if settings.length_penalty.is_none_or(|power| power > 0.0) => {
                rules.max_new_tokens
            }
            _ => best.parts.len(),
        };
        penalized(rules, best.score, length) > worst.score
    }

    /// The best replies, one after the other. They repeat if a grammar allows too few.
    pub fn replies(&self, count: usize) -> impl Iterator<Item = Part> {
        let best = self.finished.iter().cycle().take(count).enumerate();
        best.flat_map(|(choice, beam)| beam.parts.iter().map(move |part| Part { choice, ..part.clone() }))
    }
}

fn penalized(rules: &Rules, score: f32, length: usize) -> f32 {
    score / (length as f32).powf(rules.request.settings.length_penalty.unwrap_or(1.0))
}
