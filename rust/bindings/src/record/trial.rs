//! Tries something that might crash, in a copy of this process.

use pyo3::prelude::*;

/// Whether `test` returns true in a child process. The child is made by `clone` itself, so no
/// handler of the job's runs at the fork, and the job gets no `SIGCHLD` and cannot wait for it.
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
#[pyfunction]
pub fn holds_in_a_copy(test: &Bound<PyAny>) -> bool {
    /// A lock that another thread held at the fork would stop the child for ever.
    const PATIENCE_SECONDS: u32 = 3;
    // SAFETY: the child changes only its own state, and ends without running any handler.
    unsafe {
        let child = libc::syscall(libc::SYS_clone, 0, 0, 0, 0, 0) as libc::pid_t;
        if child == 0 {
            let mut signals = std::mem::zeroed();
            libc::sigfillset(&raw mut signals);
            libc::sigdelset(&raw mut signals, libc::SIGALRM);
            libc::sigprocmask(libc::SIG_SETMASK, &raw const signals, std::ptr::null_mut());
            for signal in [libc::SIGALRM, libc::SIGABRT] {
                libc::signal(signal, libc::SIG_DFL);
            }
            libc::alarm(PATIENCE_SECONDS);
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            libc::close(libc::STDOUT_FILENO);
            libc::close(libc::STDERR_FILENO);
            // Collecting would run the job's finalisers a second time.
            pyo3::ffi::PyGC_Disable();
            let holds = test.call0().and_then(|result| result.is_truthy());
            libc::_exit(i32::from(!matches!(holds, Ok(true))));
        }
        let mut status = -1;
        while child > 0
            && libc::waitpid(child, &raw mut status, libc::__WALL) < 0
            && std::io::Error::last_os_error().kind() == std::io::ErrorKind::Interrupted
        {}
        status == 0
    }
}

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
#[pyfunction]
pub fn holds_in_a_copy(_test: &Bound<PyAny>) -> bool {
    false
}
