use super::{BLOCK, Plane, Shared, Storage, Stored, Tensor, flat};
use crate::{Problem, Result};

/// A quantized matrix: a weight is `(level - zero) * scale`, with a zero and a scale for each group.
pub struct Scaled {
    pub name: String,
    pub columns: usize,
    /// `None` for FP8.
    pub bits: Option<u32>,
    pub levels: Shared,
    /// The levels are still float weights, which are to be rounded to signed numbers.
    pub rounds: bool,
    /// A row of it, and of the zeros, serves `scale_rows` rows.
    pub scales: Stored,
    pub scale_rows: usize,
    pub zeros: Option<Shared>,
    /// The zero that all groups have, or are said to.
    pub symmetric: Option<f32>,
    pub groups: Groups,
    /// One factor for each column.
    pub inputs: Option<Stored>,
}

pub struct Groups {
    pub size: usize,
    /// Each column's group, in place of its position.
    pub listed: Option<Stored>,
    /// The list is said to keep columns in their order.
    pub in_order: bool,
}

impl Scaled {
    fn groups(&self, count: usize) -> Result<Vec<usize>> {
        let Some(listed) = &self.groups.listed else {
            return Ok((0..self.columns).map(|column| column / self.groups.size).collect());
        };
        let groups: Vec<usize> =
            listed.words(0, self.columns)?.into_iter().map(|group| group as usize).collect();
        let is_ordered = groups.iter().enumerate().all(|(column, group)| *group == column / self.groups.size);
        match groups.iter().max() {
            Some(group) if *group >= count => {
                Err(self.damaged(format!("names the group {group} of {count}")))
            }
            _ if self.groups.in_order && !is_ordered => {
                Err(self.damaged("has its columns out of order".into()))
            }
            _ => Ok(groups),
        }
    }

    fn damaged(&self, what: String) -> crate::Error {
        let hint =
            "the checkpoint is damaged, or its `quantization_config` is not the one that it was made with";
        Problem::new(format!("the quantized tensor `{}` {what}", self.name), hint).into()
    }
}

impl Tensor for Scaled {
    fn storage(&self) -> Storage {
        let in_blocks = [self.groups.size, self.columns].iter().all(|size| size.is_multiple_of(BLOCK));
        match self.bits {
            None => Storage::Fp8,
            Some(bits) if in_blocks && self.groups.in_order && self.inputs.is_none() => {
                Storage::Integers { bits, symmetric: self.symmetric.is_some() }
            }
            Some(bits) => Storage::Scattered { bits },
        }
    }

    fn group(&self) -> Option<usize> {
        matches!(self.storage(), Storage::Integers { .. }).then_some(self.groups.size)
    }

    fn read(&self, plane: Plane, first_row: usize, out: &mut [f32]) -> Result<()> {
        let (width, count) = (plane.width(self.columns), flat(&self.scales.shape).1);
        let (rows, groups) = (out.len() / width, self.groups(count)?);
        let (first, end) = (first_row / self.scale_rows, (first_row + rows).div_ceil(self.scale_rows));
        let scales = self.scales.values(first, (end - first) * count)?;
        let start = |row: usize| ((first_row + row) / self.scale_rows - first) * count;
        if plane == Plane::Scales {
            for (row, out) in out.chunks_mut(width).enumerate() {
                out.iter_mut()
                    .zip(groups.iter().step_by(BLOCK))
                    .for_each(|(out, group)| *out = scales[start(row) + group]);
            }
            return Ok(());
        }
        let zeros = match &self.zeros {
            Some(zeros) => zeros.values(first, (end - first) * count)?,
            None => vec![self.symmetric.unwrap_or(0.0); (end - first) * count],
        };
        // This is how a mislabelled GPTQ v1 or v2 shows: every weight would be off by a step.
        if let Some((found, said)) =
            self.symmetric.and_then(|said| Some((zeros.iter().find(|zero| **zero != said)?, said)))
        {
            return Err(
                self.damaged(format!("is said to be symmetric, but has the zero point {found}, not {said}"))
            );
        }
        let inputs = self.inputs.as_ref().map(|inputs| inputs.values(0, self.columns)).transpose()?;
        let top = (1 << (self.bits.unwrap_or(8) - 1)) as f32;
        self.levels.read(Plane::Weights, first_row, out)?;
        for (row, out) in out.chunks_mut(width).enumerate() {
            let (scales, zeros) = (&scales[start(row)..], &zeros[start(row)..]);
            for (weight, group) in out.iter_mut().zip(&groups) {
                // An infinite weight must not pass for the top level.
                if self.rounds && weight.is_finite() && *weight != 0.0 {
                    *weight = (*weight / scales[*group]).round_ties_even().clamp(-top, top - 1.0);
                }
                *weight = (*weight - zeros[*group]) * scales[*group];
            }
            out.iter_mut().zip(inputs.iter().flatten()).for_each(|(weight, factor)| *weight *= factor);
        }
        Ok(())
    }
}
