//! Finds the scales with the least squared error for sixteen groups at once, with one group in each lane.

use std::array::from_fn;

use super::grid::{Grid, IntegerGrid};
use super::lanes::{LANES, Lanes, ROUNDING_BIAS, ZERO, splat};

/// The scale and the offset of a group: `weight = scale * level + offset`.
#[derive(Clone, Copy)]
pub struct Fit {
    pub scale: Lanes,
    pub offset: Lanes,
}

impl Fit {
    #[inline(always)]
    pub fn without_offset(scale: Lanes) -> Self {
        Self { scale, offset: ZERO }
    }

    /// The offset that keeps the middle of a grid from 0 to `highest` in place when the scale changes.
    #[inline(always)]
    pub fn recentred_offset(self, new_scale: Lanes, highest: f32) -> Lanes {
        (self.scale - new_scale).mul_add(splat(highest / 2.0), self.offset)
    }
}

/// The lowest and the highest weight of a group.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub low: Lanes,
    pub high: Lanes,
}

impl Bounds {
    #[inline(always)]
    pub fn enclosing(weights: &[Lanes]) -> Self {
        Self { low: weights[0], high: weights[0] }.widened_to(weights)
    }

    #[inline(always)]
    fn widened_to(mut self, weights: &[Lanes]) -> Self {
        for &x in weights {
            self.low = self.low.min(x);
            self.high = self.high.max(x);
        }
        self
    }

    /// The bound of larger magnitude, with its sign.
    #[inline(always)]
    pub fn signed_peak(self) -> Lanes {
        self.high.if_greater(ZERO - self.low, self.high, self.low)
    }
}

/// The fit with the least error so far, lane by lane.
pub struct BestFit {
    pub fit: Fit,
    error: Lanes,
}

impl BestFit {
    #[inline(always)]
    pub fn new() -> Self {
        Self { fit: Fit::without_offset(ZERO), error: splat(f32::INFINITY) }
    }

    #[inline(always)]
    pub fn consider(&mut self, fit: Fit, error: Lanes) {
        self.fit.scale = self.error.if_greater(error, fit.scale, self.fit.scale);
        self.fit.offset = self.error.if_greater(error, fit.offset, self.fit.offset);
        self.error = error.min(self.error);
    }
}

/// Candidates for [`Tile::best_symmetric_scale`] on a grid from `-half` to `half - 1`: thirteen around its lower end,
/// and five around its upper end.
#[inline(always)]
pub fn peak_levels_for(half: f32) -> [f32; 18] {
    from_fn(|i| if i < 13 { -half - 1.0 + 0.2 * i as f32 } else { half - 1.4 + 0.3 * (i - 13) as f32 })
}

/// Sixteen groups of `N` weights, transposed.
pub struct Tile<const N: usize>([Lanes; N]);

impl<const N: usize> Tile<N> {
    /// If `weights` has fewer than sixteen groups, the rest are zeros.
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

    /// The bounds of each group, with a lower bound of at most zero.
    #[inline(always)]
    fn bounds(&self) -> Bounds {
        Bounds { low: ZERO, high: self.0[0] }.widened_to(&self.0)
    }

    /// Puts the largest weight on each of `peak_levels` in turn, refits the scale to the levels that result, and
    /// returns the best. Scales may be negative, which lets weights of either sign use the grid's longer side.
    #[inline(always)]
    pub fn best_symmetric_scale(&self, grid: impl Grid, peak_levels: &[f32]) -> Lanes {
        let inverse_peak = self.bounds().signed_peak().inverse();
        let mut best = BestFit::new();
        for &peak_level in peak_levels {
            let inverse_scale = inverse_peak * splat(peak_level);
            let mut product_sum = ZERO;
            let mut level_squares = ZERO;
            for &x in &self.0 {
                let level = grid.nearest(x * inverse_scale);
                product_sum = x.mul_add(level, product_sum);
                level_squares = level.mul_add(level, level_squares);
            }
            let scale = product_sum * level_squares.inverse();
            // This is the squared error minus the sum of x², which all candidates share.
            best.consider(Fit::without_offset(scale), ZERO - scale * product_sum);
        }
        best.fit.scale
    }

    /// Finds the best fit for levels from 0 to `highest`. The offset is never positive, as K-quants cannot store that.
    #[inline(always)]
    pub fn best_asymmetric_fit(&self, highest: f32) -> Fit {
        let Bounds { low, high } = self.bounds();
        let mut weight_sum = ZERO;
        for &x in &self.0 {
            weight_sum = weight_sum + x;
        }
        let mut best = BestFit::new();
        for clipped_levels in [-1.0, -0.6, -0.2, 0.2, 0.6, 1.0] {
            let scale = (high - low) * splat(1.0 / (highest + clipped_levels));
            // The clipping falls on the upper end, on both ends, or on the lower end.
            for low_share in [0.0, 0.5, 1.0] {
                let offset = scale.mul_add(splat(clipped_levels * low_share), low);
                self.refit(Fit { scale, offset }, highest, weight_sum, &mut best);
            }
        }
        for _ in 0..2 {
            self.refit(best.fit, highest, weight_sum, &mut best);
        }
        best.fit
    }

    /// Has `best` consider the least-squares line through the levels that `start` gives.
    #[inline(always)]
    fn refit(&self, start: Fit, highest: f32, weight_sum: Lanes, best: &mut BestFit) {
        let grid = IntegerGrid { lowest: 0.0, highest };
        let inverse_scale = start.scale.inverse();
        let shift = ZERO - start.offset * inverse_scale;
        let mut level_sum = ZERO;
        let mut level_squares = ZERO;
        let mut product_sum = ZERO;
        for &x in &self.0 {
            let level = grid.nearest(x.mul_add(inverse_scale, shift));
            level_sum = level_sum + level;
            level_squares = level.mul_add(level, level_squares);
            product_sum = x.mul_add(level, product_sum);
        }
        let count = splat(N as f32);
        let covariance = count * product_sum - level_sum * weight_sum;
        let variance = count * level_squares - level_sum * level_sum;
        let scale = covariance * variance.inverse();
        let offset = (weight_sum - scale * level_sum) / count;
        // Where the offset came out positive, the line goes through the origin instead.
        let scale_through_origin = product_sum * level_squares.inverse();
        let fit =
            Fit { scale: offset.if_greater(ZERO, scale_through_origin, scale), offset: offset.min(ZERO) };
        best.consider(fit, ZERO - fit.scale * product_sum - fit.offset * weight_sum);
    }

    #[inline(always)]
    pub fn squared_error(&self, grid: impl Grid, fit: Fit) -> Lanes {
        let inverse_scale = fit.scale.inverse();
        let mut sum = ZERO;
        for &x in &self.0 {
            let x = x - fit.offset;
            let error = grid.nearest(x * inverse_scale) * fit.scale - x;
            sum = error.mul_add(error, sum);
        }
        sum
    }

    /// The levels of each group, transposed back into the order of the weights.
    #[inline(always)]
    pub fn levels(&self, grid: impl Grid, fit: Fit) -> [[i8; N]; LANES] {
        let inverse_scale = fit.scale.inverse();
        let mut levels = [[0; N]; LANES];
        for (i, &x) in self.0.iter().enumerate() {
            // The addition leaves the integer in the float's lowest bits.
            let biased = grid.nearest((x - fit.offset) * inverse_scale) + splat(ROUNDING_BIAS);
            for (group, biased) in levels.iter_mut().zip(biased.0) {
                group[i] = biased.to_bits() as i8;
            }
        }
        levels
    }
}
