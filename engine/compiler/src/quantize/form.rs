//! What a matrix may be rounded to: its grid, and the scales that its groups can have.

use enginery_reference::Numbers;
use half::f16;
use serde::{Deserialize, Serialize};

use super::grid::{Any, Even, Grid};
use super::k_blocks::step;
use super::lanes::{Lanes, ZERO, splat};
use super::tile::Fit;
use crate::Format;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Form {
    /// The type that is written. With `plain`, it is that form's holder, or `f32` to write an export's [`super::Codes`].
    pub format: Format,
    /// In place of the type's own blocks.
    pub plain: Option<Plain>,
}

/// Numbers with a positive scale, as runtimes other than ggml have them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plain {
    pub numbers: Numbers,
    pub span: Span,
    /// Otherwise each scale comes with a whole zero point.
    pub symmetric: bool,
}

/// The weights that share a scale.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Span {
    /// A power of two from 32 to 256. A row's last group may be shorter.
    Group(usize),
    Channel,
    Tensor,
    /// The matrices that read one input, which runtimes multiply as one.
    Fused,
}

impl From<Format> for Form {
    fn from(format: Format) -> Self {
        Self { format, plain: None }
    }
}

impl Plain {
    /// The ggml type whose blocks take these weights as they are.
    pub fn holder(self) -> Option<Format> {
        match (self.numbers, self.symmetric) {
            (Numbers::Int4, true) => Some(Format::Q4_0),
            (Numbers::Int4, false) => Some(Format::Q4_1),
            (Numbers::Int8, true) => Some(Format::Q8_0),
            _ => None,
        }
    }
}

/// A form, as the solver sees it.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub grid: Any,
    /// Columns with one scale, and columns whose scales are multiples of one step.
    pub group: usize,
    pub block: usize,
    /// The level on which plain rounding puts a group's largest weight; with offsets, its highest level.
    reach: f32,
    /// How much less and how much more than `reach` a search tries, as a share of it.
    search: (f32, f32),
    scales: Scales,
}

#[derive(Clone, Copy)]
enum Scales {
    /// Of either sign, so that the largest weight can use the grid's longer side.
    Signed,
    /// The same, from `-limit` to `limit - 1` steps.
    SignedMultiples(f32),
    Offset,
    /// Both from 0 to 63 steps. The offset is never positive.
    OffsetMultiples,
    Positive,
    ZeroPoint,
    /// For this largest weight of the whole matrix.
    Fixed(f32),
}

/// The lowest and the highest weight of a group.
pub(super) type Range = (Lanes, Lanes);

impl Form {
    /// Whether the weights are rounded to a grid.
    pub fn rounds(self) -> bool {
        self.plain.is_some() || self.format.bits() < 16
    }

    pub(super) fn codes(self) -> Option<Plain> {
        self.plain.filter(|_| self.format == Format::F32)
    }

    /// `None` for floats. `peak` gives the matrix's largest magnitude.
    pub(super) fn shape(self, columns: usize, peak: impl Fn() -> f32) -> Option<Shape> {
        let even = |low: f32, high: f32| Any::Even(Even(low, high));
        if let Some(Plain { numbers, span, symmetric }) = self.plain {
            let (grid, reach, scales, search) = match (numbers, symmetric) {
                (Numbers::Int4, true) => (even(-8.0, 7.0), 7.5, Scales::Positive, (0.07, 0.5)),
                (Numbers::Int4, false) => (even(0.0, 15.0), 15.0, Scales::ZeroPoint, (0.02, 0.4)),
                (Numbers::Int8, true) => (even(-127.0, 127.0), 127.0, Scales::Positive, (0.03, 0.05)),
                (Numbers::Int8, false) => (even(0.0, 255.0), 255.0, Scales::ZeroPoint, (0.02, 0.03)),
                (Numbers::Fp8, _) => (Any::Fp8, 448.0, Scales::Positive, (0.4, 0.03)),
            };
            let group = if let Span::Group(size) = span { size } else { columns };
            let scales =
                if matches!(span, Span::Tensor | Span::Fused) { Scales::Fixed(peak()) } else { scales };
            return Some(Shape { grid, group, block: group, reach, search, scales });
        }
        let (grid, group, reach, scales, search) = match self.format {
            Format::F32 | Format::F16 | Format::Bf16 => return None,
            Format::Q8_0 => (even(-127.0, 127.0), 32, -127.0, Scales::Signed, (0.04, 0.0)),
            Format::Q6K => (even(-32.0, 31.0), 16, -32.0, Scales::SignedMultiples(128.0), (0.12, 0.02)),
            Format::Q5K => (even(0.0, 31.0), 32, 31.0, Scales::OffsetMultiples, (0.05, 0.05)),
            Format::Q5_0 => (even(-16.0, 15.0), 32, -16.0, Scales::Signed, (0.09, 0.07)),
            Format::Q4K => (even(0.0, 15.0), 32, 15.0, Scales::OffsetMultiples, (0.06, 0.1)),
            Format::Q4_1 => (even(0.0, 15.0), 32, 15.0, Scales::Offset, (0.06, 0.1)),
            Format::Q4_0 => (even(-8.0, 7.0), 32, -8.0, Scales::Signed, (0.12, 0.16)),
            Format::Iq4Nl => (Any::NonLinear, 32, -127.0, Scales::Signed, (0.2, 0.12)),
            Format::Iq4Xs => (Any::NonLinear, 32, -127.0, Scales::SignedMultiples(32.0), (0.2, 0.12)),
            Format::Q3K => (even(-4.0, 3.0), 16, -4.0, Scales::SignedMultiples(32.0), (0.2, 0.25)),
        };
        Some(Shape { grid, group, block: self.format.block_weights(), reach, search, scales })
    }
}

impl Shape {
    /// The steps of a block whose groups have these ranges.
    #[inline(always)]
    pub fn steps(&self, ranges: &[Range]) -> Fit {
        let fits: Vec<Fit> = ranges.iter().map(|range| self.ideal(*range, 0.0, 0.5)).collect();
        let steps = |of: fn(&Fit) -> Lanes, reach: f32| {
            let values = |lane: usize| fits.iter().map(|fit| of(fit).0[lane]).collect::<Vec<_>>();
            Lanes::from_fn(|lane| step(&values(lane), reach).to_f32())
        };
        match self.scales {
            // Room above the largest scale, as a flat group does best on a wider grid.
            Scales::SignedMultiples(limit) => Fit::scaled(steps(|fit| fit.scale, -0.875 * limit)),
            _ => Fit { scale: steps(|fit| fit.scale, 63.0), offset: ZERO - steps(|fit| fit.offset, -63.0) },
        }
    }

    /// How many fits a search tries.
    pub fn tries(&self) -> usize {
        match self.scales {
            Scales::Fixed(_) => 1,
            _ if self.reach.abs() >= 127.0 && !matches!(self.grid, Any::NonLinear) => 8,
            Scales::Offset | Scales::OffsetMultiples => 24,
            _ => 20,
        }
    }

    /// A fit that the form can store. The first is that of plain rounding.
    #[inline(always)]
    pub fn fit(&self, index: usize, range: Range, steps: Fit) -> Fit {
        let (less, more) = self.search;
        let place = (index as f32 - 1.0) / (self.tries() as f32 - 2.0);
        let (stretch, share) = match (index, self.scales) {
            (0, _) => (0.0, 0.5),
            // A sequence that spreads evenly at any length.
            _ => (place * (less + more) - less, (0.618_034 * index as f32).fract()),
        };
        let mut ideal = self.ideal(range, stretch, share);
        // Some groups fit better with their largest weight on the grid's shorter side.
        if index % 4 == 2 && matches!(self.grid, Any::NonLinear) {
            ideal.scale = ideal.scale * splat(-127.0 / 113.0);
        }
        let half = |x: Lanes| Lanes(x.0.map(|x| f16::from_f32(x).to_f32()));
        let multiple = |x: Lanes, step: Lanes, low, high| Even(low, high).nearest(x * step.inverse()) * step;
        match self.scales {
            Scales::Positive | Scales::Fixed(_) if matches!(self.grid, Any::Fp8) => ideal,
            Scales::Signed | Scales::Positive | Scales::Fixed(_) => Fit::scaled(half(ideal.scale)),
            Scales::SignedMultiples(limit) => {
                Fit::scaled(multiple(ideal.scale, steps.scale, -limit, limit - 1.0))
            }
            Scales::Offset => Fit { scale: half(ideal.scale), offset: half(ideal.offset) },
            Scales::ZeroPoint => {
                let scale = half(ideal.scale);
                Fit { scale, offset: multiple(ideal.offset, scale, -self.reach, 0.0) }
            }
            Scales::OffsetMultiples => {
                let scale = multiple(ideal.scale, steps.scale, 0.0, 63.0);
                // A changed scale keeps the middle of the grid where it was.
                let centred = (ideal.scale - scale).mul_add(splat(self.reach / 2.0), ideal.offset);
                Fit { scale, offset: multiple(centred, steps.offset, 0.0, 63.0) }
            }
        }
    }

    /// `stretch` is how far the range reaches beyond the grid, and `share` the part of that at its lower end.
    #[inline(always)]
    fn ideal(&self, (low, high): Range, stretch: f32, share: f32) -> Fit {
        let per_level = splat(1.0 / (self.reach * (1.0 + stretch)));
        let (low, high) = match self.scales {
            Scales::Signed | Scales::SignedMultiples(_) => {
                return Fit::scaled(high.above(ZERO - low, high, low) * per_level);
            }
            Scales::Positive => return Fit::scaled(high.max(ZERO - low) * per_level),
            Scales::Fixed(peak) => return Fit::scaled(splat(peak) * per_level),
            Scales::Offset => (low, high),
            Scales::OffsetMultiples => (low.min(ZERO), high),
            Scales::ZeroPoint => (low.min(ZERO), high.max(ZERO)),
        };
        let scale = (high - low) * per_level;
        Fit { scale, offset: scale.mul_add(splat(self.reach * stretch * share), low) }
    }
}
