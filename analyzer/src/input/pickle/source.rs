//! A window that slides over the input, so that a large pickle is never in memory whole.

use super::Error;
use std::io::{ErrorKind, Read};

const WINDOW_BYTES: usize = 128 << 10;

pub(super) struct Source<'a> {
    reader: &'a mut dyn Read,
    window: Vec<u8>,
    position: usize,
    /// Bytes that came before the window.
    passed: u64,
}

impl<'a> Source<'a> {
    pub fn new(reader: &'a mut dyn Read) -> Self {
        Self { reader, window: Vec::new(), position: 0, passed: 0 }
    }

    pub fn offset(&self) -> u64 {
        self.passed + self.position as u64
    }

    /// What can be had without reading.
    #[inline(always)]
    pub fn ready(&self) -> &[u8] {
        &self.window[self.position..]
    }

    #[inline(always)]
    pub fn skip(&mut self, count: usize) {
        self.position += count;
    }

    #[inline(always)]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N)?);
        Ok(array)
    }

    #[inline(always)]
    pub fn take(&mut self, count: usize) -> Result<&[u8], Error> {
        if self.window.len() - self.position < count {
            self.refill(count)?;
        }
        self.position += count;
        Ok(&self.window[self.position - count..self.position])
    }

    /// Skips the padding that editors and tape formats add, and says whether anything follows.
    pub fn has_more(&mut self) -> Result<bool, Error> {
        loop {
            match self.array() {
                Ok([b'\0' | b'\n' | b'\r']) => {}
                Ok(_) => break,
                Err(Error::Truncated(_)) => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        self.position -= 1;
        Ok(true)
    }

    /// The text up to the next line end, or its first 200 bytes.
    pub fn line(&mut self) -> Result<String, Error> {
        let mut line = Vec::new();
        while let [byte] = self.array()?
            && byte != b'\n'
            && line.len() < 200
        {
            line.push(byte);
        }
        Ok(String::from_utf8_lossy(&line).into_owned())
    }

    #[cold]
    fn refill(&mut self, wanted: usize) -> Result<(), Error> {
        let mut filled = self.window.len() - self.position;
        self.window.copy_within(self.position.., 0);
        self.passed = self.offset();
        self.position = 0;
        self.window.resize(wanted.max(WINDOW_BYTES), 0);
        while filled < wanted {
            match self.reader.read(&mut self.window[filled..]) {
                Ok(0) => return Err(Error::Truncated(self.passed + filled as u64)),
                Ok(count) => filled += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
        self.window.truncate(filled);
        Ok(())
    }
}
