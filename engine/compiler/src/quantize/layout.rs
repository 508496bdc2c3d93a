//! What the solver needs to know of a target: its grid, its groups, and which scales it can store.

use enginery_reference::NumberType;
use half::f16;

use super::form::{Granularity, PlainQuant, QuantTarget};
use super::grid::{AnyGrid, Grid, IntegerGrid};
use super::k_quants::{MAX_MULTIPLE, covering_step};
use super::lanes::{Lanes, ZERO, splat};
use super::tile::{Bounds, Fit};
use crate::Format;

/// Multiples of this number, modulo one, spread evenly over 0..1 however many are taken.
const GOLDEN_RATIO_FRACTION: f32 = 0.618_034;
/// A block's largest scale uses only this share of the largest multiple that can be stored. The rest is headroom for
/// the search, because a group whose weights are of similar size does best with a larger scale.
const LARGEST_SCALE_SHARE: f32 = 0.875;

#[derive(Clone, Copy)]
pub struct Layout {
    pub grid: AnyGrid,
    /// The number of columns that share a scale.
    pub group_size: usize,
    /// The number of columns whose scales are multiples of one step.
    pub block_size: usize,
    /// The level on which plain rounding puts a group's largest weight. With offsets, it is the highest level.
    peak_level: f32,
    search: SearchRange,
    scales: ScaleKind,
}

/// How far below and above `peak_level` the search for a scale goes, as fractions of it.
#[derive(Clone, Copy)]
struct SearchRange {
    below: f32,
    above: f32,
}

/// The scales and offsets that a target can store.
#[derive(Clone, Copy)]
enum ScaleKind {
    /// An f16 of either sign, so that the largest weight can use the grid's longer side.
    Signed,
    /// From `-limit` to `limit - 1` times the block's step.
    SignedMultiples {
        limit: f32,
    },
    /// An f16 scale and an f16 offset.
    WithOffset,
    /// A scale and an offset, each from 0 to 63 times a step of the block. The offset is never positive.
    WithOffsetMultiples,
    Positive,
    /// A power of two that an f16 can hold.
    PowerOfTwo,
    /// A positive scale, and an offset that is a whole multiple of it.
    WithZeroPoint,
    /// One scale for the whole matrix, whose largest magnitude is `peak`.
    PerTensor {
        peak: f32,
    },
}

fn integers(lowest: f32, highest: f32) -> AnyGrid {
    AnyGrid::Integers(IntegerGrid { lowest, highest })
}

fn search(below: f32, above: f32) -> SearchRange {
    SearchRange { below, above }
}

impl Layout {
    /// Returns `None` for floats. `peak` gives the matrix's largest magnitude, and is called only if that is needed.
    pub fn new(form: QuantTarget, columns: usize, peak: impl Fn() -> f32) -> Option<Self> {
        match form.plain {
            Some(plain) => Some(Self::for_plain(plain, columns, peak)),
            None => Self::for_ggml(form.format),
        }
    }

    fn for_plain(plain: PlainQuant, columns: usize, peak: impl Fn() -> f32) -> Self {
        use ScaleKind::{PerTensor, Positive, WithZeroPoint};
        let (grid, peak_level, group_scales, search) = match (plain.numbers, plain.symmetric) {
            (NumberType::Int4, true) => (integers(-8.0, 7.0), 7.5, Positive, search(0.07, 0.5)),
            (NumberType::Int4, false) => (integers(0.0, 15.0), 15.0, WithZeroPoint, search(0.02, 0.4)),
            (NumberType::Int8, true) => (integers(-127.0, 127.0), 127.0, Positive, search(0.03, 0.05)),
            (NumberType::Int8, false) => (integers(0.0, 255.0), 255.0, WithZeroPoint, search(0.02, 0.03)),
            (NumberType::Fp8, _) => (AnyGrid::Fp8, 448.0, Positive, search(0.4, 0.03)),
        };
        let scales = match plain.granularity {
            Granularity::Tensor | Granularity::Fused => PerTensor { peak: peak() },
            Granularity::Group(_) | Granularity::Channel => group_scales,
        };
        let group_size = plain.group_size(columns);
        Self { grid, group_size, block_size: group_size, peak_level, search, scales }
    }

    fn for_ggml(format: Format) -> Option<Self> {
        use ScaleKind::{PowerOfTwo, Signed, WithOffset, WithOffsetMultiples};
        let multiples = |limit| ScaleKind::SignedMultiples { limit };
        let (grid, group_size, peak_level, scales, search) = match format {
            Format::F32 | Format::F16 | Format::Bf16 => return None,
            Format::Q8_0 => (integers(-127.0, 127.0), 32, -127.0, Signed, search(0.04, 0.0)),
            Format::Q6K => (integers(-32.0, 31.0), 16, -32.0, multiples(128.0), search(0.12, 0.02)),
            Format::Q5K => (integers(0.0, 31.0), 32, 31.0, WithOffsetMultiples, search(0.05, 0.05)),
            Format::Q5_0 => (integers(-16.0, 15.0), 32, -16.0, Signed, search(0.09, 0.07)),
            Format::Q4K => (integers(0.0, 15.0), 32, 15.0, WithOffsetMultiples, search(0.06, 0.1)),
            Format::Q4_1 => (integers(0.0, 15.0), 32, 15.0, WithOffset, search(0.06, 0.1)),
            Format::Q4_0 => (integers(-8.0, 7.0), 32, -8.0, Signed, search(0.12, 0.16)),
            Format::Iq4Nl => (AnyGrid::NonLinear, 32, -127.0, Signed, search(0.2, 0.12)),
            Format::Iq4Xs => (AnyGrid::NonLinear, 32, -127.0, multiples(32.0), search(0.2, 0.12)),
            // The candidates are the scale that just covers the group, twice that, and half of it.
            Format::Mxfp4 => (AnyGrid::Fp4, 32, 12.0, PowerOfTwo, search(0.5, 1.0)),
            Format::Q3K => (integers(-4.0, 3.0), 16, -4.0, multiples(32.0), search(0.2, 0.25)),
        };
        Some(Self { grid, group_size, block_size: format.block_weights(), peak_level, search, scales })
    }

    /// Whether the scales of a block's groups are multiples of a shared step.
    #[inline(always)]
    pub fn has_block_steps(&self) -> bool {
        self.block_size > self.group_size
    }

    /// The steps of the scales and of the offsets, for a block whose groups have these bounds.
    #[inline(always)]
    pub fn block_steps(&self, group_bounds: &[Bounds]) -> Fit {
        let fits: Vec<Fit> = group_bounds.iter().map(|bounds| self.exact_fit(*bounds, 0.0, 0.5)).collect();
        let step_covering = |field: fn(&Fit) -> Lanes, multiples: f32| {
            Lanes::from_fn(|lane| {
                let values: Vec<f32> = fits.iter().map(|fit| field(fit).0[lane]).collect();
                covering_step(&values, multiples).to_f32()
            })
        };
        match self.scales {
            ScaleKind::SignedMultiples { limit } => {
                Fit::without_offset(step_covering(|fit| fit.scale, -LARGEST_SCALE_SHARE * limit))
            }
            _ => Fit {
                scale: step_covering(|fit| fit.scale, MAX_MULTIPLE),
                offset: ZERO - step_covering(|fit| fit.offset, -MAX_MULTIPLE),
            },
        }
    }

    /// How many fits the search tries for each group.
    pub fn candidate_count(&self) -> usize {
        let has_eight_bits = self.peak_level.abs() >= 127.0 && !matches!(self.grid, AnyGrid::NonLinear);
        match self.scales {
            ScaleKind::PerTensor { .. } => 1,
            ScaleKind::PowerOfTwo => 3,
            _ if has_eight_bits => 8,
            ScaleKind::WithOffset | ScaleKind::WithOffsetMultiples => 24,
            _ => 20,
        }
    }

    /// The search's candidate number `index` for a group with these bounds. Number 0 is that of plain rounding.
    #[inline(always)]
    pub fn candidate_fit(&self, index: usize, bounds: Bounds, block_steps: Fit) -> Fit {
        let mut clipping = 0.0;
        let mut low_share = 0.5;
        if index > 0 {
            let SearchRange { below, above } = self.search;
            let position = (index as f32 - 1.0) / (self.candidate_count() as f32 - 2.0);
            clipping = position * (below + above) - below;
            low_share = (GOLDEN_RATIO_FRACTION * index as f32).fract();
        }
        let mut exact = self.exact_fit(bounds, clipping, low_share);
        // Some groups fit better with their largest weight on the grid's shorter side.
        if index % 4 == 2 && matches!(self.grid, AnyGrid::NonLinear) {
            exact.scale = exact.scale * splat(-127.0 / 113.0);
        }
        self.nearest_storable(exact, block_steps)
    }

    /// The fit that maps `bounds` onto the grid, before it is rounded to what the target can store.
    ///
    /// The bounds overshoot the grid by the fraction `clipping`, of which `low_share` is at the lower end.
    #[inline(always)]
    fn exact_fit(&self, Bounds { low, high }: Bounds, clipping: f32, low_share: f32) -> Fit {
        let per_level = splat(1.0 / (self.peak_level * (1.0 + clipping)));
        let Bounds { low, high } = match self.scales {
            ScaleKind::Signed | ScaleKind::SignedMultiples { .. } => {
                return Fit::without_offset(Bounds { low, high }.signed_peak() * per_level);
            }
            ScaleKind::Positive | ScaleKind::PowerOfTwo => {
                return Fit::without_offset(high.max(ZERO - low) * per_level);
            }
            ScaleKind::PerTensor { peak } => return Fit::without_offset(splat(peak) * per_level),
            ScaleKind::WithOffset => Bounds { low, high },
            ScaleKind::WithOffsetMultiples => Bounds { low: low.min(ZERO), high },
            ScaleKind::WithZeroPoint => Bounds { low: low.min(ZERO), high: high.max(ZERO) },
        };
        let scale = (high - low) * per_level;
        Fit { scale, offset: scale.mul_add(splat(self.peak_level * clipping * low_share), low) }
    }

    #[inline(always)]
    fn nearest_storable(&self, exact: Fit, block_steps: Fit) -> Fit {
        match self.scales {
            // FP8's scales are stored as f32, so they need no rounding.
            ScaleKind::Positive | ScaleKind::PerTensor { .. } if matches!(self.grid, AnyGrid::Fp8) => exact,
            ScaleKind::Signed | ScaleKind::Positive | ScaleKind::PerTensor { .. } => {
                Fit::without_offset(nearest_f16(exact.scale))
            }
            ScaleKind::SignedMultiples { limit } => {
                Fit::without_offset(nearest_multiple(exact.scale, block_steps.scale, -limit, limit - 1.0))
            }
            ScaleKind::PowerOfTwo => Fit::without_offset(next_power_of_two(exact.scale)),
            ScaleKind::WithOffset => {
                Fit { scale: nearest_f16(exact.scale), offset: nearest_f16(exact.offset) }
            }
            ScaleKind::WithZeroPoint => {
                let scale = nearest_f16(exact.scale);
                Fit { scale, offset: nearest_multiple(exact.offset, scale, -self.peak_level, 0.0) }
            }
            ScaleKind::WithOffsetMultiples => {
                let scale = nearest_multiple(exact.scale, block_steps.scale, 0.0, MAX_MULTIPLE);
                let offset = exact.recentred_offset(scale, self.peak_level);
                Fit { scale, offset: nearest_multiple(offset, block_steps.offset, 0.0, MAX_MULTIPLE) }
            }
        }
    }
}

#[inline(always)]
fn nearest_f16(values: Lanes) -> Lanes {
    Lanes(values.0.map(|value| f16::from_f32(value).to_f32()))
}

/// Rounds up to a power of two within the range of an f16.
#[inline(always)]
fn next_power_of_two(values: Lanes) -> Lanes {
    const MANTISSA_BITS: u32 = (1 << 23) - 1;
    let in_range = values.max(splat(f16::MIN_POSITIVE_SUBNORMAL.to_f32())).min(splat(32768.0));
    Lanes(in_range.0.map(|value| f32::from_bits((value.to_bits() + MANTISSA_BITS) & !MANTISSA_BITS)))
}

/// Rounds `values` to between `lowest` and `highest` times `step`.
#[inline(always)]
fn nearest_multiple(values: Lanes, step: Lanes, lowest: f32, highest: f32) -> Lanes {
    IntegerGrid { lowest, highest }.nearest(values * step.inverse()) * step
}
