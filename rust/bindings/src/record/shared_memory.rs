//! The memory in which a journal's backlog outlives its process.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::MmapMut;
use tracediff_core::journal::{BACKLOG_BYTES, SharedBytes};

pub struct SharedMemory(MmapMut);

impl SharedMemory {
    /// `file` is in memory, with all its pages allocated, so that no access to it can fail.
    pub fn map(file: &File) -> io::Result<Self> {
        // SAFETY: the only other process that has the file reads it once this one has ended.
        unsafe { memmap2::MmapOptions::new().len(BACKLOG_BYTES).map_mut(file) }.map(Self)
    }
}

impl SharedBytes for SharedMemory {
    fn copy(&mut self, at: usize, bytes: &[u8]) {
        self.0[at..at + bytes.len()].copy_from_slice(bytes);
    }

    fn store(&mut self, word: usize, value: u64) {
        // SAFETY: the word is within the map, and aligned.
        unsafe { AtomicU64::from_ptr(self.0[8 * word..][..8].as_mut_ptr().cast()) }
            .store(value, Ordering::Release);
    }
}

/// The descriptor of a new file in memory. Many builds of Python lack `os.memfd_create`.
#[pyo3::pyfunction]
pub fn new_memory_file() -> io::Result<i32> {
    #[cfg(target_os = "linux")]
    // SAFETY: the name is a C string.
    return match unsafe {
        libc::syscall(
            libc::SYS_memfd_create,
            c"tracediff".as_ptr(),
            libc::MFD_CLOEXEC,
        )
    } {
        -1 => Err(io::Error::last_os_error()),
        descriptor => Ok(descriptor as i32),
    };
    #[cfg(not(target_os = "linux"))]
    Err(io::ErrorKind::Unsupported.into())
}

/// Completes the journal of a process that has ended. `shared` is what its shared memory holds.
#[pyo3::pyfunction]
pub fn write_backlog(journal: i32, shared: &[u8]) -> io::Result<()> {
    tracediff_core::journal::write_backlog(&duplicate(journal)?, shared)
}

#[cfg(unix)]
pub fn duplicate(descriptor: i32) -> io::Result<File> {
    // SAFETY: Python keeps the descriptor open for the length of the call.
    unsafe { std::os::fd::BorrowedFd::borrow_raw(descriptor) }
        .try_clone_to_owned()
        .map(File::from)
}

#[cfg(not(unix))]
pub fn duplicate(_: i32) -> io::Result<File> {
    Err(io::ErrorKind::Unsupported.into())
}
