//! Reads the calling thread's Python frames. It only reads, and needs no GIL: a thread's own frames
//! cannot change while it is in native code.

use std::ops::ControlFlow;
use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};
use pyo3::{ffi, intern};

use crate::record::{mix, stack};

/// Offsets in bytes, from the headers of each version on a 64-bit machine.
#[derive(Clone, Copy)]
struct Layout {
    /// The pointers that lead from a thread's state to its innermost frame.
    top: &'static [usize],
    code: usize,
    caller: usize,
    instruction: usize,
    variables: usize,
    /// Where the characters of an ASCII string begin.
    characters: usize,
    minor_version: u8,
}

static LAYOUT: OnceLock<Option<Layout>> = OnceLock::new();
/// From Python 3.14 a frame's references carry flags in their lowest bits.
const TAG_BITS: usize = 3;

/// # Safety
/// `base + offset` is readable and aligned.
unsafe fn word(base: usize, offset: usize) -> usize {
    // SAFETY: as above.
    unsafe { *((base + offset) as *const usize) }
}

/// Chooses the layout, and checks it against the public API. Call it from a Python function.
pub fn set_up(py: Python) -> PyResult<()> {
    let flags: String = py
        .import("sys")?
        .getattr("abiflags")
        .map_or(Ok("none".into()), |flags| flags.extract())?;
    let minor_version = py.version_info().minor;
    let known: Option<(&[usize], [usize; 5])> = match minor_version {
        _ if !flags.is_empty()
            || cfg!(not(all(
                target_pointer_width = "64",
                target_endian = "little"
            ))) =>
        {
            None
        }
        10 => Some((&[24], [32, 24, 96, 352, 48])),
        11 => Some((&[56, 8], [32, 48, 56, 72, 48])),
        12 => Some((&[56, 0], [0, 8, 56, 72, 40])),
        13 => Some((&[72], [0, 8, 56, 72, 40])),
        14 => Some((&[72], [0, 8, 56, 80, 40])),
        _ => None,
    };
    let layout = known.map(
        |(top, [code, caller, instruction, variables, characters])| Layout {
            top,
            code,
            caller,
            instruction,
            variables,
            characters,
            minor_version,
        },
    );
    let innermost = stack::frames(py)
        .next()
        .map(|frame| stack::code(&frame).as_ptr() as usize);
    let agrees = |layout: &Layout| {
        layout.walk(|frame| ControlFlow::Break(layout.code_of(frame))) == innermost
    };
    LAYOUT.get_or_init(|| layout.filter(agrees));
    Ok(())
}

impl Layout {
    /// Visits the frames from the innermost on.
    fn walk<T>(&self, mut visit: impl FnMut(usize) -> ControlFlow<T>) -> Option<T> {
        // SAFETY: the state is this thread's own or null, and each of its frames is live.
        unsafe {
            let thread = ffi::PyGILState_GetThisThreadState() as usize;
            let mut frame =
                self.top.iter().fold(
                    thread,
                    |base, &offset| if base == 0 { 0 } else { word(base, offset) },
                );
            // The interpreter has frames of its own between those of the job.
            for _ in 0..2 * stack::MAX_DEPTH {
                if frame == 0 {
                    break;
                }
                if let ControlFlow::Break(found) = visit(frame) {
                    return Some(found);
                }
                frame = word(frame, self.caller);
            }
        }
        None
    }

    fn code_of(&self, frame: usize) -> usize {
        // SAFETY: `frame` comes from `walk`.
        unsafe { word(frame, self.code) & !TAG_BITS }
    }
}

/// A number that stands for the code and the place of each frame, while that code is alive.
pub fn stack_hash() -> Option<u64> {
    let (layout, mut hash) = (LAYOUT.get()?.as_ref()?, 1);
    // On 3.10 the place is a 32-bit offset, and then it is a pointer.
    let mask = if layout.minor_version == 10 {
        u32::MAX as usize
    } else {
        usize::MAX
    };
    layout.walk::<()>(|frame| {
        // SAFETY: `frame` comes from `walk`.
        let instruction = unsafe { word(frame, layout.instruction) } & mask;
        hash = mix(
            hash,
            (layout.code_of(frame).rotate_left(29) ^ instruction) as u64,
        );
        ControlFlow::Continue(())
    });
    Some(hash)
}

/// Where a function keeps one of its variables.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Slot {
    code: usize,
    index: usize,
    /// An inner function shares it.
    is_cell: bool,
}

impl Slot {
    /// The slot is valid while `code` is alive.
    pub fn of(code: &Bound<PyAny>, name: &Bound<PyString>) -> PyResult<Option<Self>> {
        let py = code.py();
        let names = |attribute| {
            Ok::<_, PyErr>(
                code.getattr(attribute)?
                    .cast_into::<PyTuple>()?
                    .iter()
                    .collect::<Vec<_>>(),
            )
        };
        let (plain, mut cells) = (
            names(intern!(py, "co_varnames"))?,
            names(intern!(py, "co_cellvars"))?,
        );
        let among = |names: &[Bound<PyAny>], name: &Bound<PyAny>| {
            names.iter().position(|own| own.eq(name).unwrap_or(false))
        };
        let is_shared = among(&cells, name).is_some();
        // From 3.11 a parameter that is shared has one slot, and not two.
        if py.version_info() >= (3, 11) {
            cells.retain(|cell| among(&plain, cell).is_none());
        }
        cells.extend(names(intern!(py, "co_freevars"))?);
        let cell = among(&cells, name).map(|index| plain.len() + index);
        Ok(cell.or(among(&plain, name)).map(|index| Self {
            code: code.as_ptr() as usize,
            index,
            is_cell: is_shared || cell.is_some(),
        }))
    }

    /// The variable's value in a frame, on Python 3.10 and 3.11. There `f_locals` would fill a
    /// dictionary that the job can see, and that keeps its tensors alive.
    pub fn read<'py>(self, frame: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
        /// On 3.11 a frame object points to the interpreter's frame from here.
        const DATA: usize = 24;
        let layout = LAYOUT.get()?.filter(|layout| layout.minor_version <= 11)?;
        // SAFETY: the frame is live and runs this slot's code, so the slot is a reference or null.
        let value = unsafe {
            let object = frame.as_ptr() as usize;
            let data = if layout.minor_version == 11 {
                word(object, DATA)
            } else {
                object
            };
            let value = (layout.code_of(data) == self.code)
                .then(|| word(data, layout.variables + 8 * self.index))?;
            Bound::from_borrowed_ptr_or_opt(frame.py(), value as *mut ffi::PyObject)?
        };
        if self.is_cell {
            value.getattr(intern!(frame.py(), "cell_contents")).ok()
        } else {
            Some(value)
        }
    }

    /// A number for the value in the innermost frame that runs this code: the hash of an ASCII
    /// string, or else the object's address.
    pub fn value_hash(self) -> Option<u64> {
        /// In an object and in a string: the type, the length, and the flags for compact ASCII.
        const TYPE: usize = 8;
        const LENGTH: usize = 16;
        const FLAGS: (usize, usize) = (32, 0x60);
        let layout = LAYOUT.get()?.filter(|_| !self.is_cell)?;
        let is_ours = |frame| {
            if layout.code_of(frame) == self.code {
                ControlFlow::Break(frame)
            } else {
                ControlFlow::Continue(())
            }
        };
        let frame = layout.walk(is_ours)?;
        // SAFETY: the frame keeps the object alive, and neither its type nor a string can change.
        unsafe {
            let object = word(frame, layout.variables + 8 * self.index) & !TAG_BITS;
            if object == 0 || word(object, TYPE) != &raw const ffi::PyUnicode_Type as usize {
                return Some(object as u64);
            }
            (word(object, FLAGS.0) & FLAGS.1 == FLAGS.1).then(|| {
                let text = std::slice::from_raw_parts(
                    (object + layout.characters) as *const u8,
                    word(object, LENGTH),
                );
                text.iter().fold(2, |hash, &byte| mix(hash, byte.into()))
            })
        }
    }
}
