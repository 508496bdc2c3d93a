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
    count: u64,
    bytes: Vec<u8>,
}

impl Metadata {
    pub fn set<T: Field>(&mut self, key: &str, value: T) {
        self.count += 1;
        key.write(&mut self.bytes);
        T::TYPE.write(&mut self.bytes);
        value.write(&mut self.bytes);
    }

    /// Adds a key with its value, as another file has encoded them.
    pub fn copy(&mut self, bytes: &[u8]) {
        self.count += 1;
        self.bytes.extend(bytes);
    }

    /// Where the last value ends in the file.
    pub fn end(&self) -> usize {
        START_BYTES + self.bytes.len()
    }

    /// All that comes before the first tensor's data.
    pub fn into_header(self, tensors: &[Entry], alignment: usize) -> Vec<u8> {
        let mut out = b"GGUF".to_vec();
        3u32.write(&mut out);
        (tensors.len() as u64).write(&mut out);
        self.count.write(&mut out);
        out.extend(self.bytes);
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
