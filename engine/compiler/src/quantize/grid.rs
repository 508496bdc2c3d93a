//! The values that a weight may take, in units of its group's scale.

use enginery_reference::Numbers;

use super::lanes::{Lanes, splat};

pub trait Grid: Copy {
    fn nearest(self, x: Lanes) -> Lanes;
}

/// The whole numbers from the first to the second.
#[derive(Clone, Copy)]
pub struct Even(pub f32, pub f32);

impl Grid for Even {
    #[inline(always)]
    fn nearest(self, x: Lanes) -> Lanes {
        x.max(splat(self.0)).min(splat(self.1)).round()
    }
}

/// The sixteen values of `iq4_nl`, which crowd around zero.
#[derive(Clone, Copy)]
pub struct NonLinear;

impl NonLinear {
    const VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

    /// The four bits that stand for one of the grid's values.
    #[inline(always)]
    pub fn code(value: i8) -> u8 {
        Self::VALUES.iter().filter(|other| **other < value).count() as u8
    }
}

impl Grid for NonLinear {
    #[inline(always)]
    fn nearest(self, x: Lanes) -> Lanes {
        let mut nearest = splat(Self::VALUES[0].into());
        for i in 1..16 {
            let (below, value) = (f32::from(Self::VALUES[i - 1]), f32::from(Self::VALUES[i]));
            nearest = x.above(splat((below + value) / 2.0), splat(value), nearest);
        }
        nearest
    }
}

/// Any of the grids, chosen at run time.
#[derive(Clone, Copy)]
pub enum Any {
    Even(Even),
    NonLinear,
    Fp8,
}

impl Grid for Any {
    #[inline(always)]
    fn nearest(self, x: Lanes) -> Lanes {
        match self {
            Self::Even(grid) => grid.nearest(x),
            Self::NonLinear => NonLinear.nearest(x),
            Self::Fp8 => Lanes(x.0.map(|x| Numbers::Fp8.nearest(x))),
        }
    }
}
