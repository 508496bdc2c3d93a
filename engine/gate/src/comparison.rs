//! Two distributions over the next token, side by side.

use rayon::prelude::*;

#[derive(Debug, Clone, Copy)]
pub struct Position {
    pub kl: f64,
    pub same_best: bool,
    /// The negative log-probability of the text's next token: by the reference, then by the engine.
    pub losses: Option<(f64, f64)>,
    pub reference_finite: bool,
    pub engine_finite: bool,
}

/// `reference` and `engine` hold a row of logits for each of `ids`.
pub fn positions(reference: &[f32], engine: &[f32], ids: &[u32]) -> Vec<Position> {
    let width = reference.len() / ids.len();
    let rows = reference.par_chunks(width).zip(engine.par_chunks(width)).enumerate();
    rows.map(|(index, (reference, engine))| position(reference, engine, ids.get(index + 1))).collect()
}

fn position(reference: &[f32], engine: &[f32], next: Option<&u32>) -> Position {
    let (reference_best, engine_best) = (best(reference), best(engine));
    let (reference_peak, engine_peak) = (reference[reference_best], engine[engine_best]);
    let (mut reference_sum, mut engine_sum, mut weighted_gap) = (0.0, 0.0, 0.0);
    for (r, e) in reference.iter().zip(engine) {
        let (r, e) = (r - reference_peak, e - engine_peak);
        let weight = f64::from(r.exp());
        reference_sum += weight;
        engine_sum += f64::from(e.exp());
        weighted_gap += weight * f64::from(r - e);
    }
    let loss =
        |logits: &[f32], peak: f32, sum: f64, id: &u32| sum.ln() - f64::from(logits[*id as usize] - peak);
    Position {
        kl: weighted_gap / reference_sum + (engine_sum / reference_sum).ln(),
        same_best: reference_best == engine_best,
        losses: next.map(|id| {
            (loss(reference, reference_peak, reference_sum, id), loss(engine, engine_peak, engine_sum, id))
        }),
        reference_finite: reference.iter().all(|logit| logit.is_finite()),
        engine_finite: engine.iter().all(|logit| logit.is_finite()),
    }
}

/// The negative log-probability of one token.
pub fn loss(logits: &[f32], id: u32) -> f64 {
    let peak = logits[best(logits)];
    logits.iter().map(|logit| f64::from((logit - peak).exp())).sum::<f64>().ln()
        - f64::from(logits[id as usize] - peak)
}

fn best(logits: &[f32]) -> usize {
    let first = (0, f32::NEG_INFINITY);
    logits.iter().copied().enumerate().fold(first, |best, next| if next.1 > best.1 { next } else { best }).0
}

pub fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / count
}

/// Rounding can push the KL of equal distributions a hair below zero. NaN stays NaN.
pub fn mean_kl(positions: &[Position]) -> f64 {
    mean(positions.iter().map(|position| position.kl)).abs()
}

pub fn kl_p99(positions: &[Position]) -> f64 {
    let mut all: Vec<f64> = positions.iter().map(|position| position.kl.abs()).collect();
    all.sort_by(f64::total_cmp);
    all[(all.len() * 99).div_ceil(100) - 1]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_figures_follow_their_definitions() {
        let reference = [0.5f32, 0.25, 0.25].map(|p| p.ln() + 3.0);
        let engine = [0.1f32, 0.8, 0.1].map(|p| p.ln() - 7.0);
        let found = position(&reference, &engine, Some(&1));
        let kl = 0.5 * 5f64.ln() + 0.25 * (0.25f64 / 0.8).ln() + 0.25 * 2.5f64.ln();
        let (reference_loss, engine_loss) = found.losses.unwrap();
        assert!((found.kl - kl).abs() < 1e-6 && !found.same_best);
        assert!((reference_loss - 4f64.ln()).abs() < 1e-6 && (engine_loss - 1.25f64.ln()).abs() < 1e-6);

        let ramp: Vec<Position> = (1..=200).map(|kl| Position { kl: kl.into(), ..found }).collect();
        assert_eq!((mean_kl(&ramp), kl_p99(&ramp)), (100.5, 198.0));
    }
}
