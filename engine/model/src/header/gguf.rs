//! The header of a ready GGUF. It is read here, and not by ggml, as a plan has only a part of the
//! file and must survive any contents.

use std::fs::File;
use std::path::Path;

use serde_json::Value;

use super::Bytes;
use super::cursor::Cursor;
use crate::{Error, Problem};

const MAX_KEYS: u64 = 1 << 12;
const MAX_TENSORS: u64 = 1 << 17;
/// Longer lists are vocabularies, of which only the length is kept.
const MAX_KEPT_ITEMS: u64 = 512;
/// In all lists of a file.
const MAX_ITEMS: u64 = 1 << 14;
const TEXT: u64 = 8;
const LIST: u64 = 9;

pub struct Table {
    pub keys: Vec<Key>,
    pub tensors: Vec<Tensor>,
    pub alignment: u64,
    /// Where the tensors' data starts, and where the file ends.
    pub data: std::ops::Range<u64>,
}

pub struct Key {
    pub name: String,
    pub value: Value,
    /// As the file has it, name included.
    pub bytes: Vec<u8>,
}

#[derive(Clone)]
pub struct Tensor {
    pub name: String,
    /// The row length comes first.
    pub dimensions: Vec<u64>,
    pub ggml_type: u32,
    /// From the start of the data.
    pub offset: u64,
}

impl Table {
    pub fn open(path: &Path) -> crate::Result<Self> {
        let file = File::open(path).map_err(Error::io(path))?;
        Ok(Self::read(&file).map_err(|cause| Problem::malformed(&path.display().to_string(), cause))?)
    }

    pub(super) fn read(bytes: &dyn Bytes) -> Result<Self, String> {
        let mut cursor = Cursor::new(bytes, 0, bytes.size());
        if cursor.take(4) != Ok(b"GGUF") || !(2..=3).contains(&cursor.number(4)?) {
            return Err("this is not a GGUF file of version 2 or 3".into());
        }
        let (tensors, keys) = (cursor.number(8)?, cursor.number(8)?);
        if tensors > MAX_TENSORS || keys > MAX_KEYS {
            return Err(format!("it has more than the limit of {MAX_TENSORS} tensors or {MAX_KEYS} keys"));
        }
        let mut room = MAX_ITEMS;
        let keys = (0..keys).map(|_| key(&mut cursor, &mut room)).collect::<Result<_, _>>()?;
        let tensors = (0..tensors).map(|_| tensor(&mut cursor)).collect::<Result<_, _>>()?;
        let mut table = Self { keys, tensors, alignment: 32, data: 0..0 };
        table.alignment = table.get("general.alignment").as_u64().unwrap_or(32);
        if !table.alignment.is_power_of_two() || table.alignment > 1 << 20 {
            return Err(format!("its alignment of {} is no power of two up to 1 MiB", table.alignment));
        }
        table.data = cursor.position().next_multiple_of(table.alignment).min(bytes.size())..bytes.size();
        Ok(table)
    }

    /// Null for a key that is absent.
    pub fn get(&self, name: &str) -> &Value {
        self.keys.iter().find(|key| key.name == name).map_or(&Value::Null, |key| &key.value)
    }
}

impl Tensor {
    pub fn weights(&self) -> u64 {
        self.dimensions.iter().product()
    }
}

fn key(cursor: &mut Cursor, room: &mut u64) -> Result<Key, String> {
    let (start, name) = (cursor.position(), cursor.text(8)?);
    let value = match cursor.number(4)? {
        LIST => {
            let (kind, count) = (cursor.number(4)?, cursor.number(8)?);
            let mut items = (0..count).map(|_| single(cursor, kind));
            match count <= MAX_KEPT_ITEMS {
                true => {
                    *room = room
                        .checked_sub(count)
                        .ok_or(format!("its short lists have more than the limit of {MAX_ITEMS} items"))?;
                    items.collect::<Result<_, _>>()?
                }
                false => items
                    .try_for_each(|item| item.map(drop))
                    .map(|()| serde_json::json!({ "length": count }))?,
            }
        }
        kind => single(cursor, kind)?,
    };
    Ok(Key { name, value, bytes: cursor.since(start).into() })
}

/// A negative number reads as a large one, which no key that is used may be.
fn single(cursor: &mut Cursor, kind: u64) -> Result<Value, String> {
    Ok(match kind {
        0 | 1 => cursor.number(1)?.into(),
        2 | 3 => cursor.number(2)?.into(),
        4 | 5 => cursor.number(4)?.into(),
        6 => f32::from_bits(cursor.number(4)? as u32).into(),
        7 => (cursor.number(1)? != 0).into(),
        TEXT => cursor.text(8)?.into(),
        10 | 11 => cursor.number(8)?.into(),
        12 => f64::from_bits(cursor.number(8)?).into(),
        _ => return Err(format!("a key has the unknown type {kind}")),
    })
}

fn tensor(cursor: &mut Cursor) -> Result<Tensor, String> {
    let (name, count) = (cursor.text(8)?, cursor.number(4)?);
    let dimensions: Vec<u64> = (0..count.min(4)).map(|_| cursor.number(8)).collect::<Result<_, _>>()?;
    let weights = dimensions.iter().try_fold(1u64, |weights, size| weights.checked_mul(*size));
    if !(1..=4).contains(&count) || weights.is_none_or(|weights| weights > 1 << 44) {
        return Err(format!("`{name:.100}` has an impossible shape"));
    }
    Ok(Tensor { name, dimensions, ggml_type: cursor.number(4)? as u32, offset: cursor.number(8)? })
}
