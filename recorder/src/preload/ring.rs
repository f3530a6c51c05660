//! The memory that the job's processes share with the recorder, and the reading side of its ring.
//!
//! It is a System V segment, since that needs no descriptor, which a job may close, and no file,
//! which may be left behind or find its disk full. The job could overwrite any of it, so nothing
//! read from it is trusted with a bound.

use super::shared::{self, Plan};
use crate::job::Owner;
use nix::errno::Errno;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

const WORD_BYTES: u64 = size_of::<u64>() as u64;
const CELL_BYTES: u64 = shared::CELL_BYTES as u64;
const RING_OFFSET: usize = shared::RING_OFFSET as usize;
const _: () = assert!(size_of::<shared::Shared>() <= RING_OFFSET);

pub struct Segment {
    id: i32,
    token: u64,
    words: &'static [AtomicU64],
}

pub struct Control<'a> {
    pub closed: &'a AtomicU64,
    pub generation: &'a AtomicU64,
    pub totals_round: &'a AtomicU64,
    pub lost: &'a AtomicU64,
    pub strangers: &'a AtomicU64,
    head: &'a AtomicU64,
}

fn free_label(position: u64) -> u64 {
    position ^ (u64::from(shared::FREE_PATTERN_HIGH) << 32 | u64::from(shared::FREE_PATTERN_LOW))
}

/// Lets the job's user attach. The recorder stays its creator.
fn give(id: i32, owner: &Owner) -> nix::Result<()> {
    // SAFETY: the structure holds only integers, and the kernel fills and then reads just that one.
    unsafe {
        let mut state: libc::shmid_ds = std::mem::zeroed();
        Errno::result(libc::shmctl(id, libc::IPC_STAT, &mut state))?;
        (state.shm_perm.uid, state.shm_perm.gid) = (owner.uid, owner.gid);
        Errno::result(libc::shmctl(id, libc::IPC_SET, &mut state)).map(drop)
    }
}

impl Segment {
    pub fn create(plan: &Plan, owner: Option<&Owner>) -> io::Result<Self> {
        let bytes = RING_OFFSET + plan.ring_bytes as usize;
        // SAFETY: none of these calls is given a pointer. Once it is marked for removal the segment
        // goes with its last user, and until then Linux still lets processes attach to it.
        let (id, start) = unsafe {
            let id = Errno::result(libc::shmget(libc::IPC_PRIVATE, bytes, 0o600))?;
            let start = Errno::result(libc::shmat(id, std::ptr::null(), 0));
            libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut());
            (id, start?)
        };
        // SAFETY: it is that long, aligned to a page and zeroed. It stays attached until `drop`,
        // and no reference to it outlives a borrow of `self`.
        let words = unsafe { std::slice::from_raw_parts(start.cast(), bytes / size_of::<u64>()) };
        let segment = Self { id, token: plan.token, words };
        owner.map(|owner| give(id, owner)).transpose()?;

        let place = &segment.words[std::mem::offset_of!(shared::Shared, plan) / size_of::<u64>()..];
        for (word, &value) in place.iter().zip(bytemuck::cast_slice(bytemuck::bytes_of(plan))) {
            word.store(value, Ordering::Relaxed);
        }
        for position in (0..plan.ring_bytes).step_by(CELL_BYTES as usize) {
            segment.word(position).store(free_label(position), Ordering::Relaxed);
        }
        Ok(segment)
    }

    /// How the library finds it.
    pub fn address(&self) -> String {
        format!("{}:{}", self.id, self.token)
    }

    pub fn control(&self) -> Control<'_> {
        macro_rules! words {
            ($($name:ident),*) => {
                Control { $($name: &self.words[std::mem::offset_of!(shared::Shared, control.$name) / 8]),* }
            };
        }
        words!(closed, generation, totals_round, lost, strangers, head)
    }

    fn ring(&self) -> &[AtomicU64] {
        &self.words[RING_OFFSET / size_of::<u64>()..]
    }

    fn word(&self, position: u64) -> &AtomicU64 {
        let ring = self.ring();
        &ring[(position / WORD_BYTES) as usize & (ring.len() - 1)]
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: `create` attached it there, and nothing borrows it now.
        unsafe { libc::shmdt(self.words.as_ptr().cast()) };
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    Record,
    Empty,
    /// A thread has claimed the next cells and not yet filled them.
    Claimed {
        tid: u32,
    },
    /// The job has written over the ring.
    Damaged,
}

pub struct Reader {
    pub segment: Arc<Segment>,
    position: u64,
}

fn bytes_of(label: u64) -> u64 {
    (label >> shared::LABEL_CELLS_SHIFT & u64::from(shared::LABEL_CELLS_MASK)) * CELL_BYTES
}

impl Reader {
    pub fn new(segment: Arc<Segment>) -> Self {
        Self { segment, position: 0 }
    }

    fn label(&self) -> u64 {
        self.segment.word(self.position).load(Ordering::Acquire)
    }

    fn ring_bytes(&self) -> u64 {
        size_of_val(self.segment.ring()) as u64
    }

    /// Takes the oldest record, with the padding that fills its last cell.
    pub fn next(&mut self, record: &mut Vec<u8>) -> Next {
        let label = self.label();
        if label == free_label(self.position) {
            return Next::Empty;
        }
        match label as u32 & shared::CELL_STATE_MASK {
            _ if !(CELL_BYTES..self.ring_bytes()).contains(&bytes_of(label)) => Next::Damaged,
            shared::CELL_CLAIMED => {
                Next::Claimed { tid: (label >> shared::LABEL_THREAD_SHIFT) as u32 }
            }
            shared::CELL_READY => {
                record.clear();
                for offset in (WORD_BYTES..bytes_of(label)).step_by(WORD_BYTES as usize) {
                    let word = self.segment.word(self.position + offset).load(Ordering::Relaxed);
                    record.extend(word.to_ne_bytes());
                }
                self.free(bytes_of(label));
                Next::Record
            }
            _ => Next::Damaged,
        }
    }

    /// Passes over the claim of a thread that has died, and counts its record as lost.
    pub fn abandon_claim(&mut self) {
        let label = self.label();
        // The thread may have finished just before it died.
        if label as u32 & shared::CELL_STATE_MASK != shared::CELL_CLAIMED {
            return;
        }
        let (control, end) = (self.segment.control(), self.position + bytes_of(label));
        let _ =
            control.head.compare_exchange(self.position, end, Ordering::AcqRel, Ordering::Acquire);
        control.lost.fetch_add(1, Ordering::AcqRel);
        self.free(bytes_of(label));
    }

    fn free(&mut self, bytes: u64) {
        for position in (self.position..self.position + bytes).step_by(CELL_BYTES as usize) {
            let next_lap = free_label(position + self.ring_bytes());
            self.segment.word(position).store(next_lap, Ordering::Release);
        }
        self.position += bytes;
    }
}

#[cfg(test)]
mod tests;
