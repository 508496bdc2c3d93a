//! Writes the few kinds of value that a checkpoint of `torch.save` is made of, in Python's pickle protocol 2.

use safetensors::Dtype;
use serde_json::{Map, Value};

use super::tensor::ExportTensor;

// These are pickle's opcodes, under the names that Python's `pickletools` gives them.
const PROTO_2: &[u8] = b"\x80\x02";
const STOP: &[u8] = b".";
const MARK: &[u8] = b"(";
const TUPLE: &[u8] = b"t";
const EMPTY_TUPLE: &[u8] = b")";
const EMPTY_DICT: &[u8] = b"}";
const SETITEMS: &[u8] = b"u";
const BINUNICODE: &[u8] = b"X";
const LONG1: &[u8] = b"\x8a";
const BINFLOAT: &[u8] = b"G";
const NONE: &[u8] = b"N";
const NEWTRUE: &[u8] = b"\x88";
const NEWFALSE: &[u8] = b"\x89";
const NEWOBJ: &[u8] = b"\x81";
const BUILD: &[u8] = b"b";
const BINPERSID: &[u8] = b"Q";
const REDUCE: &[u8] = b"R";

pub struct PickleWriter(Vec<u8>);

impl PickleWriter {
    /// Returns the whole pickle of the value that `write` adds.
    pub fn build(write: impl FnOnce(&mut Self)) -> Vec<u8> {
        let mut pickle = Self(PROTO_2.to_vec());
        write(&mut pickle);
        pickle.add(STOP);
        pickle.0
    }

    fn add(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend(bytes);
        self
    }

    pub fn text(&mut self, text: &str) -> &mut Self {
        self.add(BINUNICODE).add(&(text.len() as u32).to_le_bytes()).add(text.as_bytes())
    }

    fn integer(&mut self, number: usize) -> &mut Self {
        // The opcode is followed by the integer's length in bytes.
        self.add(LONG1).add(&[8]).add(&(number as u64).to_le_bytes())
    }

    fn global(&mut self, module: &str, name: &str) -> &mut Self {
        self.add(format!("c{module}\n{name}\n").as_bytes())
    }

    fn integer_tuple(&mut self, sizes: impl Iterator<Item = usize>) -> &mut Self {
        self.add(MARK);
        for size in sizes {
            self.integer(size);
        }
        self.add(TUPLE)
    }

    /// `write` adds keys and values in turn.
    pub fn dictionary(&mut self, write: impl FnOnce(&mut Self)) -> &mut Self {
        write(self.add(EMPTY_DICT).add(MARK));
        self.add(SETITEMS)
    }

    /// Anything but a string, a boolean or a number becomes `None`.
    pub fn scalar(&mut self, value: &Value) -> &mut Self {
        match (value, value.as_u64(), value.as_f64()) {
            (Value::String(text), ..) => self.text(text),
            (Value::Bool(flag), ..) => self.add(if *flag { NEWTRUE } else { NEWFALSE }),
            (_, Some(number), _) => self.integer(number as usize),
            (.., Some(number)) => self.add(BINFLOAT).add(&number.to_be_bytes()),
            _ => self.add(NONE),
        }
    }

    pub fn namespace(&mut self, fields: &Map<String, Value>) -> &mut Self {
        self.global("argparse", "Namespace").add(EMPTY_TUPLE).add(NEWOBJ);
        self.dictionary(|entries| {
            for (key, value) in fields {
                entries.text(key).scalar(value);
            }
        });
        self.add(BUILD)
    }

    /// A tensor of floats that fills the storage with this index.
    pub fn tensor(&mut self, ExportTensor { dtype, shape, .. }: &ExportTensor, storage: usize) -> &mut Self {
        let kind = match dtype {
            Dtype::F16 => "HalfStorage",
            Dtype::BF16 => "BFloat16Storage",
            _ => "FloatStorage",
        };
        let elements_from = |axis: usize| shape[axis..].iter().product();
        self.global("torch._utils", "_rebuild_tensor_v2").add(MARK).add(MARK);
        self.text("storage")
            .global("torch", kind)
            .text(&storage.to_string())
            .text("cpu")
            .integer(elements_from(0));
        self.add(TUPLE).add(BINPERSID);
        // The storage is followed by the offset in it, the shape, the strides, `requires_grad` and the hooks.
        self.integer(0)
            .integer_tuple(shape.iter().copied())
            .integer_tuple((1..=shape.len()).map(elements_from));
        self.add(NEWFALSE).global("collections", "OrderedDict").add(EMPTY_TUPLE).add(REDUCE);
        self.add(TUPLE).add(REDUCE)
    }
}
