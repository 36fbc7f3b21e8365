//! The journal's file: two halves that are written in turn, a frame at a time.
//!
//! It uses plain writes. A map of the file would turn a full disk into SIGBUS in the job.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use super::wire::Record;
use super::{HEADER_LEN, LAP_LEN, MAGIC, VERSION, checksum, encode};

const MIN_BYTES: u64 = 64 << 10;
/// Room kept at the end of a half for its closing frame.
const CLOSING_ROOM: u64 = 16;

pub struct Ring {
    pub file: File,
    /// The size of each half, in bytes.
    pub half: u64,
    pub lap: u64,
    /// Where in the current half the next frame goes.
    offset: u64,
}

impl Ring {
    pub fn create(path: &Path, max_bytes: u64) -> io::Result<Self> {
        let mut file = File::create_new(path)?;
        let (half, lap) = ((max_bytes.max(MIN_BYTES) - HEADER_LEN as u64) / 2, 1u64);
        file.write_all(
            &[
                &MAGIC[..],
                &VERSION.to_le_bytes(),
                &half.to_le_bytes(),
                &lap.to_le_bytes(),
                &[0],
            ]
            .concat(),
        )?;
        Ok(Self {
            file,
            half,
            lap,
            offset: LAP_LEN as u64,
        })
    }

    pub fn has_room(&self, payload: &[u8]) -> bool {
        self.offset + payload.len() as u64 + 2 * CLOSING_ROOM <= self.half
    }

    pub fn append(&mut self, payload: &[u8]) -> io::Result<()> {
        self.put(&[], payload)
    }

    /// Closes this half, and begins the other with `opening`.
    pub fn next_lap(&mut self, opening: &[u8]) -> io::Result<()> {
        self.append(&encode(&Record::Continues))?;
        (self.lap, self.offset) = (self.lap + 1, 0);
        self.put(&self.lap.to_le_bytes(), opening)
    }

    pub fn abandon(mut self) {
        if self.append(&encode(&Record::Continues)).is_err() {
            // Without its end marker a journal reads as cut short, and spoiling that needs no new
            // space.
            let _ = write_at(&self.file, &[0xff], self.end())
                .or_else(|_| self.file.set_len(self.end()));
        }
    }

    fn put(&mut self, prefix: &[u8], payload: &[u8]) -> io::Result<()> {
        let frame = frame(prefix, self.lap, payload);
        write_at(&self.file, &frame, self.end())?;
        self.offset += frame.len() as u64 - 1;
        Ok(())
    }

    /// The position of the end marker in the file.
    pub fn end(&self) -> u64 {
        HEADER_LEN as u64 + (self.lap - 1) % 2 * self.half + self.offset
    }
}

/// One write holds the frame and an end marker, which the next frame overwrites. A file that lacks
/// the marker was cut; one that has it shows all that its writer did.
pub fn frame(prefix: &[u8], lap: u64, payload: &[u8]) -> Vec<u8> {
    let length = encode(&(payload.len() as u64));
    [prefix, &length, payload, &checksum(lap, payload), &[0]].concat()
}

#[cfg(unix)]
pub fn write_at(file: &File, bytes: &[u8], position: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, position)
}

#[cfg(not(unix))]
pub fn write_at(mut file: &File, bytes: &[u8], position: u64) -> io::Result<()> {
    io::Seek::seek(&mut file, io::SeekFrom::Start(position))?;
    file.write_all(bytes)
}
