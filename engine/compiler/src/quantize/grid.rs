//! Grids: the levels that a weight may take, in units of its group's scale.

use enginery_reference::NumberType;

use super::lanes::{Lanes, splat};

pub trait Grid: Copy {
    /// Rounds each lane to the nearest level.
    fn nearest(self, x: Lanes) -> Lanes;
}

/// The integers from `lowest` to `highest`, both included.
#[derive(Clone, Copy)]
pub struct IntegerGrid {
    pub lowest: f32,
    pub highest: f32,
}

impl Grid for IntegerGrid {
    #[inline(always)]
    fn nearest(self, x: Lanes) -> Lanes {
        x.max(splat(self.lowest)).min(splat(self.highest)).round()
    }
}

/// The sixteen levels of `iq4_nl` and `iq4_xs`, which are denser around zero.
#[derive(Clone, Copy)]
pub struct NonLinearGrid;

impl NonLinearGrid {
    const LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

    /// The four bits that stand for a level, which are its index.
    #[inline(always)]
    pub fn code(level: i8) -> u8 {
        Self::LEVELS.iter().filter(|lower| **lower < level).count() as u8
    }
}

impl Grid for NonLinearGrid {
    #[inline(always)]
    fn nearest(self, x: Lanes) -> Lanes {
        nearest_listed(&Self::LEVELS, x)
    }
}

/// Twice the four-bit floats (E2M1), which makes them integers.
const FP4_LEVELS: [i8; 15] = [-12, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8, 12];

/// `levels` must be in ascending order.
#[inline(always)]
fn nearest_listed<const N: usize>(levels: &[i8; N], x: Lanes) -> Lanes {
    let mut nearest = splat(levels[0].into());
    for i in 1..N {
        let level = f32::from(levels[i]);
        let midpoint = (f32::from(levels[i - 1]) + level) / 2.0;
        nearest = x.if_greater(splat(midpoint), splat(level), nearest);
    }
    nearest
}

/// A grid that is chosen at run time.
#[derive(Clone, Copy)]
pub enum AnyGrid {
    Integers(IntegerGrid),
    NonLinear,
    Fp4,
    Fp8,
}

impl Grid for AnyGrid {
    #[inline(always)]
    fn nearest(self, x: Lanes) -> Lanes {
        match self {
            Self::Integers(grid) => grid.nearest(x),
            Self::NonLinear => NonLinearGrid.nearest(x),
            Self::Fp4 => nearest_listed(&FP4_LEVELS, x),
            Self::Fp8 => Lanes(x.0.map(|x| NumberType::Fp8.nearest(x))),
        }
    }
}
