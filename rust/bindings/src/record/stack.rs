//! Python stacks and file names, as the journal's ids.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::PyString;
use pyo3::{ffi, intern};
use rustc_hash::FxHashMap;
use tracediff_core::journal::UserCode;

use super::lock;
use super::sink::Sink;

const MAX_DEPTH: usize = 200;
/// Generated code can bring a new file name with every step.
const MAX_NAME_OBJECTS: usize = 1 << 16;

#[derive(Clone, Copy)]
pub struct File {
    pub id: u32,
    pub user: bool,
    /// Part of the recorder, which a stack does not show.
    own: bool,
}

/// File, line and function, innermost first.
pub type Stack = Vec<(u32, u32, String)>;

struct Known {
    user_code: UserCode,
    /// Keyed by address; holding the string keeps the address from being reused.
    by_object: FxHashMap<usize, (Py<PyString>, File)>,
    by_path: FxHashMap<String, File>,
}

pub struct Files {
    sink: Arc<Sink>,
    keep_source: bool,
    known: Mutex<Known>,
}

impl Files {
    pub fn new(sink: Arc<Sink>, user_code: UserCode, keep_source: bool) -> Self {
        Self {
            sink,
            keep_source,
            known: Mutex::new(Known { user_code, by_object: FxHashMap::default(), by_path: FxHashMap::default() }),
        }
    }

    pub fn of_code(&self, code: &Bound<PyAny>) -> PyResult<File> {
        let name = code.getattr(intern!(code.py(), "co_filename"))?.cast_into::<PyString>()?;
        if let Some(&(_, file)) = lock(&self.known).by_object.get(&(name.as_ptr() as usize)) {
            return Ok(file);
        }
        let text = name.to_string_lossy().into_owned();
        let known = &mut *lock(&self.known);
        let classified = known.user_code.classify(&text);
        let file = *known.by_path.entry(classified.path).or_insert_with_key(|path| {
            let (user, source) =
                (classified.source.is_some(), classified.source.as_deref().filter(|_| self.keep_source));
            let id = self.sink.with(|writer| Ok(writer.define_file(path, user, source.unwrap_or("")))).unwrap_or(0);
            File { id, user, own: !user && path.starts_with("tracediff/") }
        });
        if known.by_object.len() >= MAX_NAME_OBJECTS {
            known.by_object.clear();
        }
        known.by_object.insert(name.as_ptr() as usize, (name.unbind(), file));
        Ok(file)
    }

    /// One frame of a stack, unless it is the recorder's own.
    pub fn frame(&self, code: &Bound<PyAny>, line: u32) -> PyResult<Option<(u32, u32, String)>> {
        let file = self.of_code(code)?;
        if file.own {
            return Ok(None);
        }
        let function = code.getattr(intern!(code.py(), "co_name"))?.cast_into::<PyString>()?;
        Ok(Some((file.id, line, function.to_string_lossy().into_owned())))
    }

    /// The calling thread's stack.
    pub fn current_stack(&self, py: Python) -> PyResult<Stack> {
        let mut stack = Stack::with_capacity(32);
        for frame in frames(py).take(MAX_DEPTH) {
            stack.extend(self.frame(&code(&frame), line(&frame))?);
        }
        Ok(stack)
    }
}

/// The calling thread's frames, innermost first.
pub fn frames(py: Python<'_>) -> impl Iterator<Item = Bound<'_, PyAny>> {
    // SAFETY: the thread is attached, and the result is a borrowed frame or null.
    let innermost = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) };
    std::iter::successors(innermost, move |frame| {
        frame.getattr(intern!(py, "f_back")).ok().filter(|back| !back.is_none())
    })
}

/// `frame` comes from [`frames`] or from the interpreter's trace hook, here and below.
pub fn code<'py>(frame: &Bound<'py, PyAny>) -> Bound<'py, PyAny> {
    // SAFETY: it is a live frame, and the result is a new reference that is never null.
    unsafe { Bound::from_owned_ptr(frame.py(), ffi::PyFrame_GetCode(frame.as_ptr().cast()).cast()) }
}

pub fn line(frame: &Bound<PyAny>) -> u32 {
    // SAFETY: it is a live frame.
    unsafe { ffi::PyFrame_GetLineNumber(frame.as_ptr().cast()) }.max(0) as u32
}
