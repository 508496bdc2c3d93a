//! A vector of sixteen floats. The Rust compiler maps it onto whichever vector instructions the caller was dispatched
//! for, with the same results on all.

use std::array::from_fn;
use std::ops::{Add, Div, Mul, Sub};

use rayon::prelude::*;

/// 1.5 times 2^23. A sum with this number has no bits left for a fraction, so the addition rounds to an integer.
pub const ROUNDING_BIAS: f32 = 12_582_912.0;
pub const LANES: usize = 16;

#[derive(Debug, Clone, Copy)]
#[repr(align(64))]
pub struct Lanes(pub [f32; LANES]);

pub const ZERO: Lanes = Lanes([0.0; LANES]);

#[inline(always)]
pub fn splat(value: f32) -> Lanes {
    Lanes([value; LANES])
}

impl Lanes {
    #[inline(always)]
    pub fn from_fn(lane_value: impl FnMut(usize) -> f32) -> Self {
        Self(from_fn(lane_value))
    }

    /// Computes `self * factor + addend` with a single rounding.
    #[inline(always)]
    pub fn mul_add(mut self, factor: Self, addend: Self) -> Self {
        for i in 0..LANES {
            self.0[i] = self.0[i].mul_add(factor.0[i], addend.0[i]);
        }
        self
    }

    /// Takes `then` in the lanes where `self > threshold`, and `otherwise` in the rest.
    #[inline(always)]
    pub fn if_greater(mut self, threshold: Self, then: Self, otherwise: Self) -> Self {
        for i in 0..LANES {
            self.0[i] = if self.0[i] > threshold.0[i] { then.0[i] } else { otherwise.0[i] };
        }
        self
    }

    #[inline(always)]
    pub fn max(self, rhs: Self) -> Self {
        self.if_greater(rhs, self, rhs)
    }

    #[inline(always)]
    pub fn min(self, rhs: Self) -> Self {
        rhs.if_greater(self, self, rhs)
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        self.max(ZERO - self)
    }

    /// Rounds to the nearest integer. The magnitudes must be below 2^22.
    #[inline(always)]
    pub fn round(self) -> Self {
        (self + splat(ROUNDING_BIAS)) - splat(ROUNDING_BIAS)
    }

    /// Computes `1 / self`, but gives zero where that could overflow, so that groups of zeros stay finite.
    #[inline(always)]
    pub fn inverse(self) -> Self {
        self.abs().if_greater(splat(1e-20), splat(1.0) / self, ZERO)
    }
}

macro_rules! lanewise_operator {
    ($name:ident, $method:ident, $symbol:tt) => {
        impl $name for Lanes {
            type Output = Self;

            #[inline(always)]
            fn $method(mut self, rhs: Self) -> Self {
                for i in 0..LANES {
                    self.0[i] $symbol rhs.0[i];
                }
                self
            }
        }
    };
}

lanewise_operator!(Add, add, +=);
lanewise_operator!(Sub, sub, -=);
lanewise_operator!(Mul, mul, *=);
lanewise_operator!(Div, div, /=);

/// Runs `work` with the processor's best vector instructions. Only code that is inlined into `work` gets them.
///
/// The `FnOnce` bound matters: a closure that could be called twice gets a wrapper that is not inlined, and runs six
/// times slower.
pub fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}

/// Transposes `rows` into tiles of sixteen rows. A tile has one vector for each column, in `column_order`, and each
/// row takes one lane.
pub fn gather_tiles(rows: &[f32], column_order: &[usize]) -> Vec<Vec<Lanes>> {
    let columns = column_order.len();
    let gather_tile = |rows: &[f32]| {
        let mut tile = vec![ZERO; columns];
        for (lane, row) in rows.chunks(columns).enumerate() {
            for (vector, column) in tile.iter_mut().zip(column_order) {
                vector.0[lane] = row[*column];
            }
        }
        tile
    };
    rows.par_chunks(LANES * columns).map(gather_tile).collect()
}

/// Writes one tile of [`gather_tiles`] back into its rows.
pub fn scatter_tile(tile: &[Lanes], column_order: &[usize], rows: &mut [f32]) {
    for (lane, row) in rows.chunks_mut(column_order.len()).enumerate() {
        for (vector, column) in tile.iter().zip(column_order) {
            row[*column] = vector.0[lane];
        }
    }
}
