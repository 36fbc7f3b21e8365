//! A journal that many threads write to, and that gives up with one warning rather than fail the job.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use tracediff_core::journal::Writer;

use super::lock;

pub struct Sink {
    writer: Mutex<Option<Writer>>,
    /// Checked before the lock: in a forked child, a thread that no longer exists may hold that.
    closed: AtomicBool,
    failed: AtomicBool,
    path: PathBuf,
}

impl Sink {
    pub fn create(path: PathBuf, max_bytes: u64) -> io::Result<Self> {
        Ok(Self {
            writer: Mutex::new(Some(Writer::create(&path, max_bytes)?)),
            closed: false.into(),
            failed: false.into(),
            path,
        })
    }

    pub fn is_open(&self) -> bool {
        !self.closed.load(Ordering::Relaxed)
    }

    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Relaxed)
    }

    /// `None` once recording has stopped.
    pub fn with<T>(&self, write: impl FnOnce(&mut Writer) -> io::Result<T>) -> Option<T> {
        if !self.is_open() {
            return None;
        }
        let outcome = write(lock(&self.writer).as_mut()?);
        outcome.inspect_err(|error| self.fail(&error.to_string())).ok()
    }

    pub fn fail(&self, reason: &str) {
        self.failed.store(true, Ordering::Relaxed);
        if !self.closed.swap(true, Ordering::Relaxed) {
            lock(&self.writer).take().into_iter().for_each(Writer::abandon);
            let warning = format!(
                "tracediff: warning: recording stopped in process {}, and the job goes on: {reason}\n",
                std::process::id()
            );
            let _ = io::stderr().write_all(warning.as_bytes());
        }
    }

    /// Writes to a deleted file succeed, and are lost.
    pub fn check_file(&self) {
        if self.is_open() && matches!(self.path.try_exists(), Ok(false)) {
            self.fail("its journal was deleted or moved");
        }
    }

    pub fn close(&self) {
        self.with(Writer::flush);
        self.check_file();
        if !self.closed.swap(true, Ordering::Relaxed) {
            lock(&self.writer).take();
        }
    }

    /// For a forked child, which must not touch its parent's journal.
    pub fn disown(&self) {
        self.closed.store(true, Ordering::Relaxed);
    }
}
