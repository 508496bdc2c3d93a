//! The few values that a checkpoint of `torch.save` is made of, in protocol 2.

use safetensors::Dtype;
use serde_json::{Map, Value};

use super::tensor::Tensor;

pub struct Pickle(Vec<u8>);

impl Pickle {
    /// The whole pickle of the value that `write` adds.
    pub fn of(write: impl FnOnce(&mut Self)) -> Vec<u8> {
        let mut pickle = Self(vec![0x80, 2]);
        write(&mut pickle);
        pickle.add(b".");
        pickle.0
    }

    fn add(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend(bytes);
        self
    }

    pub fn text(&mut self, text: &str) -> &mut Self {
        self.add(b"X").add(&(text.len() as u32).to_le_bytes()).add(text.as_bytes())
    }

    fn integer(&mut self, number: usize) -> &mut Self {
        self.add(&[0x8a, 8]).add(&(number as u64).to_le_bytes())
    }

    fn global(&mut self, module: &str, name: &str) -> &mut Self {
        self.add(format!("c{module}\n{name}\n").as_bytes())
    }

    fn sizes(&mut self, sizes: impl Iterator<Item = usize>) -> &mut Self {
        sizes.fold(self.add(b"("), Self::integer).add(b"t")
    }

    /// `write` adds keys and values in turn.
    pub fn dictionary(&mut self, write: impl FnOnce(&mut Self)) -> &mut Self {
        write(self.add(b"}("));
        self.add(b"u")
    }

    /// Anything but a text, a switch or a number becomes `None`.
    pub fn scalar(&mut self, value: &Value) -> &mut Self {
        match (value, value.as_u64(), value.as_f64()) {
            (Value::String(text), ..) => self.text(text),
            (Value::Bool(flag), ..) => self.add(&[if *flag { 0x88 } else { 0x89 }]),
            (_, Some(number), _) => self.integer(number as usize),
            (.., Some(number)) => self.add(b"G").add(&number.to_be_bytes()),
            _ => self.add(b"N"),
        }
    }

    pub fn namespace(&mut self, fields: &Map<String, Value>) -> &mut Self {
        self.global("argparse", "Namespace").add(b")\x81");
        self.dictionary(|own| fields.iter().for_each(|(key, value)| _ = own.text(key).scalar(value)))
            .add(b"b")
    }

    /// A tensor of floats that fills the storage with this index.
    pub fn tensor(&mut self, Tensor { dtype, shape, .. }: &Tensor, storage: usize) -> &mut Self {
        let kind = match dtype {
            Dtype::F16 => "HalfStorage",
            Dtype::BF16 => "BFloat16Storage",
            _ => "FloatStorage",
        };
        let after = |axis: usize| shape[axis..].iter().product();
        self.global("torch._utils", "_rebuild_tensor_v2").add(b"((");
        self.text("storage").global("torch", kind).text(&storage.to_string()).text("cpu").integer(after(0));
        self.add(b"tQ").integer(0).sizes(shape.iter().copied()).sizes((1..=shape.len()).map(after));
        self.add(b"\x89").global("collections", "OrderedDict").add(b")RtR")
    }
}
