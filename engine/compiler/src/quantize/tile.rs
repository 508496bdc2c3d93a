//! Finds the scales with the least squared error, for sixteen groups at once: a group to a lane.

use super::grid::{Even, Grid};
use super::lanes::{LANES, Lanes, SHIFT, ZERO, splat};

/// A weight is `scale * level + offset`.
#[derive(Clone, Copy)]
pub struct Fit {
    pub scale: Lanes,
    pub offset: Lanes,
}

impl Fit {
    #[inline(always)]
    pub fn scaled(scale: Lanes) -> Self {
        Self { scale, offset: ZERO }
    }
}

/// The best of the fits offered so far, lane by lane.
pub struct Best {
    pub fit: Fit,
    error: Lanes,
}

impl Best {
    #[inline(always)]
    pub fn new() -> Self {
        Self { fit: Fit::scaled(ZERO), error: splat(f32::INFINITY) }
    }

    #[inline(always)]
    pub fn offer(&mut self, fit: Fit, error: Lanes) {
        self.fit.scale = self.error.above(error, fit.scale, self.fit.scale);
        self.fit.offset = self.error.above(error, fit.offset, self.fit.offset);
        self.error = error.min(self.error);
    }
}

/// Sixteen groups of `N` weights, transposed.
pub struct Tile<const N: usize>([Lanes; N]);

impl<const N: usize> Tile<N> {
    /// Groups beyond the end of `weights` are zeros.
    #[inline(always)]
    pub fn new(weights: &[f32]) -> Self {
        let mut tile = [ZERO; N];
        for (lane, group) in weights.as_chunks::<N>().0.iter().take(LANES).enumerate() {
            for i in 0..N {
                tile[i].0[lane] = group[i];
            }
        }
        Self(tile)
    }

    /// The least weight, or zero if that is less, and the greatest weight.
    #[inline(always)]
    fn range(&self) -> (Lanes, Lanes) {
        let (mut low, mut high) = (ZERO, self.0[0]);
        for &x in &self.0 {
            (low, high) = (low.min(x), high.max(x));
        }
        (low, high)
    }

    /// Tries putting the largest weight on each of `reaches`, and refits the scale to the levels
    /// that result. Scales may be negative, which lets either sign use a grid's longer side.
    #[inline(always)]
    pub fn symmetric(&self, grid: impl Grid, reaches: &[f32]) -> Lanes {
        let (low, high) = self.range();
        let inverse_peak = high.above(ZERO - low, high, low).inverse();
        let mut best = Best::new();
        for &reach in reaches {
            let inverse = inverse_peak * splat(reach);
            let (mut xl, mut ll) = (ZERO, ZERO);
            for &x in &self.0 {
                let level = grid.nearest(x * inverse);
                (xl, ll) = (x.mul_add(level, xl), level.mul_add(level, ll));
            }
            let scale = xl * ll.inverse();
            // The squared error, less the sum of x² that all candidates share.
            best.offer(Fit::scaled(scale), ZERO - scale * xl);
        }
        best.fit.scale
    }

    /// Levels from 0 to `top`, with an offset that is never positive, as K-quants store it.
    #[inline(always)]
    pub fn asymmetric(&self, top: f32) -> Fit {
        let (low, high) = self.range();
        let mut sum = ZERO;
        for &x in &self.0 {
            sum = sum + x;
        }
        let mut best = Best::new();
        for slack in [-1.0, -0.6, -0.2, 0.2, 0.6, 1.0] {
            let scale = (high - low) * splat(1.0 / (top + slack));
            // The slack goes to the upper end, to both, or to the lower end.
            for share in [0.0, 0.5, 1.0] {
                let offset = scale.mul_add(splat(slack * share), low);
                self.refit(Fit { scale, offset }, top, sum, &mut best);
            }
        }
        for _ in 0..2 {
            self.refit(best.fit, top, sum, &mut best);
        }
        best.fit
    }

    /// Offers the least-squares line through the levels that `start` gives.
    #[inline(always)]
    fn refit(&self, start: Fit, top: f32, sum: Lanes, best: &mut Best) {
        let inverse = start.scale.inverse();
        let shift = ZERO - start.offset * inverse;
        let (mut l, mut ll, mut xl) = (ZERO, ZERO, ZERO);
        for &x in &self.0 {
            let level = Even(0.0, top).nearest(x.mul_add(inverse, shift));
            (l, ll, xl) = (l + level, level.mul_add(level, ll), x.mul_add(level, xl));
        }
        let count = splat(N as f32);
        let scale = (count * xl - l * sum) * (count * ll - l * l).inverse();
        let offset = (sum - scale * l) / count;
        let fit = Fit { scale: offset.above(ZERO, xl * ll.inverse(), scale), offset: offset.min(ZERO) };
        best.offer(fit, ZERO - fit.scale * xl - fit.offset * sum);
    }

    #[inline(always)]
    pub fn error(&self, grid: impl Grid, fit: Fit) -> Lanes {
        let inverse = fit.scale.inverse();
        let mut error = ZERO;
        for &x in &self.0 {
            let x = x - fit.offset;
            let miss = grid.nearest(x * inverse) * fit.scale - x;
            error = miss.mul_add(miss, error);
        }
        error
    }

    /// Each group's levels, in the weights' own order.
    #[inline(always)]
    pub fn levels(&self, grid: impl Grid, fit: Fit) -> [[i8; N]; LANES] {
        let inverse = fit.scale.inverse();
        let mut levels = [[0; N]; LANES];
        for (i, &x) in self.0.iter().enumerate() {
            // The addition leaves the whole number in the float's lowest bits.
            let bits = grid.nearest((x - fit.offset) * inverse) + splat(SHIFT);
            for (group, bits) in levels.iter_mut().zip(bits.0) {
                group[i] = bits.to_bits() as i8;
            }
        }
        levels
    }
}
