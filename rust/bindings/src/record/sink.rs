//! A journal that many threads write to, and that gives up with one warning rather than fail the
//! job.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use tracediff_core::journal::Writer;

use super::{lock, signals};

/// How many forks lie between the first recording process and this one.
static FORKS: AtomicUsize = AtomicUsize::new(0);

/// A forked child runs traced Python before any Python hook could tell it to stop, and a thread
/// that it does not have may hold the journal's lock.
fn count_forks() {
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static REGISTERED: std::sync::Once = std::sync::Once::new();
        // SAFETY: the handler touches only an atomic, and Python never unloads an extension.
        REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    }
}

pub struct Sink {
    writer: Mutex<Option<Writer>>,
    closed: AtomicBool,
    forks: usize,
    failed: AtomicBool,
    path: PathBuf,
}

impl Sink {
    pub fn create(path: PathBuf, max_bytes: u64) -> io::Result<Self> {
        count_forks();
        Ok(Self {
            forks: FORKS.load(Ordering::Relaxed),
            writer: Mutex::new(Some(Writer::create(&path, max_bytes)?)),
            closed: false.into(),
            failed: false.into(),
            path,
        })
    }

    pub fn is_open(&self) -> bool {
        !self.closed.load(Ordering::Relaxed) && self.forks == FORKS.load(Ordering::Relaxed)
    }

    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Relaxed)
    }

    /// `None` once recording has stopped.
    pub fn with<T>(&self, write: impl FnOnce(&mut Writer) -> io::Result<T>) -> Option<T> {
        if !self.is_open() {
            return None;
        }
        let outcome = lock(&self.writer).as_mut().map(|writer| {
            // What a process does after a signal is no evidence, so nothing may be written ahead of
            // it.
            if let Some(signal) = signals::take_noted() {
                writer.signal(signal)?;
            }
            write(writer)
        })?;
        outcome
            .inspect_err(|error| self.fail(&error.to_string()))
            .ok()
    }

    pub fn fail(&self, reason: &str) {
        self.failed.store(true, Ordering::Relaxed);
        if self.is_open() && !self.closed.swap(true, Ordering::Relaxed) {
            lock(&self.writer)
                .take()
                .into_iter()
                .for_each(Writer::abandon);
            let warning = format!(
                "tracediff: warning: recording stopped in process {}, and the job goes on: \
                    {reason}\n",
                std::process::id()
            );
            let _ = io::stderr().write_all(warning.as_bytes());
        }
    }

    /// Before the journal quotes a file.
    pub fn restrict_to_readers_of(&self, file: &Path) {
        #[cfg(unix)]
        self.with(|writer| {
            use std::os::unix::fs::PermissionsExt;
            let journal = writer.handle()?;
            let before = journal.metadata()?.permissions().mode() & 0o777;
            let mode = before & tracediff_core::privacy::readers_of(file, &self.path);
            // Some shared file systems have no permissions to set.
            let _ =
                (mode != before).then(|| journal.set_permissions(PermissionsExt::from_mode(mode)));
            Ok(())
        });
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
        if self.is_open() && !self.closed.swap(true, Ordering::Relaxed) {
            lock(&self.writer).take();
        }
    }
}
