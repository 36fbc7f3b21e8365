//! The journal's format, and the part of the recorder that needs no Python. docs/journal.md
//! describes the bytes.

mod backlog;
mod encoded;
mod flow;
mod numbering;
mod ring;
mod user_code;
pub(crate) mod wire;
mod writer;

use serde::Serialize;

pub use backlog::{BACKLOG_BYTES, SharedBytes, write_backlog};
pub use encoded::{EncodedGraph, EncodedSignature, EncodedSite};
pub use flow::Flow;
pub use user_code::{Classified, UserCode};
pub use wire::{MarkKind, Purpose, Site};
pub use writer::Writer;

/// The first bytes of every journal.
pub const MAGIC: &[u8; 8] = b"\x89TDJ\r\n\x1a\n";
/// Each version only adds to the one before, so one reader serves them all.
pub(crate) const VERSION: u32 = 3;
/// The magic number, the version and the size of a half.
pub(crate) const HEADER_LEN: usize = 20;
/// Each half opens with its lap number.
pub(crate) const LAP_LEN: usize = 8;

/// The checksum of a frame. The lap is part of it, so that what an earlier lap left behind never
/// passes.
pub(crate) fn checksum(lap: u64, payload: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new_with_initial(lap as u32);
    hasher.update(payload);
    hasher.finalize().to_le_bytes()
}

/// The bytes of a definition.
pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    append(value, Vec::new())
}

fn append(value: &impl Serialize, bytes: Vec<u8>) -> Vec<u8> {
    postcard::to_extend(value, bytes)
        .expect("records hold only plain data, and a vector has no size limit")
}
