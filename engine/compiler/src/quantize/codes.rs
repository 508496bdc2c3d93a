//! Plain groups, kept apart from any format's packing: a weight is `(code - zero) * scale`.

use std::ops::Range;

use enginery_reference::Numbers;
use half::f16;

use super::{Plain, Span};

/// Of a scale and a zero.
const GROUP_BYTES: usize = 5;

/// Whole groups of some rows. FP8's codes are its own bytes.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Codes {
    pub columns: usize,
    /// In each row.
    pub groups: usize,
    pub codes: Vec<u8>,
    pub scales: Vec<f32>,
    pub zeros: Vec<u8>,
}

impl Plain {
    pub fn bits(self) -> usize {
        if self.numbers == Numbers::Int4 { 4 } else { 8 }
    }

    /// The columns that share a scale.
    pub fn group(self, columns: usize) -> usize {
        if let Span::Group(size) = self.span { size } else { columns }
    }

    /// The code of zero, where that is the same in all groups.
    pub(crate) fn middle(self) -> u8 {
        if self.symmetric && self.numbers != Numbers::Fp8 { 1 << (self.bits() - 1) } else { 0 }
    }

    /// A row is stored as its codes, and then its groups.
    pub(crate) fn row_bytes(self, columns: usize) -> usize {
        columns + GROUP_BYTES * columns.div_ceil(self.group(columns))
    }

    /// `levels` are in units of the scale, and each of `fits` is a scale with the value of level 0.
    pub(super) fn store(
        self,
        levels: impl Iterator<Item = f32>,
        fits: impl Iterator<Item = (f32, f32)>,
        (codes, groups): (&mut [u8], &mut [u8]),
    ) {
        for (code, level) in codes.iter_mut().zip(levels) {
            *code = match self.numbers {
                Numbers::Fp8 => e4m3(level),
                _ => (level + f32::from(self.middle())) as u8,
            };
        }
        for (group, (scale, offset)) in groups.chunks_mut(GROUP_BYTES).zip(fits) {
            // Runtimes divide by a scale, and a group without one holds zeros under any.
            let usable = if scale > 0.0 { scale } else { f16::MIN_POSITIVE.to_f32() };
            group[..4].copy_from_slice(&usable.to_le_bytes());
            group[4] = self.middle() + (-offset / usable).round() as u8;
        }
    }
}

/// For a value that FP8 has. Its bits are those of an f16 whose exponent is eight too low.
fn e4m3(value: f32) -> u8 {
    let bits = f16::from_f32(value / 256.0).to_bits();
    (bits >> 8 & 0x80 | bits >> 7 & 0x7f) as u8
}

impl Codes {
    /// From stored rows of `width` columns. A scale for more than the `columns` that are taken serves them too.
    pub(crate) fn of_rows(plain: Plain, stored: &[u8], width: usize, columns: Range<usize>) -> Self {
        let size = plain.group(width);
        let groups = columns.start / size..columns.end.div_ceil(size);
        let mut all = Self { columns: columns.len(), groups: groups.len(), ..Self::default() };
        for row in stored.chunks(plain.row_bytes(width)) {
            all.codes.extend(&row[columns.clone()]);
            for [a, b, c, d, zero] in &row[width..].as_chunks::<GROUP_BYTES>().0[groups.clone()] {
                all.scales.push(f32::from_le_bytes([*a, *b, *c, *d]));
                all.zeros.push(*zero);
            }
        }
        all
    }

    /// From weights that are whole multiples of their groups' `scales` already.
    pub(crate) fn kept(plain: Plain, weights: &[f32], scales: &[f32], width: usize) -> Vec<u8> {
        let (size, mut stored) =
            (plain.group(width), vec![0; weights.len() / width * plain.row_bytes(width)]);
        let rows = weights.chunks(width).zip(scales.chunks(width / size));
        for ((weights, scales), out) in rows.zip(stored.chunks_mut(plain.row_bytes(width))) {
            // Under a scale of zero, the NaN becomes 0.
            let level = |(column, weight): (usize, &f32)| (weight / scales[column / size]).round() as i16;
            let levels: Vec<i16> = weights.iter().enumerate().map(level).collect();
            // Any zero point will do under which no code is negative.
            let lowest =
                |group: &[i16]| group.iter().copied().fold(0, i16::min) * i16::from(!plain.symmetric);
            let lowest: Vec<i16> = levels.chunks(size).map(lowest).collect();
            let (codes, groups) = out.split_at_mut(width);
            for (column, (code, level)) in codes.iter_mut().zip(levels).enumerate() {
                *code = (level - lowest[column / size] + i16::from(plain.middle())) as u8;
            }
            for ((group, scale), lowest) in groups.chunks_mut(GROUP_BYTES).zip(scales).zip(lowest) {
                group[..4].copy_from_slice(&scale.to_le_bytes());
                group[4] = plain.middle() + -lowest as u8;
            }
        }
        stored
    }

    pub fn rows(&self) -> usize {
        self.codes.len() / self.columns
    }

    /// Puts more rows below.
    pub(crate) fn append(&mut self, more: Self) {
        (self.columns, self.groups) = (more.columns, more.groups);
        self.codes.extend(more.codes);
        self.scales.extend(more.scales);
        self.zeros.extend(more.zeros);
    }
}
