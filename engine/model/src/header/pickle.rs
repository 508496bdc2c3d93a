//! Reads a pickle as data. Nothing that it names is ever called: a call stays a record of its name and arguments.

use std::collections::HashMap;

use super::cursor::Cursor;

/// The limit for the instructions of one pickle. A tensor takes about 25.
const MAX_STEPS: usize = 1 << 21;

/// The instructions that a table of tensors needs, under their names in Python's `pickletools`.
mod opcode {
    pub const PROTO: u8 = 0x80;
    pub const FRAME: u8 = 0x95;
    pub const STOP: u8 = b'.';
    pub const MARK: u8 = b'(';
    pub const BINPUT: u8 = b'q';
    pub const LONG_BINPUT: u8 = b'r';
    pub const MEMOIZE: u8 = 0x94;
    pub const BINGET: u8 = b'h';
    pub const LONG_BINGET: u8 = b'j';
    pub const BUILD: u8 = b'b';
    pub const APPEND: u8 = b'a';
    pub const APPENDS: u8 = b'e';
    pub const SETITEM: u8 = b's';
    pub const SETITEMS: u8 = b'u';
    pub const NONE: u8 = b'N';
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const BINFLOAT: u8 = b'G';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const BININT: u8 = b'J';
    pub const LONG1: u8 = 0x8a;
    pub const SHORT_BINUNICODE: u8 = 0x8c;
    pub const SHORT_BINSTRING: u8 = b'U';
    pub const SHORT_BINBYTES: u8 = b'C';
    pub const BINUNICODE: u8 = b'X';
    pub const BINSTRING: u8 = b'T';
    pub const BINBYTES: u8 = b'B';
    pub const EMPTY_TUPLE: u8 = b')';
    pub const EMPTY_LIST: u8 = b']';
    pub const EMPTY_DICT: u8 = b'}';
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE2: u8 = 0x86;
    pub const TUPLE3: u8 = 0x87;
    pub const TUPLE: u8 = b't';
    pub const GLOBAL: u8 = b'c';
    pub const STACK_GLOBAL: u8 = 0x93;
    pub const REDUCE: u8 = b'R';
    pub const NEWOBJ: u8 = 0x81;
    pub const BINPERSID: u8 = b'Q';
}

/// An index into [`Pickle::values`]. A value that is used twice is not copied, so no pickle can blow up in memory.
pub type ValueId = usize;

pub enum PickleValue {
    /// `None`, a boolean or a float. No table of tensors depends on those.
    Ignored,
    Integer(i64),
    Text(String),
    /// A Python name, as `module.name`.
    Global(String),
    /// A tuple or a list.
    Sequence(Vec<ValueId>),
    /// Its keys and values alternate.
    Dict(Vec<ValueId>),
    Call {
        function: ValueId,
        arguments: ValueId,
    },
    /// A reference to data that is stored outside the pickle.
    Persistent(ValueId),
}

/// A parsed pickle.
pub struct Pickle {
    pub values: Vec<PickleValue>,
    /// The value that was pickled.
    pub root: ValueId,
}

impl Pickle {
    /// Reads one pickle, and leaves the cursor after it.
    pub fn read(cursor: &mut Cursor) -> Result<Self, String> {
        let mut machine = StackMachine::default();
        for _ in 0..MAX_STEPS {
            let code = cursor.read_uint(1)? as u8;
            if code == opcode::STOP {
                let root = machine.pop()?;
                return Ok(Self { values: machine.values, root });
            }
            machine.execute(code, cursor)?;
        }
        Err(format!("its pickle has more than the limit of {MAX_STEPS} steps"))
    }

    pub fn as_text(&self, id: ValueId) -> Option<&str> {
        if let PickleValue::Text(text) = &self.values[id] { Some(text) } else { None }
    }

    pub fn as_global(&self, id: ValueId) -> Option<&str> {
        if let PickleValue::Global(name) = &self.values[id] { Some(name) } else { None }
    }

    pub fn as_usize(&self, id: ValueId) -> Option<usize> {
        if let PickleValue::Integer(number) = self.values[id] { number.try_into().ok() } else { None }
    }

    pub fn as_sequence(&self, id: ValueId) -> Option<&[ValueId]> {
        if let PickleValue::Sequence(items) = &self.values[id] { Some(items) } else { None }
    }

    /// The name of the called function, and its arguments.
    pub fn as_call(&self, id: ValueId) -> Option<(&str, &[ValueId])> {
        let PickleValue::Call { function, arguments } = self.values[id] else { return None };
        Some((self.as_global(function)?, self.as_sequence(arguments)?))
    }
}

/// The state of the machine whose instructions a pickle consists of.
#[derive(Default)]
struct StackMachine {
    values: Vec<PickleValue>,
    stack: Vec<ValueId>,
    /// The height of the stack at each `MARK` that is still open.
    marks: Vec<usize>,
    memo: HashMap<u64, ValueId>,
}

impl StackMachine {
    fn execute(&mut self, code: u8, cursor: &mut Cursor) -> Result<(), String> {
        use opcode::*;
        match code {
            // The protocol's version and a frame's length are skipped, since parsing needs neither.
            PROTO => _ = cursor.take(1)?,
            FRAME => _ = cursor.take(8)?,
            MARK => self.marks.push(self.stack.len()),
            BINPUT => self.memoize(cursor.read_uint(1)?)?,
            LONG_BINPUT => self.memoize(cursor.read_uint(4)?)?,
            MEMOIZE => self.memoize(self.memo.len() as u64)?,
            BINGET => self.push_memoized(cursor.read_uint(1)?)?,
            LONG_BINGET => self.push_memoized(cursor.read_uint(4)?)?,
            // An object's state says nothing about tensors.
            BUILD => _ = self.pop()?,
            APPEND => self.move_into_container(1)?,
            SETITEM => self.move_into_container(2)?,
            APPENDS | SETITEMS => {
                let count = self.close_mark()?;
                self.move_into_container(count)?;
            }
            _ => {
                let value = self.make_value(code, cursor)?;
                self.stack.push(self.values.len());
                self.values.push(value);
            }
        }
        Ok(())
    }

    /// Executes an instruction that makes a new value.
    fn make_value(&mut self, code: u8, cursor: &mut Cursor) -> Result<PickleValue, String> {
        use PickleValue::*;
        use opcode::*;
        Ok(match code {
            NONE | NEWTRUE | NEWFALSE => Ignored,
            BINFLOAT => {
                cursor.take(8)?;
                Ignored
            }
            BININT1 => Integer(cursor.read_uint(1)? as i64),
            BININT2 => Integer(cursor.read_uint(2)? as i64),
            BININT => Integer((cursor.read_uint(4)? as i32).into()),
            LONG1 => {
                let length = cursor.read_uint(1)?;
                Integer(cursor.read_uint(length)? as i64)
            }
            SHORT_BINUNICODE | SHORT_BINSTRING | SHORT_BINBYTES => Text(cursor.read_string(1)?),
            BINUNICODE | BINSTRING | BINBYTES => Text(cursor.read_string(4)?),
            EMPTY_TUPLE | EMPTY_LIST => Sequence(Vec::new()),
            TUPLE1 => Sequence(self.pop_many(1)?),
            TUPLE2 => Sequence(self.pop_many(2)?),
            TUPLE3 => Sequence(self.pop_many(3)?),
            TUPLE => {
                let count = self.close_mark()?;
                Sequence(self.pop_many(count)?)
            }
            EMPTY_DICT => Dict(Vec::new()),
            GLOBAL => Global(format!("{:.100}.{:.100}", cursor.read_line()?, cursor.read_line()?)),
            STACK_GLOBAL => {
                let name = self.pop()?;
                let module = self.pop()?;
                match (&self.values[module], &self.values[name]) {
                    (Text(module), Text(name)) => Global(format!("{module:.100}.{name:.100}")),
                    _ => return Err(damaged()),
                }
            }
            REDUCE | NEWOBJ => {
                let arguments = self.pop()?;
                let function = self.pop()?;
                match &self.values[function] {
                    Global(name) if name == "collections.OrderedDict" => Dict(Vec::new()),
                    _ => Call { function, arguments },
                }
            }
            BINPERSID => Persistent(self.pop()?),
            _ => {
                return Err(format!(
                    "its pickle has the instruction {code:#04x}, which no table of tensors needs"
                ));
            }
        })
    }

    fn memoize(&mut self, key: u64) -> Result<(), String> {
        let top = self.stack.last().ok_or_else(damaged)?;
        self.memo.insert(key, *top);
        Ok(())
    }

    fn push_memoized(&mut self, key: u64) -> Result<(), String> {
        let id = self.memo.get(&key).ok_or_else(damaged)?;
        self.stack.push(*id);
        Ok(())
    }

    fn pop(&mut self) -> Result<ValueId, String> {
        self.stack.pop().ok_or_else(damaged)
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<ValueId>, String> {
        let first = self.stack.len().checked_sub(count).ok_or_else(damaged)?;
        Ok(self.stack.split_off(first))
    }

    /// Removes the last mark, and returns how many values were pushed since.
    fn close_mark(&mut self) -> Result<usize, String> {
        let mark = self.marks.pop().ok_or_else(damaged)?;
        self.stack.len().checked_sub(mark).ok_or_else(damaged)
    }

    /// Moves the top `count` values into the list or dictionary below them.
    fn move_into_container(&mut self, count: usize) -> Result<(), String> {
        let new_items = self.pop_many(count)?;
        let container = *self.stack.last().ok_or_else(damaged)?;
        match &mut self.values[container] {
            PickleValue::Sequence(items) | PickleValue::Dict(items) => items.extend(new_items),
            _ => return Err(damaged()),
        }
        Ok(())
    }
}

fn damaged() -> String {
    "its pickle is damaged".into()
}
