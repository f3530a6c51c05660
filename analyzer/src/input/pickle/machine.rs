//! The pickle stack machine, without the opcodes that build objects.
//! Opcodes are named as in CPython's `Lib/pickletools.py`.

use super::source::Source;
use super::{
    Error, MAX_MEMORY_BYTES, MAX_NESTING, MAX_STACK_VALUES, MAX_TEXT_BYTES, Pickle, Value,
};
use std::io::Read;

const MARK: u8 = b'(';
const STOP: u8 = b'.';
const POP: u8 = b'0';
const POP_MARK: u8 = b'1';
const DUP: u8 = b'2';
const BINBYTES: u8 = b'B';
const SHORT_BINBYTES: u8 = b'C';
const BINFLOAT: u8 = b'G';
const INT: u8 = b'I';
const BININT: u8 = b'J';
const BININT1: u8 = b'K';
const BININT2: u8 = b'M';
const NONE: u8 = b'N';
const BINPERSID: u8 = b'Q';
const BINSTRING: u8 = b'T';
const SHORT_BINSTRING: u8 = b'U';
const BINUNICODE: u8 = b'X';
const EMPTY_LIST: u8 = b']';
const EMPTY_TUPLE: u8 = b')';
const EMPTY_DICT: u8 = b'}';
const APPEND: u8 = b'a';
const GLOBAL: u8 = b'c';
const APPENDS: u8 = b'e';
const BINGET: u8 = b'h';
const INST: u8 = b'i';
const LONG_BINGET: u8 = b'j';
const BINPUT: u8 = b'q';
const LONG_BINPUT: u8 = b'r';
const SETITEM: u8 = b's';
const TUPLE: u8 = b't';
const SETITEMS: u8 = b'u';
const PROTO: u8 = 0x80;
const TUPLE1: u8 = 0x85;
const TUPLE3: u8 = 0x87;
const NEWTRUE: u8 = 0x88;
const NEWFALSE: u8 = 0x89;
const LONG1: u8 = 0x8a;
const LONG4: u8 = 0x8b;
const SHORT_BINUNICODE: u8 = 0x8c;
const BINUNICODE8: u8 = 0x8d;
const BINBYTES8: u8 = 0x8e;
const EMPTY_SET: u8 = 0x8f;
const ADDITEMS: u8 = 0x90;
const FROZENSET: u8 = 0x91;
const STACK_GLOBAL: u8 = 0x93;
const MEMOIZE: u8 = 0x94;
const FRAME: u8 = 0x95;
const BYTEARRAY8: u8 = 0x96;

/// Limits are checked after this much input, which can add only a few megabytes.
const CHECK_EVERY_BYTES: u64 = 64 << 10;
/// Picklers number their memo in order; Python 2's began at 1.
const MAX_MEMO_GAP: usize = 16;

/// The pickles in a stream: a file that was opened for appending holds several. An error is the last.
pub(crate) struct Pickles<'a>(Option<Source<'a>>);

impl<'a> Pickles<'a> {
    pub fn new(reader: &'a mut dyn Read) -> Self {
        Self(Some(Source::new(reader)))
    }

    fn read(&mut self, mut source: Source<'a>) -> Result<Option<Pickle>, Error> {
        if source.offset() > 0 && !source.has_more()? {
            return Ok(None);
        }
        let (stack, marks, memo) = Default::default();
        let mut machine = Machine { source, pickle: Pickle::new(), stack, marks, memo };
        loop {
            let next_check = machine.source.offset() + CHECK_EVERY_BYTES;
            while machine.source.offset() < next_check {
                machine.push_operands();
                match machine.source.array()? {
                    [STOP] => {
                        machine.pickle.root = machine.top()?;
                        self.0 = Some(machine.source);
                        return Ok(Some(machine.pickle));
                    }
                    [opcode] => machine.step(opcode)?,
                }
            }
            machine.check_limits()?;
        }
    }
}

impl Iterator for Pickles<'_> {
    type Item = Result<Pickle, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let source = self.0.take()?;
        self.read(source).transpose()
    }
}

struct Machine<'a> {
    source: Source<'a>,
    pickle: Pickle,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Value>,
}

impl Machine<'_> {
    /// Nine in ten of a snapshot's opcodes only push a reference or a number. This takes a run of
    /// them with one bounds check each, and leaves anything unusual to `step`.
    #[inline(always)]
    fn push_operands(&mut self) {
        let ready = self.source.ready();
        let mut rest = ready;
        while let Some(&[opcode, a, b, c, d, e, f, g, h, _]) = rest.first_chunk() {
            let (value, length) = match (opcode, a) {
                (BINGET, _) => (self.memo.get(usize::from(a)).copied(), 2),
                (LONG_BINGET, _) => {
                    (self.memo.get(u32::from_le_bytes([a, b, c, d]) as usize).copied(), 5)
                }
                (BININT1, _) => (Some(Value::small(a.into())), 2),
                // Addresses take six bytes and times seven.
                (LONG1, 6) if g < 0x80 => {
                    (Some(self.pickle.new_integer(u64::from_le_bytes([b, c, d, e, f, g, 0, 0]))), 8)
                }
                (LONG1, 7) if h < 0x80 => {
                    (Some(self.pickle.new_integer(u64::from_le_bytes([b, c, d, e, f, g, h, 0]))), 9)
                }
                _ => break,
            };
            let Some(value) = value else { break };
            self.stack.push(value);
            rest = &rest[length..];
        }
        let used = ready.len() - rest.len();
        self.source.skip(used);
    }

    #[inline(always)]
    fn step(&mut self, opcode: u8) -> Result<(), Error> {
        let value = match opcode {
            MARK if self.marks.len() == MAX_NESTING => {
                return Err(over("levels of nesting", MAX_NESTING as u64));
            }
            MARK => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            MEMOIZE => {
                self.memo.push(self.top()?);
                return Ok(());
            }
            BINPUT | LONG_BINPUT => {
                let index = self.unsigned(if opcode == BINPUT { 1 } else { 4 })?;
                return self.remember(index as usize);
            }
            BINGET | LONG_BINGET => {
                let index = self.unsigned(if opcode == BINGET { 1 } else { 4 })? as usize;
                *self.memo.get(index).ok_or_else(|| self.malformed("a reference to nothing"))?
            }
            APPENDS | ADDITEMS | SETITEMS => {
                let from = self.mark()?;
                return self.fill(from, opcode == SETITEMS);
            }
            APPEND => return self.fill(self.last(1)?, false),
            SETITEM => return self.fill(self.last(2)?, true),
            EMPTY_DICT => self.pickle.new_dict(),
            EMPTY_LIST | EMPTY_TUPLE | EMPTY_SET => self.pickle.new_list(),
            TUPLE1..=TUPLE3 => self.tuple(self.last(usize::from(opcode - TUPLE1) + 1)?),
            TUPLE | FROZENSET => {
                let from = self.mark()?;
                self.tuple(from)
            }
            SHORT_BINUNICODE | SHORT_BINSTRING => self.text(1)?,
            BINUNICODE | BINSTRING => self.text(4)?,
            BINUNICODE8 => self.text(8)?,
            BININT1 => Value::small(self.unsigned(1)? as u16),
            BININT2 => Value::small(self.unsigned(2)? as u16),
            BININT => {
                let number = i32::from_le_bytes(self.source.array()?);
                self.pickle.new_integer(i64::from(number) as u64)
            }
            LONG1 => self.long(1)?,
            NEWTRUE | NEWFALSE => Value::small((opcode == NEWTRUE).into()),
            _ => return self.rare_step(opcode),
        };
        self.stack.push(value);
        Ok(())
    }

    #[inline(never)]
    fn rare_step(&mut self, opcode: u8) -> Result<(), Error> {
        let value = match opcode {
            PROTO => {
                let [version] = self.source.array()?;
                return (2..=5).contains(&version).then_some(()).ok_or(Error::Protocol(version));
            }
            FRAME => return self.source.take(8).map(drop),
            POP | POP_MARK => {
                let from = if opcode == POP { self.last(1)? } else { self.mark()? };
                self.stack.truncate(from);
                return Ok(());
            }
            DUP => self.top()?,
            NONE => Value::NONE,
            BINFLOAT => self.pickle.new_float(u64::from_be_bytes(self.source.array()?)),
            LONG4 => self.long(4)?,
            INT => match self.source.line()?.parse::<i64>() {
                Ok(number) => self.pickle.new_integer(number as u64),
                Err(_) => return Err(self.malformed("a bad number")),
            },
            SHORT_BINBYTES => self.bytes(1)?,
            BINBYTES => self.bytes(4)?,
            BINBYTES8 | BYTEARRAY8 => self.bytes(8)?,
            GLOBAL | INST => return Err(object(&self.source.line()?, &self.source.line()?)),
            STACK_GLOBAL => {
                let names = &self.stack[self.last(2)?..];
                let name = |index: usize| self.pickle.text(names[index]).unwrap_or("?");
                return Err(object(name(0), name(1)));
            }
            BINPERSID => return Err(Error::Object("a reference to outside storage".into())),
            _ => return Err(self.malformed("an opcode that builds no plain data")),
        };
        self.stack.push(value);
        Ok(())
    }

    fn check_limits(&self) -> Result<(), Error> {
        if self.stack.len() > MAX_STACK_VALUES {
            return Err(over("loose values", MAX_STACK_VALUES as u64));
        }
        if self.pickle.memory_bytes() + size_of_val(&*self.memo) > MAX_MEMORY_BYTES {
            return Err(over("bytes of memory", MAX_MEMORY_BYTES as u64));
        }
        Ok(())
    }

    #[cold]
    fn malformed(&self, what: &'static str) -> Error {
        Error::Malformed { offset: self.source.offset(), what }
    }

    /// Where the last `count` values begin.
    #[inline(always)]
    fn last(&self, count: usize) -> Result<usize, Error> {
        self.stack.len().checked_sub(count).ok_or_else(|| self.malformed("a value is missing"))
    }

    #[inline(always)]
    fn top(&self) -> Result<Value, Error> {
        Ok(self.stack[self.last(1)?])
    }

    #[inline(always)]
    fn mark(&mut self) -> Result<usize, Error> {
        let mark = self.marks.pop().filter(|&mark| mark <= self.stack.len());
        mark.ok_or_else(|| self.malformed("a mark is missing"))
    }

    fn remember(&mut self, index: usize) -> Result<(), Error> {
        if index > self.memo.len() + MAX_MEMO_GAP {
            return Err(self.malformed("a reference is numbered out of order"));
        }
        if index >= self.memo.len() {
            self.memo.resize(index + 1, Value::NONE);
        }
        self.memo[index] = self.top()?;
        Ok(())
    }

    /// Moves the values at `from` and above into the container below them.
    fn fill(&mut self, from: usize, pairs: bool) -> Result<(), Error> {
        let (below, items) = self.stack.split_at(from);
        let filled = below.last().and_then(|&target| match pairs {
            true => self.pickle.update(target, items),
            false => self.pickle.extend(target, items),
        });
        self.stack.truncate(from);
        filled.ok_or_else(|| self.malformed("items do not fit their container"))
    }

    fn tuple(&mut self, from: usize) -> Value {
        let tuple = self.pickle.new_list();
        self.pickle.extend(tuple, &self.stack[from..]);
        self.stack.truncate(from);
        tuple
    }

    #[inline(always)]
    fn unsigned(&mut self, width: usize) -> Result<u64, Error> {
        Ok(self.source.take(width)?.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
    }

    #[inline(always)]
    fn length(&mut self, width: usize) -> Result<usize, Error> {
        match self.unsigned(width)? {
            length @ ..=MAX_TEXT_BYTES => Ok(length as usize),
            _ => Err(over("bytes in one string", MAX_TEXT_BYTES)),
        }
    }

    #[inline(always)]
    fn text(&mut self, width: usize) -> Result<Value, Error> {
        let length = self.length(width)?;
        Ok(self.pickle.new_text(self.source.take(length)?))
    }

    fn bytes(&mut self, width: usize) -> Result<Value, Error> {
        let length = self.length(width)?;
        self.source.take(length).map(|_| Value::NONE)
    }

    fn long(&mut self, width: usize) -> Result<Value, Error> {
        let length = self.length(width)?;
        let bytes = match self.source.take(length)? {
            // From 2^63 on, an unsigned number needs a ninth byte for its sign.
            [bytes @ .., 0] if bytes.len() == 8 => bytes,
            bytes if bytes.len() <= 8 => bytes,
            _ => return Ok(Value::NONE),
        };
        let sign = if bytes.last().is_some_and(|&byte| byte >= 0x80) { u64::MAX } else { 0 };
        let number = bytes.iter().rev().fold(sign, |sum, &byte| sum << 8 | u64::from(byte));
        Ok(self.pickle.new_integer(number))
    }
}

fn over(what: &'static str, limit: u64) -> Error {
    Error::OverLimit { what, limit }
}

fn object(module: &str, name: &str) -> Error {
    Error::Object(format!("{module}.{name}").escape_debug().take(200).collect())
}
