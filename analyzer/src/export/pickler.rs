//! Writes a pickle of plain data, in the opcodes that PyTorch's viewer reads in the browser.

use rustc_hash::FxHashMap;

pub(super) struct Pickler<'a> {
    bytes: Vec<u8>,
    texts: FxHashMap<&'a str, Memo>,
    memos: u32,
}

/// Names a value that was written before.
#[derive(Clone, Copy)]
pub(super) struct Memo(u32);

impl<'a> Pickler<'a> {
    pub fn new() -> Self {
        Self { bytes: b"\x80\x04".to_vec(), texts: FxHashMap::default(), memos: 0 }
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.bytes.push(b'.');
        self.bytes
    }

    pub fn integer(&mut self, number: u64) -> &mut Self {
        match (u8::try_from(number), i32::try_from(number)) {
            (Ok(byte), _) => self.put(b"K", &[byte]),
            (_, Ok(word)) => self.put(b"J", &word.to_le_bytes()),
            _ => {
                // The top bit is the sign.
                let length = (u64::BITS - number.leading_zeros()) as usize / 8 + 1;
                self.put(&[0x8a, length as u8], &u128::from(number).to_le_bytes()[..length])
            }
        }
    }

    pub fn boolean(&mut self, value: bool) -> &mut Self {
        self.put(if value { b"\x88" } else { b"\x89" }, &[])
    }

    pub fn text(&mut self, text: &'a str) -> &mut Self {
        if let Some(&memo) = self.texts.get(text) {
            return self.recall(memo);
        }
        let memo =
            self.put(b"X", &(text.len() as u32).to_le_bytes()).put(text.as_bytes(), &[]).remember();
        self.texts.insert(text, memo);
        self
    }

    pub fn pair(&mut self, first: u64, second: u64) -> &mut Self {
        self.integer(first).integer(second).put(b"\x86", &[])
    }

    pub fn begin_list(&mut self) -> &mut Self {
        self.put(b"](", &[])
    }

    pub fn end_list(&mut self) -> &mut Self {
        self.put(b"e", &[])
    }

    /// Keys and values follow in turn.
    pub fn begin_dict(&mut self) -> &mut Self {
        self.put(b"}(", &[])
    }

    pub fn end_dict(&mut self) -> &mut Self {
        self.put(b"u", &[])
    }

    /// Remembers the value just written.
    pub fn remember(&mut self) -> Memo {
        self.put(b"\x94", &[]).memos += 1;
        Memo(self.memos - 1)
    }

    pub fn recall(&mut self, Memo(index): Memo) -> &mut Self {
        match u8::try_from(index) {
            Ok(byte) => self.put(b"h", &[byte]),
            Err(_) => self.put(b"j", &index.to_le_bytes()),
        }
    }

    fn put(&mut self, opcode: &[u8], argument: &[u8]) -> &mut Self {
        self.bytes.extend(opcode);
        self.bytes.extend(argument);
        self
    }
}
