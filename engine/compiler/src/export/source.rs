//! What the writers read: the checkpoint, and over it what a calibration has left.

use std::ops::Range;

use enginery_model::{BLOCK, Description, Part, Problem, Result, Role, Weights};
use enginery_reference::Numbers;

use super::Scheme;
use crate::Format;
use crate::calibrate::{Notes, Work};
use crate::quantize::{Codes, UnrepresentableWeight, encode};
use crate::shard::Share;

/// Weights that are read at once.
const BAND: usize = 1 << 20;
/// FP8 loses nothing by it, and later positions turn keys to larger values than a calibration sees.
const FP8_CACHE_HEADROOM: f32 = 2.0;

pub struct Source<'a> {
    pub checkpoint: &'a dyn Weights,
    pub scheme: Scheme,
    pub calibrated: Option<(&'a Work, &'a Notes)>,
}

impl Source<'_> {
    fn model(&self) -> &Description {
        self.checkpoint.description()
    }

    fn stored(&self, role: Role) -> Role {
        if role == Role::Head { self.model().head() } else { role }
    }

    fn bands(&self, share: &Share) -> impl Iterator<Item = Range<usize>> + use<> {
        let (step, end) = (BAND.div_ceil(Share::whole(self.model(), share.role).columns.end), share.rows.end);
        share.rows.clone().step_by(step).map(move |first| first..end.min(first + step))
    }

    /// Floats, with what a calibration has folded into them.
    pub fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        let offset = size_of::<f32>() * first_row * self.model().shape(role).1;
        match self.calibrated.map(|(work, _)| work.read(role, offset, bytemuck::cast_slice_mut(out))) {
            Some(Ok(false)) | None => self.checkpoint.read(role, first_row, out),
            Some(found) => found.map(drop),
        }
    }

    /// `hear` gets the share a few rows at a time, less `offset`. Padding is zero.
    pub(super) fn floats(
        &self,
        share: &Share,
        (format, offset): (Format, f32),
        hear: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let role = self.stored(share.role);
        let Share { rows: all, columns: Range { end: width, .. }, .. } = Share::whole(self.model(), role);
        for rows in self.bands(share) {
            let (first, count) = if role.is_vector() { (0, all.end) } else { (rows.start, rows.len()) };
            let mut values = vec![0.0; count * width];
            if first < all.end {
                self.read(role, first, &mut values[..count.min(all.end - first) * width])?;
            }
            let taken = values.chunks(width).skip(rows.start - first).take(rows.len());
            let values: Vec<f32> =
                taken.flat_map(|row| &row[share.columns.clone()]).map(|x| x - offset).collect();
            let mut bytes = vec![0; format.bytes(values.len())];
            encode(format, &values, &mut bytes)
                .map_err(|weight| self.weight_problem(weight, role, format))?;
            hear(&bytes)?;
        }
        Ok(())
    }

    fn weight_problem(&self, weight: UnrepresentableWeight, role: Role, format: Format) -> Problem {
        let problem = weight.into_problem(&self.checkpoint.name(role), format);
        let hint = if weight.0.is_finite() { "set `target.dtype: bfloat16`".into() } else { problem.hint };
        Problem { hint, ..problem }
    }

    /// The shares, one below the other.
    pub fn codes(&self, shares: &[Share]) -> Result<Codes> {
        let mut all = Codes::default();
        for share in shares {
            let (role, width) = (share.role, self.model().shape(share.role).1);
            let plain = self.scheme.form(role).expect("only quantized roles have codes");
            for rows in self.bands(share) {
                let mut stored = vec![0; rows.len() * plain.stored_row_bytes(width)];
                let offset = rows.start * plain.stored_row_bytes(width);
                if self.scheme.as_stored {
                    let (mut weights, mut scales) =
                        (vec![0.0; rows.len() * width], vec![0.0; rows.len() * width / BLOCK]);
                    self.checkpoint.read(role, rows.start, &mut weights)?;
                    self.checkpoint.read_scales(role, rows.start, &mut scales)?;
                    if let Some(value) = weights.iter().find(|value| !value.is_finite()) {
                        return Err(self
                            .weight_problem(UnrepresentableWeight(*value), role, Format::F32)
                            .into());
                    }
                    let scales: Vec<f32> = scales.into_iter().step_by(plain.group(width) / BLOCK).collect();
                    stored = plain.store_prequantized_rows(&weights, &scales, width);
                } else if !self
                    .calibrated
                    .map_or(Ok(false), |(work, _)| work.read(role, offset, &mut stored))?
                {
                    let message = format!("the calibration has lost `{}`", self.checkpoint.name(role));
                    return Err(Problem::new(message, "build again").into());
                }
                all.append_rows(Codes::from_stored_rows(plain, &stored, width, share.columns.clone()));
            }
        }
        Ok(all)
    }

    /// The static scale of a role's input. Runtimes have one for all experts of a layer.
    pub fn input_scale(&self, role: Role) -> f32 {
        let roles = match (role, self.model().experts) {
            (Role::Expert { layer, part, .. }, Some(experts)) => {
                (0..experts.count).map(|expert| Role::Expert { layer, part, expert }).collect()
            }
            _ => vec![role],
        };
        let peaks = roles.into_iter().filter_map(|role| self.calibrated?.1.input_peak(role));
        scale(peaks.fold(0.0, f32::max), self.scheme.activations.map(|activations| activations.numbers))
    }

    /// One for a layer's keys, its values, or both.
    pub fn cache_scale(&self, layer: usize, parts: &[Part]) -> f32 {
        let peaks = parts.iter().filter_map(|part| self.calibrated?.1.cache_peak(layer, *part));
        let headroom = if self.scheme.kv_cache == Some(Numbers::Fp8) { FP8_CACHE_HEADROOM } else { 1.0 };
        scale(headroom * peaks.fold(0.0, f32::max), self.scheme.kv_cache)
    }
}

/// Runtimes divide by it, and some keep it in 16 bits.
fn scale(peak: f32, numbers: Option<Numbers>) -> f32 {
    (peak / numbers.map_or(1.0, Numbers::largest)).max(1e-7)
}
