//! A tensor that lies column by column is turned as a whole, as one row would touch all of it.
//! The last few stay in memory for the tasks that read their other rows.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use memmap2::MmapMut;

use super::{Stored, flat};
use crate::{Error, Result};

/// Enough for all parts of the two modules that threads may share at one time.
const KEPT_TENSORS: usize = 12;
/// Small tensors stay in greater numbers, as each thread may be at another.
const KEPT_VALUES: usize = 1 << 22;
/// The smallest tensor still takes a page.
const PAGE_VALUES: usize = 1 << 10;
/// Columns that are read at once.
const BAND: usize = 32;

/// The shard, the offset, and the shape.
type Key = (u64, u64, (usize, usize));
/// A mapping of its own goes back to the system. The allocator would keep freed tensors, and more with each layer.
type Slot = Arc<Mutex<Option<Arc<MmapMut>>>>;

static RECENT: Mutex<VecDeque<(Key, Slot)>> = Mutex::new(VecDeque::new());

/// Fills `out` from the value with this index, row by row.
pub fn read(stored: &Stored, first: usize, out: &mut [f32]) -> Result<()> {
    let turned = turned(stored)?;
    out.copy_from_slice(&bytemuck::cast_slice(&turned[..])[first..][..out.len()]);
    Ok(())
}

fn turned(stored: &Stored) -> Result<Arc<MmapMut>> {
    let slot = slot((stored.shard()?.number, stored.offset, flat(&stored.shape)));
    let mut slot = slot.lock().unwrap();
    match &*slot {
        Some(values) => Ok(values.clone()),
        None => Ok(slot.insert(Arc::new(turn(stored)?)).clone()),
    }
}

fn slot(key: Key) -> Slot {
    let mut recent = RECENT.lock().unwrap();
    if let Some((_, slot)) = recent.iter().rev().find(|(other, _)| *other == key) {
        return slot.clone();
    }
    let values = |recent: &VecDeque<(Key, Slot)>| {
        recent.iter().map(|((.., (a, b)), _)| PAGE_VALUES.max(a * b)).sum::<usize>()
    };
    while recent.len() >= KEPT_TENSORS && values(&recent) > KEPT_VALUES {
        recent.pop_front();
    }
    recent.push_back((key, Slot::default()));
    recent[recent.len() - 1].1.clone()
}

fn turn(stored: &Stored) -> Result<MmapMut> {
    let (rows, columns) = flat(&stored.shape);
    let bytes = rows * columns * size_of::<f32>();
    let mut mapping = MmapMut::map_anon(bytes).map_err(Error::io(&stored.shard()?.path))?;
    let (turned, mut band) = (bytemuck::cast_slice_mut::<u8, f32>(&mut mapping), Vec::new());
    for first in (0..columns).step_by(BAND) {
        band.resize(BAND.min(columns - first) * rows, 0.0);
        stored.decode(first * rows, &mut band)?;
        for (row, out) in turned.chunks_mut(columns).enumerate() {
            out[first..]
                .iter_mut()
                .zip(band[row..].iter().step_by(rows))
                .for_each(|(out, value)| *out = *value);
        }
    }
    Ok(mapping)
}
