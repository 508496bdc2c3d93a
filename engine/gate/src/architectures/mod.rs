//! What the gate expects of the GGUF of each of llama.cpp's architectures that differs from the usual.

use enginery_model::Description;

use crate::architecture::Architecture;

struct Standard;

impl Architecture for Standard {}

pub fn of(_model: &Description) -> &'static dyn Architecture {
    &Standard
}
