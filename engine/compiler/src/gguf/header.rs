//! The byte layout of a GGUF header, version 3.

use enginery_model::header::gguf::GgufTensorInfo as Entry;

pub const ALIGNMENT: usize = 32;
/// The size of the magic, the version and two counts.
const START_BYTES: usize = 24;

pub trait Field {
    /// GGUF's number for the type.
    const TYPE: u32;

    fn write(&self, out: &mut Vec<u8>);
}

macro_rules! number {
    ($type:ty, $number:expr) => {
        impl Field for $type {
            const TYPE: u32 = $number;

            fn write(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    };
}

number!(u8, 0);
number!(u32, 4);
number!(i32, 5);
number!(f32, 6);
number!(u64, 10);

impl Field for bool {
    const TYPE: u32 = 7;

    fn write(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
}

impl Field for &str {
    const TYPE: u32 = 8;

    fn write(&self, out: &mut Vec<u8>) {
        (self.len() as u64).write(out);
        out.extend(self.as_bytes());
    }
}

impl Field for String {
    const TYPE: u32 = 8;

    fn write(&self, out: &mut Vec<u8>) {
        self.as_str().write(out);
    }
}

impl<T: Field> Field for Vec<T> {
    const TYPE: u32 = 9;

    fn write(&self, out: &mut Vec<u8>) {
        T::TYPE.write(out);
        (self.len() as u64).write(out);
        for item in self {
            item.write(out);
        }
    }
}

#[derive(Default)]
pub struct Metadata {
    entries: Vec<EncodedEntry>,
}

struct EncodedEntry {
    /// The key is not known for an entry that was copied from another file.
    key: Option<String>,
    bytes: Vec<u8>,
}

impl Metadata {
    /// Adds the key after all others, in place of any value that it was set to before.
    pub fn set<T: Field>(&mut self, key: &str, value: T) {
        self.remove(key);
        let mut bytes = Vec::new();
        key.write(&mut bytes);
        T::TYPE.write(&mut bytes);
        value.write(&mut bytes);
        self.entries.push(EncodedEntry { key: Some(key.into()), bytes });
    }

    /// Like [`Self::set`], but puts the key right after `previous_key`. The order of the keys is a part of an engine's
    /// bytes, which stay the same from one version to the next.
    pub fn set_after<T: Field>(&mut self, previous_key: &str, key: &str, value: T) {
        self.set(key, value);
        if let Some(previous) =
            self.entries.iter().position(|entry| entry.key.as_deref() == Some(previous_key))
        {
            self.entries[previous + 1..].rotate_right(1);
        }
    }

    pub fn remove(&mut self, key: &str) {
        self.entries.retain(|entry| entry.key.as_deref() != Some(key));
    }

    /// Adds a key with its value, as another file has encoded them.
    pub fn copy(&mut self, bytes: &[u8]) {
        self.entries.push(EncodedEntry { key: None, bytes: bytes.to_vec() });
    }

    /// Where the last value ends in the file.
    pub fn end(&self) -> usize {
        START_BYTES + self.entries.iter().map(|entry| entry.bytes.len()).sum::<usize>()
    }

    /// All that comes before the first tensor's data.
    pub fn into_header(self, tensors: &[Entry], alignment: usize) -> Vec<u8> {
        let mut out = b"GGUF".to_vec();
        3u32.write(&mut out);
        (tensors.len() as u64).write(&mut out);
        (self.entries.len() as u64).write(&mut out);
        for entry in self.entries {
            out.extend(entry.bytes);
        }
        for tensor in tensors {
            tensor.name.write(&mut out);
            (tensor.dimensions.len() as u32).write(&mut out);
            for size in &tensor.dimensions {
                size.write(&mut out);
            }
            tensor.ggml_type.write(&mut out);
            tensor.offset.write(&mut out);
        }
        out.resize(out.len().next_multiple_of(alignment), 0);
        out
    }
}
