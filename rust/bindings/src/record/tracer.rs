//! Follows one thread through the user's own files, as a trace function or as `sys.monitoring`
//! callbacks.
//!
//! It is native code throughout, so there is no Python frame for `torch.compile` to compile, and
//! the interpreter takes no snapshot of a frame's locals, which would keep tensors alive.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use pyo3::exceptions::{
    PyBaseException, PyGeneratorExit, PyStopAsyncIteration, PyStopIteration, PySystemExit,
};
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyTuple};
use pyo3::{ffi, intern};
use rustc_hash::FxHashMap;
use tracediff_core::journal::Flow;
use tracediff_core::privacy::TextKey;
use tracediff_core::{OUTSIDE, is_communication_error};

use super::journal::Journal;
use super::sink::Sink;
use super::stack::{self, Code, Files, frames};
use super::values::Tests;
use super::{lock, sentinel, this_thread};

// The events of a trace function.
const CALL: c_int = 0;
const EXCEPTION: c_int = 1;
const LINE: c_int = 2;
const RETURN: c_int = 3;

/// A running function of the user's, known by its frame or, under `sys.monitoring`, by its code.
struct Activation {
    key: usize,
    file: u32,
    line: u32,
}

#[derive(Default)]
struct State {
    stack: Vec<Activation>,
    flow: Flow,
    tests: FxHashMap<u32, Arc<Tests>>,
}

/// What became of a move to a line.
enum Moved {
    Plainly,
    Muted,
    /// It may begin a test, whose values are then to be read.
    ToTest {
        file: u32,
        from: u32,
        to: u32,
    },
}

#[pyclass(frozen, module = "tracediff._core")]
pub struct Tracer {
    sink: Arc<Sink>,
    files: Arc<Files>,
    thread: usize,
    text_key: TextKey,
    state: Mutex<State>,
    /// `sys.monitoring.DISABLE`, or on older Pythons a function that installs this tracer again.
    hook: Py<PyAny>,
    exit_failed: AtomicBool,
    /// The frame of the last event, if it is a library's and goes on.
    library_frame: AtomicUsize,
}

impl Tracer {
    /// # Safety
    /// The thread is attached, and `object` is a `Tracer` that outlives the result.
    #[inline]
    pub(crate) unsafe fn at<'a>(object: *mut ffi::PyObject) -> &'a Self {
        // SAFETY: as above.
        unsafe {
            let tracer = Borrowed::from_ptr(Python::assume_attached(), object);
            &*std::ptr::from_ref(tracer.cast_unchecked::<Self>().get())
        }
    }

    #[inline]
    pub(crate) fn is_known_library(&self, code: usize) -> bool {
        self.files.is_known_library(code)
    }

    fn followed_file(&self, code: &Bound<PyAny>) -> Option<u32> {
        match self.files.classify(code) {
            Ok(Code::Followed { file }) => Some(file),
            _ => None,
        }
    }

    fn enter(&self, key: usize, file: u32) {
        let stack = &mut lock(&self.state).stack;
        // Returns that were never reported must not pile up.
        if stack.len() > 1 << 16 {
            stack.clear();
        }
        stack.push(Activation {
            key,
            file,
            line: OUTSIDE,
        });
    }

    /// Moves an activation to a line, or out. `None` if it is not known.
    fn advance(&self, key: usize, to: u32) -> Option<Moved> {
        let State { stack, flow, tests } = &mut *lock(&self.state);
        stack.truncate(stack.iter().rposition(|activation| activation.key == key)? + 1);
        let activation = stack.last_mut()?;
        let file = activation.file;
        let from = std::mem::replace(&mut activation.line, to);
        let may_begin_test = || {
            tests
                .get(&file)
                .is_none_or(|tests| tests.begun_by(from, to).is_some())
        };
        Some(
            match self.sink.with(|writer| flow.moved(writer, file, from, to)) {
                Some(true) if to != OUTSIDE && may_begin_test() => Moved::ToTest { file, from, to },
                Some(true) => Moved::Plainly,
                _ if flow.is_muted(file, to) => Moved::Muted,
                _ => Moved::Plainly,
            },
        )
    }

    /// Records what the statement that the running frame has moved to is about to test.
    fn note_values(&self, py: Python, moved: Option<&Moved>) -> PyResult<()> {
        let Some(&Moved::ToTest { file, from, to }) = moved else {
            return Ok(());
        };
        let known = lock(&self.state).tests.get(&file).cloned();
        let tests = known.unwrap_or_else(|| {
            let source = self.files.take_source(file).unwrap_or_default();
            let tests = Arc::new(Tests::new(py, &source, self.text_key));
            lock(&self.state).tests.insert(file, tests.clone());
            tests
        });
        if let Some(test) = tests.begun_by(from, to)
            && let Some(frame) = frames(py).next()
        {
            let (mut values, place) = (tests.read(test, &frame)?, (file, *test.lines.start()));
            let flow = &mut lock(&self.state).flow;
            self.sink
                .with(|writer| flow.tested(writer, place, &test.names, &mut values));
        }
        Ok(())
    }

    fn leave(&self, key: usize) -> bool {
        let known = self.advance(key, OUTSIDE).is_some();
        if known {
            lock(&self.state).stack.pop();
        }
        known
    }

    fn exception(&self, key: usize, exception: &Bound<PyAny>) -> PyResult<()> {
        let place = {
            let state = lock(&self.state);
            let activation = state
                .stack
                .last()
                .filter(|activation| activation.key == key);
            activation
                .map(|activation| (activation.file, activation.line))
                .filter(|&(file, line)| !state.flow.is_muted(file, line))
        };
        let routine = exception.is_instance_of::<PyStopIteration>()
            || exception.is_instance_of::<PyGeneratorExit>()
            || exception.is_instance_of::<PyStopAsyncIteration>();
        let Some((file, line)) = place.filter(|_| !routine) else {
            return Ok(());
        };
        // Calling `str` would run the user's code, and so might `.args`, which a subclass can
        // redefine.
        let py = exception.py();
        let arguments = py
            .get_type::<PyBaseException>()
            .getattr(intern!(py, "args"))?;
        let arguments = arguments.call_method1(intern!(py, "__get__"), (exception,))?;
        let first = arguments
            .cast::<PyTuple>()?
            .get_item(0)
            .ok()
            .filter(|first| !first.is_none());
        if exception.is_instance_of::<PySystemExit>() {
            let is_zero = |code: &Bound<PyAny>| {
                code.is_instance_of::<PyInt>() && code.extract::<i64>().ok() == Some(0)
            };
            self.exit_failed.store(
                first.as_ref().is_some_and(|code| !is_zero(code)),
                Ordering::Relaxed,
            );
        }
        let name = exception.get_type().name()?.to_string_lossy().into_owned();
        let communication = is_communication_error(
            &name,
            first
                .as_ref()
                .and_then(|first| first.extract().ok())
                .unwrap_or(""),
        );
        self.sink
            .with(|writer| writer.exception(file, line, &name, communication));
        Ok(())
    }

    /// Where libraries cannot be skipped, this runs for each of their lines, so it must cost next
    /// to nothing.
    #[inline]
    fn is_in_library(&self, frame: &Bound<PyAny>, what: c_int) -> bool {
        let address = frame.as_ptr() as usize;
        let is_library = (what != CALL && address == self.library_frame.load(Ordering::Relaxed))
            || self.is_known_library(stack::code(frame).as_ptr() as usize);
        let goes_on = is_library && what != RETURN;
        self.library_frame
            .store(if goes_on { address } else { 0 }, Ordering::Relaxed);
        is_library
    }

    fn trace(
        &self,
        frame: &Bound<PyAny>,
        what: c_int,
        argument: Option<Bound<PyAny>>,
    ) -> PyResult<()> {
        let key = frame.as_ptr() as usize;
        match (self.files.classify(&stack::code(frame))?, what, argument) {
            (Code::Followed { file }, CALL, _) => self.enter(key, file),
            (Code::Followed { .. }, EXCEPTION, Some(info)) => {
                self.exception(key, &info.get_item(1)?)?;
            }
            (Code::Followed { file }, LINE, _) => {
                self.line(frame.py(), key, file, stack::line(frame))?;
            }
            (Code::Followed { .. }, RETURN, _) => _ = self.leave(key),
            (Code::Inline, LINE, _) => sentinel::hold_if_dying(frame.py()),
            // Nor is a library's frame ever held: it may have a lock that saving the evidence
            // needs.
            _ => {}
        }
        Ok(())
    }

    /// Returns whether the line is still of interest.
    fn line(&self, py: Python, key: usize, file: u32, line: u32) -> PyResult<bool> {
        let moved = self.advance(key, line).or_else(|| {
            self.enter(key, file);
            self.advance(key, line)
        });
        self.note_values(py, moved.as_ref())?;
        sentinel::hold_if_dying(py);
        Ok(!matches!(moved, Some(Moved::Muted)))
    }

    /// Runs a monitoring event of the followed thread. `event` says whether its place in the code
    /// should stay on.
    fn monitor(
        &self,
        code: &Bound<PyAny>,
        event: impl FnOnce(usize, u32) -> bool,
    ) -> Option<Py<PyAny>> {
        let file = self
            .sink
            .is_open()
            .then(|| self.followed_file(code))
            .flatten();
        let handle = || {
            file.is_some_and(|file| {
                this_thread() != self.thread || event(code.as_ptr() as usize, file)
            })
        };
        let keep = catch_unwind(AssertUnwindSafe(handle)).unwrap_or_else(|_| {
            self.sink.fail("a fault in the line tracer");
            false
        });
        (!keep).then(|| self.hook.clone_ref(code.py()))
    }
}

unsafe extern "C" fn trace_function(
    tracer: *mut ffi::PyObject,
    frame: *mut ffi::PyObject,
    what: c_int,
    argument: *mut ffi::PyObject,
) -> c_int {
    // SAFETY: the interpreter calls this while attached, with the `Tracer` that was installed
    // beside this function, a live frame, and an argument that is live or null.
    let (tracer, frame, argument) = unsafe {
        let py = Python::assume_attached();
        (
            Tracer::at(tracer),
            Borrowed::from_ptr(py, frame),
            Bound::from_borrowed_ptr_or_opt(py, argument),
        )
    };
    if !tracer.is_in_library(&frame, what)
        && tracer.sink.is_open()
        && catch_unwind(AssertUnwindSafe(|| {
            tracer.trace(&frame, what, argument).ok()
        }))
        .is_err()
    {
        tracer.sink.fail("a fault in the line tracer");
    }
    0
}

#[pymethods]
impl Tracer {
    /// Follows the calling thread, from the frames that it is already in.
    #[new]
    fn new(py: Python, journal: &Journal, hook: Py<PyAny>, by_code: bool, text_key: u128) -> Self {
        let (sink, files) = (journal.sink.clone(), journal.files.clone());
        let tracer = Self {
            sink,
            files,
            thread: this_thread(),
            text_key: TextKey(text_key),
            state: Mutex::default(),
            hook,
            exit_failed: false.into(),
            library_frame: AtomicUsize::new(0),
        };
        for frame in frames(py).collect::<Vec<_>>().into_iter().rev() {
            let (code, line) = (stack::code(&frame), stack::line(&frame));
            let (key, file) = (
                if by_code {
                    code.as_ptr()
                } else {
                    frame.as_ptr()
                } as usize,
                tracer.followed_file(&code),
            );
            lock(&tracer.state)
                .stack
                .extend(file.map(|file| Activation { key, file, line }));
        }
        tracer
    }

    /// The address to pass to `PyEval_SetTrace`, which is not part of the stable ABI.
    #[staticmethod]
    pub(crate) fn function_address() -> usize {
        trace_function as *const () as usize
    }

    /// Whether the last `SystemExit` that passed through the user's code had a failing status.
    #[getter]
    fn exit_failed(&self) -> bool {
        self.exit_failed.load(Ordering::Relaxed)
    }

    /// Reached when code saves `sys.gettrace()` and puts it back with `sys.settrace`.
    fn __call__(
        slf: &Bound<Self>,
        _frame: &Bound<PyAny>,
        _event: &Bound<PyAny>,
        _argument: &Bound<PyAny>,
    ) -> PyResult<()> {
        if this_thread() == slf.get().thread {
            slf.get().hook.call1(slf.py(), (slf,))?;
        }
        Ok(())
    }

    fn on_start(&self, code: &Bound<PyAny>, _offset: i64) -> Option<Py<PyAny>> {
        self.monitor(code, |key, file| {
            self.enter(key, file);
            true
        })
    }

    /// An `Err` comes from a signal handler of the job's.
    fn on_line(&self, code: &Bound<PyAny>, line: i64) -> PyResult<Option<Py<PyAny>>> {
        let mut raised = None;
        let answer = self.monitor(code, |key, file| {
            self.line(code.py(), key, file, line as u32)
                .unwrap_or_else(|error| {
                    raised = Some(error);
                    true
                })
        });
        raised.map_or(Ok(answer), Err)
    }

    fn on_return(
        &self,
        code: &Bound<PyAny>,
        _offset: i64,
        _value: &Bound<PyAny>,
    ) -> Option<Py<PyAny>> {
        self.monitor(code, |key, _| {
            self.leave(key);
            true
        })
    }

    /// This event and the next cannot be switched off for one place.
    fn on_unwind(&self, code: &Bound<PyAny>, offset: i64, exception: &Bound<PyAny>) {
        self.on_return(code, offset, exception);
    }

    fn on_raise(&self, code: &Bound<PyAny>, _offset: i64, exception: &Bound<PyAny>) {
        self.monitor(code, |key, _| self.exception(key, exception).is_ok());
    }
}
