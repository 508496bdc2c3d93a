//! Sixteen floats that move together. The compiler maps them onto whichever vector
//! instructions the caller was dispatched for, with the same results on all.

use std::array::from_fn;
use std::ops::{Add, Div, Mul, Sub};

use rayon::prelude::*;

/// 1.5 times 2^23: a sum with it has no room for a fraction.
pub const SHIFT: f32 = 12_582_912.0;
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
    /// `self * factor + addend`, rounded once.
    #[inline(always)]
    pub fn mul_add(mut self, factor: Self, addend: Self) -> Self {
        for i in 0..LANES {
            self.0[i] = self.0[i].mul_add(factor.0[i], addend.0[i]);
        }
        self
    }

    /// `yes` where `self > other`, and `no` elsewhere.
    #[inline(always)]
    pub fn above(mut self, other: Self, yes: Self, no: Self) -> Self {
        for i in 0..LANES {
            self.0[i] = if self.0[i] > other.0[i] { yes.0[i] } else { no.0[i] };
        }
        self
    }

    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        self.above(other, self, other)
    }

    #[inline(always)]
    pub fn min(self, other: Self) -> Self {
        other.above(self, self, other)
    }

    /// To the nearest whole number, for magnitudes below 2^22.
    #[inline(always)]
    pub fn round(self) -> Self {
        (self + splat(SHIFT)) - splat(SHIFT)
    }

    /// `1 / self`, but zero where that could overflow, so that empty groups stay finite.
    #[inline(always)]
    pub fn inverse(self) -> Self {
        self.abs().above(splat(1e-20), splat(1.0) / self, ZERO)
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        self.max(ZERO - self)
    }

    #[inline(always)]
    pub fn from_fn(lane: impl FnMut(usize) -> f32) -> Self {
        Self(from_fn(lane))
    }
}

macro_rules! operator {
    ($name:ident, $method:ident, $symbol:tt) => {
        impl $name for Lanes {
            type Output = Self;

            #[inline(always)]
            fn $method(mut self, other: Self) -> Self {
                for i in 0..LANES {
                    self.0[i] $symbol other.0[i];
                }
                self
            }
        }
    };
}

operator!(Add, add, +=);
operator!(Sub, sub, -=);
operator!(Mul, mul, *=);
operator!(Div, div, /=);

/// Runs `work` with the processor's best instructions, which reach only what is inlined into it.
///
/// The bound matters. A closure that could be called twice gets a wrapper that is not inlined, and runs six times slower.
pub fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}

/// Sixteen `rows` to a tile, a row to a lane, with their columns in this order.
pub fn tiles(rows: &[f32], order: &[usize]) -> Vec<Vec<Lanes>> {
    let gather = |rows: &[f32]| {
        let mut tile = vec![ZERO; order.len()];
        for (lane, row) in rows.chunks(order.len()).enumerate() {
            tile.iter_mut().zip(order).for_each(|(to, column)| to.0[lane] = row[*column]);
        }
        tile
    };
    rows.par_chunks(LANES * order.len()).map(gather).collect()
}

/// The reverse of [`tiles`], for one of them.
pub fn scatter(tile: &[Lanes], order: &[usize], rows: &mut [f32]) {
    for (lane, row) in rows.chunks_mut(order.len()).enumerate() {
        tile.iter().zip(order).for_each(|(from, column)| row[*column] = from.0[lane]);
    }
}
