//! Records that are not yet in the file, kept in memory that another process shares. If the writer
//! is killed, that process writes them, so the writer need make no system call for each.

use std::fs::File;
use std::io;

use super::ring::{frame, write_at};

/// The size of the shared memory.
pub const BACKLOG_BYTES: usize = 256 << 10;
/// It opens with three words: the length of the records, where in the file they go, and the lap.
const LENGTH: usize = 0;
const POSITION: usize = 1;
const LAP: usize = 2;
const HEADER_BYTES: usize = 24;

/// [`BACKLOG_BYTES`] of memory that outlives this process.
pub trait SharedBytes: Send {
    /// Copies bytes in.
    fn copy(&mut self, at: usize, bytes: &[u8]);
    /// Sets a word in one step, after all that was copied before.
    fn store(&mut self, word: usize, value: u64);
}

pub(super) struct Backlog {
    memory: Box<dyn SharedBytes>,
    length: usize,
}

impl Backlog {
    pub fn new(memory: Box<dyn SharedBytes>) -> Self {
        Self { memory, length: 0 }
    }

    /// `records` begins with what was kept before. Returns false if they do not fit.
    pub fn keep(&mut self, records: &[u8], position: u64, lap: u64) -> bool {
        if records.len() > BACKLOG_BYTES - HEADER_BYTES {
            return false;
        }
        if self.length == 0 {
            self.memory.store(POSITION, position);
            self.memory.store(LAP, lap);
        }
        self.memory
            .copy(HEADER_BYTES + self.length, &records[self.length..]);
        self.length = records.len();
        self.memory.store(LENGTH, self.length as u64);
        true
    }

    pub fn clear(&mut self) {
        self.length = 0;
        self.memory.store(LENGTH, 0);
    }
}

/// Completes the journal of a process that has ended or is stopped, from its shared memory. One that
/// goes on writes the same records again, in a frame that may be longer.
pub fn write_backlog(journal: &File, shared: &[u8]) -> io::Result<()> {
    let word = |index: usize| {
        shared
            .get(8 * index..)?
            .first_chunk()
            .map(|bytes| u64::from_ne_bytes(*bytes))
    };
    let records = || shared.get(HEADER_BYTES..)?.get(..word(LENGTH)? as usize);
    match (records(), word(POSITION), word(LAP)) {
        (Some(records @ [_, ..]), Some(position), Some(lap)) => {
            write_at(journal, &frame(&[], lap, records), position)
        }
        _ => Ok(()),
    }
}
