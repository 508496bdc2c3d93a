//! Reads the header of a GGUF. ggml's own reader is not used, because a plan has only the start of the file and must
//! survive any contents.

use std::fs::File;
use std::path::Path;

use serde_json::Value;

use super::ByteSource;
use super::cursor::Cursor;
use crate::{Error, Problem};

const MAX_KEYS: u64 = 1 << 12;
const MAX_TENSORS: u64 = 1 << 17;
/// Longer lists are vocabularies, of which only the length is parsed into [`Key::value`].
const MAX_SHORT_LIST_ITEMS: u64 = 512;
/// The limit for the items of all short lists of a file together.
const MAX_TOTAL_ITEMS: u64 = 1 << 14;
const MAX_DIMENSIONS: u64 = 4;
const MAX_TENSOR_WEIGHTS: u64 = 1 << 44;
const DEFAULT_ALIGNMENT: u64 = 32;
/// The name of a tensor that holds a matrix or a bias of all experts of a layer has this before its last dot.
pub const EXPERTS_SUFFIX: &str = "_exps";
/// The codes of GGUF's value types.
mod value_type {
    pub const UINT8: u64 = 0;
    pub const INT8: u64 = 1;
    pub const UINT16: u64 = 2;
    pub const INT16: u64 = 3;
    pub const UINT32: u64 = 4;
    pub const INT32: u64 = 5;
    pub const FLOAT32: u64 = 6;
    pub const BOOL: u64 = 7;
    pub const STRING: u64 = 8;
    pub const ARRAY: u64 = 9;
    pub const UINT64: u64 = 10;
    pub const INT64: u64 = 11;
    pub const FLOAT64: u64 = 12;
}

/// The metadata and the list of tensors with which a GGUF starts.
pub struct GgufMetadata {
    pub keys: Vec<Key>,
    pub tensors: Vec<GgufTensorInfo>,
    pub alignment: u64,
    /// Where the tensors' data starts, and where the file ends.
    pub data: std::ops::Range<u64>,
}

/// One key of the metadata.
pub struct Key {
    pub name: String,
    /// For a long list, this is only an object with its `length`.
    pub value: Value,
    /// The whole entry as the file has it, name included.
    pub bytes: Vec<u8>,
}

/// The entry of one tensor.
#[derive(Clone)]
pub struct GgufTensorInfo {
    pub name: String,
    /// The row length comes first.
    pub dimensions: Vec<u64>,
    pub ggml_type: u32,
    /// The offset from the start of the tensors' data.
    pub offset: u64,
}

impl GgufMetadata {
    pub fn open(path: &Path) -> crate::Result<Self> {
        let file = File::open(path).map_err(Error::io(path))?;
        Ok(Self::read(&file).map_err(|cause| Problem::malformed(&path.display().to_string(), cause))?)
    }

    pub(super) fn read(source: &dyn ByteSource) -> Result<Self, String> {
        let mut cursor = Cursor::new(source, 0..source.size());
        if cursor.take(4) != Ok(b"GGUF") || !(2..=3).contains(&cursor.read_uint(4)?) {
            return Err("this is not a GGUF file of version 2 or 3".into());
        }
        let tensor_count = cursor.read_uint(8)?;
        let key_count = cursor.read_uint(8)?;
        if tensor_count > MAX_TENSORS || key_count > MAX_KEYS {
            return Err(format!("it has more than the limit of {MAX_TENSORS} tensors or {MAX_KEYS} keys"));
        }
        let mut header =
            Self { keys: Vec::new(), tensors: Vec::new(), alignment: DEFAULT_ALIGNMENT, data: 0..0 };
        let mut items_left = MAX_TOTAL_ITEMS;
        for _ in 0..key_count {
            header.keys.push(read_key(&mut cursor, &mut items_left)?);
        }
        for _ in 0..tensor_count {
            header.tensors.push(read_tensor(&mut cursor)?);
        }
        header.alignment = header.get("general.alignment").as_u64().unwrap_or(DEFAULT_ALIGNMENT);
        if !header.alignment.is_power_of_two() || header.alignment > 1 << 20 {
            return Err(format!("its alignment of {} is no power of two up to 1 MiB", header.alignment));
        }
        let data_start = cursor.position().next_multiple_of(header.alignment).min(source.size());
        header.data = data_start..source.size();
        Ok(header)
    }

    /// The spelling of each token in the vocabulary. The list is too long for [`Key::value`], so it is taken from the
    /// key's bytes.
    pub(crate) fn token_spellings(&self) -> Vec<&[u8]> {
        const NAME: &str = "tokenizer.ggml.tokens";
        // The items follow the name's length, the name, the list's type, the items' type and their count.
        const ITEMS_OFFSET: usize = 8 + NAME.len() + 4 + 4 + 8;
        let key = self.keys.iter().find(|key| key.name == NAME);
        let mut unread = key.and_then(|key| key.bytes.get(ITEMS_OFFSET..)).unwrap_or_default();
        let mut tokens = Vec::new();
        while let Some((length, rest)) = unread.split_first_chunk()
            && let Some((token, rest)) = rest.split_at_checked(u64::from_le_bytes(*length) as usize)
        {
            tokens.push(token);
            unread = rest;
        }
        tokens
    }

    /// The value of a key, or null if it is absent.
    pub fn get(&self, name: &str) -> &Value {
        self.keys.iter().find(|key| key.name == name).map_or(&Value::Null, |key| &key.value)
    }
}

impl GgufTensorInfo {
    pub fn weight_count(&self) -> u64 {
        self.dimensions.iter().product()
    }
}

fn read_key(cursor: &mut Cursor, items_left: &mut u64) -> Result<Key, String> {
    let start = cursor.position();
    let name = cursor.read_string(8)?;
    let value = match cursor.read_uint(4)? {
        value_type::ARRAY => read_list(cursor, items_left)?,
        scalar_type => read_scalar(cursor, scalar_type)?,
    };
    Ok(Key { name, value, bytes: cursor.bytes_since(start).into() })
}

/// Reads a short list, which counts against `items_left`, or skips a long one and returns its length.
fn read_list(cursor: &mut Cursor, items_left: &mut u64) -> Result<Value, String> {
    let item_type = cursor.read_uint(4)?;
    let count = cursor.read_uint(8)?;
    if count > MAX_SHORT_LIST_ITEMS {
        for _ in 0..count {
            read_scalar(cursor, item_type)?;
        }
        return Ok(serde_json::json!({ "length": count }));
    }
    if count > *items_left {
        return Err(format!("its short lists have more than the limit of {MAX_TOTAL_ITEMS} items"));
    }
    *items_left -= count;
    (0..count).map(|_| read_scalar(cursor, item_type)).collect()
}

/// A negative integer is read as a large positive one, which is out of range for every key that is used.
fn read_scalar(cursor: &mut Cursor, scalar_type: u64) -> Result<Value, String> {
    use value_type::*;
    Ok(match scalar_type {
        UINT8 | INT8 => cursor.read_uint(1)?.into(),
        UINT16 | INT16 => cursor.read_uint(2)?.into(),
        UINT32 | INT32 => cursor.read_uint(4)?.into(),
        UINT64 | INT64 => cursor.read_uint(8)?.into(),
        FLOAT32 => f32::from_bits(cursor.read_uint(4)? as u32).into(),
        FLOAT64 => f64::from_bits(cursor.read_uint(8)?).into(),
        BOOL => (cursor.read_uint(1)? != 0).into(),
        STRING => cursor.read_string(8)?.into(),
        _ => return Err(format!("a key has the unknown type {scalar_type}")),
    })
}

fn read_tensor(cursor: &mut Cursor) -> Result<GgufTensorInfo, String> {
    let name = cursor.read_string(8)?;
    let dimension_count = cursor.read_uint(4)?;
    let mut dimensions = Vec::new();
    for _ in 0..dimension_count.min(MAX_DIMENSIONS) {
        dimensions.push(cursor.read_uint(8)?);
    }
    let weights = dimensions.iter().try_fold(1u64, |product, size| product.checked_mul(*size));
    if !(1..=MAX_DIMENSIONS).contains(&dimension_count)
        || weights.is_none_or(|count| count > MAX_TENSOR_WEIGHTS)
    {
        return Err(format!("`{name:.100}` has an impossible shape"));
    }
    let ggml_type = cursor.read_uint(4)? as u32;
    let offset = cursor.read_uint(8)?;
    Ok(GgufTensorInfo { name, dimensions, ggml_type, offset })
}
