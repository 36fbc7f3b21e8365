//! Python stacks and file names, as the journal's ids.

use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::PyString;
use pyo3::{ffi, intern};
use rustc_hash::FxHashMap;
use tracediff_core::journal::{Classified, EncodedSite, Site, UserCode};
use tracediff_core::privacy::{Vocabulary, redact_source};

use super::private::frames::stack_hash;
use super::sink::Sink;
use super::{interpreter, lock, mix};

pub const MAX_DEPTH: usize = 200;
/// Generated code can bring a new file name with every step.
const MAX_NAME_OBJECTS: usize = 1 << 16;

const MOST_STACKS: usize = 1 << 12;
const LIBRARY_SLOTS: usize = 1 << 14;

/// What the tracer does with a piece of code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Code {
    Library,
    /// Comprehensions and lambdas share their lines with the function around them, and would blur
    /// its branches.
    Inline,
    Followed {
        file: u32,
    },
}

/// A thread's stack at one moment. It holds no frame.
pub struct KnownStack {
    /// No other stack of this process has it.
    pub id: u64,
    frames: Stack,
    pub encoded: Arc<EncodedSite>,
    /// Holding them keeps their addresses from being reused.
    _codes: Vec<Py<PyAny>>,
}

impl KnownStack {
    pub fn site(&self) -> Site<'_> {
        site(&self.frames)
    }
}

#[pyclass(frozen, name = "Stack", module = "tracediff._core")]
pub struct SavedStack(pub Arc<KnownStack>);

#[pymethods]
impl SavedStack {
    #[getter]
    fn id(&self) -> u64 {
        self.0.id
    }
}

pub fn site(stack: &Stack) -> Site<'_> {
    let frames = stack
        .iter()
        .map(|(file, line, function)| (*file, *line, function.as_str()));
    Site {
        stack: frames.collect(),
        ..Site::default()
    }
}

#[derive(Clone, Copy)]
struct File {
    id: Option<u32>,
    user: bool,
    own: bool,
}

/// File, line and function, innermost first.
pub type Stack = Vec<(u32, u32, String)>;

struct Known {
    user_code: UserCode,
    /// Keyed by address; holding the string keeps the address from being reused.
    by_object: FxHashMap<usize, (Py<PyString>, File)>,
    ids: FxHashMap<String, u32>,
    /// The user's files that the tracer has yet to ask for.
    sources: FxHashMap<u32, String>,
    /// The words of the user's files.
    vocabulary: Vocabulary,
}

pub struct Files {
    sink: Arc<Sink>,
    keep_source: bool,
    known: Mutex<Known>,
    /// By the hash of each frame's code and its place in that code.
    stacks: Mutex<FxHashMap<u64, Arc<KnownStack>>>,
    /// By address.
    codes: Mutex<FxHashMap<usize, (Py<PyAny>, Code)>>,
    /// The addresses of those `codes` that are libraries', for a check that takes no lock.
    libraries: Box<[AtomicUsize]>,
    /// The address and the file of the followed code that was asked for last. The GIL guards it.
    latest: (AtomicUsize, AtomicU32),
}

impl Files {
    pub fn new(sink: Arc<Sink>, user_code: UserCode, keep_source: bool) -> Self {
        Self {
            sink,
            keep_source,
            stacks: Mutex::default(),
            codes: Mutex::default(),
            latest: Default::default(),
            libraries: (0..LIBRARY_SLOTS).map(|_| AtomicUsize::new(0)).collect(),
            known: Mutex::new(Known {
                user_code,
                by_object: FxHashMap::default(),
                ids: FxHashMap::default(),
                sources: FxHashMap::default(),
                vocabulary: Vocabulary::default(),
            }),
        }
    }

    /// It may say no of a library's code, but never says yes of the user's.
    #[inline]
    pub fn is_known_library(&self, code: usize) -> bool {
        self.library_slot(code).load(Relaxed) == code
    }

    fn library_slot(&self, address: usize) -> &AtomicUsize {
        &self.libraries[address / align_of::<u128>() % LIBRARY_SLOTS]
    }

    pub fn classify(&self, code: &Bound<PyAny>) -> PyResult<Code> {
        let address = code.as_ptr() as usize;
        if self.latest.0.load(Relaxed) == address {
            return Ok(Code::Followed {
                file: self.latest.1.load(Relaxed),
            });
        }
        let known = lock(&self.codes).get(&address).map(|&(_, kind)| kind);
        let kind = known.map_or_else(|| self.classify_new(code), Ok)?;
        match kind {
            Code::Library => self.library_slot(address).store(address, Relaxed),
            Code::Followed { file } => {
                self.latest.0.store(address, Relaxed);
                self.latest.1.store(file, Relaxed);
            }
            Code::Inline => {}
        }
        Ok(kind)
    }

    fn classify_new(&self, code: &Bound<PyAny>) -> PyResult<Code> {
        let name = code
            .getattr(intern!(code.py(), "co_name"))?
            .cast_into::<PyString>()?;
        let name = name.to_string_lossy();
        let kind = match () {
            () if !self.look_up(code, false)?.user => Code::Library,
            () if name.starts_with('<') && name != "<module>" => Code::Inline,
            () => self
                .id(code)?
                .map_or(Code::Library, |file| Code::Followed { file }),
        };
        if let Some(_forgotten) = take_if_full(&self.codes, MAX_NAME_OBJECTS) {
            self.libraries
                .iter()
                .chain([&self.latest.0])
                .for_each(|slot| slot.store(0, Relaxed));
        }
        lock(&self.codes).insert(code.as_ptr() as usize, (code.clone().unbind(), kind));
        Ok(kind)
    }

    /// `None` for the recorder's own code, which a stack does not show.
    pub fn id(&self, code: &Bound<PyAny>) -> PyResult<Option<u32>> {
        Ok(self.look_up(code, true)?.id)
    }

    /// A file's source, the first time that it is asked for. `None` if sources are not to be kept.
    pub fn take_source(&self, file: u32) -> Option<String> {
        lock(&self.known).sources.remove(&file)
    }

    /// Every file that runs is looked up, but the journal gets only those whose id is wanted.
    fn look_up(&self, code: &Bound<PyAny>, wants_id: bool) -> PyResult<File> {
        let name = code
            .getattr(intern!(code.py(), "co_filename"))?
            .cast_into::<PyString>()?;
        let cached = lock(&self.known)
            .by_object
            .get(&(name.as_ptr() as usize))
            .map(|&(_, file)| file);
        if let Some(file) = cached.filter(|file| file.id.is_some() || file.own || !wants_id) {
            return Ok(file);
        }
        let text = name.to_string_lossy().into_owned();
        let known = &mut *lock(&self.known);
        let Classified { path, source } = known.user_code.classify(&text);
        let (user, own) = (
            source.is_some(),
            source.is_none() && path.starts_with("tracediff/"),
        );
        let define = |path: &String| {
            let source = source.map(|source| redact_source(&source));
            known.vocabulary.add(source.as_deref().unwrap_or(""));
            let source = source.filter(|_| self.keep_source);
            if source.is_some() {
                self.sink
                    .restrict_to_readers_of(&known.user_code.full_path(&text));
            }
            let text = source.as_deref().unwrap_or("");
            let id = self
                .sink
                .with(|writer| Ok(writer.define_file(path, user, text)))
                .unwrap_or(0);
            known.sources.extend(source.map(|source| (id, source)));
            id
        };
        let id = (wants_id && !own).then(|| *known.ids.entry(path).or_insert_with_key(define));
        if known.by_object.len() >= MAX_NAME_OBJECTS {
            known.by_object.clear();
        }
        known.by_object.insert(
            name.as_ptr() as usize,
            (name.unbind(), File { id, user, own }),
        );
        Ok(File { id, user, own })
    }

    /// The words of the user's files, and of the libraries' innermost files among `codes`.
    pub fn vocabulary<'a, 'py: 'a>(
        &self,
        codes: impl Iterator<Item = &'a Bound<'py, PyAny>>,
    ) -> PyResult<Vocabulary> {
        const MOST_LIBRARY_FILES: usize = 3;
        let mut libraries = Vec::new();
        for code in codes.take(MAX_DEPTH) {
            let name: String = code
                .getattr(intern!(code.py(), "co_filename"))?
                .cast::<PyString>()?
                .to_string_lossy()
                .into();
            if !self.look_up(code, true)?.user && !libraries.contains(&name) {
                libraries.push(name);
            }
        }
        let mut vocabulary = lock(&self.known).vocabulary.clone();
        for path in libraries.iter().take(MOST_LIBRARY_FILES) {
            vocabulary.add(&std::fs::read_to_string(path).unwrap_or_default());
        }
        Ok(vocabulary)
    }

    /// One frame of a stack, unless it is the recorder's own.
    pub fn frame(&self, code: &Bound<PyAny>, line: u32) -> PyResult<Option<(u32, u32, String)>> {
        let Some(file) = self.id(code)? else {
            return Ok(None);
        };
        let function = code
            .getattr(intern!(code.py(), "co_name"))?
            .cast_into::<PyString>()?;
        Ok(Some((file, line, function.to_string_lossy().into_owned())))
    }

    /// The calling thread's stack.
    pub fn current_stack(&self, py: Python) -> PyResult<Arc<KnownStack>> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let through_objects = || {
            frames(py).take(MAX_DEPTH).try_fold(1, |hash, frame| {
                let place = interpreter::offset(&frame)?;
                Ok::<_, PyErr>(mix(mix(hash, code(&frame).as_ptr() as u64), place as u64))
            })
        };
        let key = stack_hash().map_or_else(through_objects, Ok)?;
        if let Some(known) = lock(&self.stacks).get(&key) {
            return Ok(known.clone());
        }
        let (mut stack, mut codes) = (Stack::new(), Vec::new());
        for frame in frames(py).take(MAX_DEPTH) {
            stack.extend(self.frame(&code(&frame), line(&frame))?);
            codes.push(code(&frame).unbind());
        }
        let known = Arc::new(KnownStack {
            id: NEXT_ID.fetch_add(1, Relaxed),
            encoded: EncodedSite::from(&site(&stack)).into(),
            frames: stack,
            _codes: codes,
        });
        drop(take_if_full(&self.stacks, MOST_STACKS));
        lock(&self.stacks).insert(key, known.clone());
        Ok(known)
    }
}

/// Dropping a code object can run Python, so that is left until the lock is free.
fn take_if_full<K, V>(table: &Mutex<FxHashMap<K, V>>, most: usize) -> Option<FxHashMap<K, V>> {
    let mut table = lock(table);
    (table.len() >= most).then(|| std::mem::take(&mut *table))
}

/// The calling thread's frames, innermost first.
pub fn frames(py: Python<'_>) -> impl Iterator<Item = Bound<'_, PyAny>> {
    // SAFETY: the thread is attached, and the result is a borrowed frame or null.
    let innermost = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) };
    std::iter::successors(innermost, interpreter::caller)
}

/// `frame` comes from [`frames`] or from the interpreter's trace hook, here and below.
pub fn code<'py>(frame: &Bound<'py, PyAny>) -> Bound<'py, PyAny> {
    // SAFETY: it is a live frame, and the result is a new reference that is never null.
    unsafe {
        Bound::from_owned_ptr(
            frame.py(),
            ffi::PyFrame_GetCode(frame.as_ptr().cast()).cast(),
        )
    }
}

pub fn line(frame: &Bound<PyAny>) -> u32 {
    // SAFETY: it is a live frame.
    unsafe { ffi::PyFrame_GetLineNumber(frame.as_ptr().cast()) }.max(0) as u32
}
