//! Reads the plain values that a statement is about to test. It runs no code of the user's: no
//! property, `__getattr__`, `__len__` or `__bool__`.

use std::ops::RangeInclusive;
use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::types::{
    PyBool, PyDict, PyFloat, PyFrozenSet, PyInt, PyList, PySet, PyString, PyTuple, PyType,
};
use pyo3::{ffi, intern};
use rustc_hash::FxHashSet;
use tracediff_core::Value;
use tracediff_core::privacy::{TextKey, names_a_secret};
use tracediff_core::syntax::{Field, Syntax};

use super::private::frames::Slot;
use super::{interpreter, lock, stack};

/// Hashing a longer string would take too long.
const LONGEST_STRING: isize = 1024;
const MOST_KEYS: usize = 256;

enum Access {
    Attribute(Py<PyString>),
    Key(Py<PyString>),
}

struct Path {
    name: Py<PyString>,
    is_local: bool,
    /// The code that it was last read in, and its place there.
    slot: Mutex<Option<(Py<PyAny>, Option<Slot>)>>,
    accesses: Vec<Access>,
}

/// A statement that decides something.
pub struct Test {
    pub lines: RangeInclusive<u32>,
    pub names: Vec<String>,
    paths: Vec<Path>,
}

/// The tests of one file, in order.
pub struct Tests {
    all: Vec<Test>,
    /// The strings that are written in it.
    literals: FxHashSet<String>,
    key: TextKey,
}

impl Tests {
    pub fn new(py: Python, source: &str, key: TextKey) -> Self {
        let name = |text: &str| PyString::intern(py, text).unbind();
        let access = |field: &Field| match field {
            Field::Attribute(attribute) => Access::Attribute(name(attribute)),
            Field::Key(key) => Access::Key(name(key)),
        };
        let syntax = Syntax::parse(source);
        let tests = syntax.tests().map(|mut test| {
            test.paths
                .retain(|(path, _)| !names_a_secret(path.to_string().trim_end_matches(['"', ']'])));
            let paths = test.paths.iter().map(|(path, is_local)| Path {
                name: name(&path.name),
                is_local: *is_local,
                slot: Mutex::default(),
                accesses: path.fields.iter().map(access).collect(),
            });
            Test {
                paths: paths.collect(),
                names: test
                    .paths
                    .iter()
                    .map(|(path, _)| path.to_string())
                    .collect(),
                lines: test.lines,
            }
        });
        Self {
            all: tests.collect(),
            literals: syntax
                .strings
                .iter()
                .cloned()
                .chain([String::new()])
                .collect(),
            key,
        }
    }

    /// The test that a move between two lines begins.
    pub fn begun_by(&self, from: u32, to: u32) -> Option<&Test> {
        let test = self
            .all
            .get(self.all.partition_point(|test| *test.lines.end() < to))?;
        (test.lines.contains(&to) && !test.lines.contains(&from)).then_some(test)
    }

    pub fn read(&self, test: &Test, frame: &Bound<PyAny>) -> PyResult<Vec<Value>> {
        let of_text = |text: &str| {
            if self.literals.contains(text) {
                Value::of_text(text)
            } else {
                self.key.value_of(text)
            }
        };
        let value = |path: &Path| {
            let object = path
                .variable(frame)?
                .and_then(|variable| path.follow(variable));
            Ok(object.map_or(Value::Unknown, |object| plain(&object, of_text)))
        };
        test.paths.iter().map(value).collect()
    }
}

impl Path {
    fn variable<'py>(&self, frame: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
        if !self.is_local {
            return Ok(global(frame, &self.name));
        } else if interpreter::reads_single_variables() {
            return interpreter::variable(frame, &self.name);
        }
        let code = stack::code(frame);
        let known = lock(&self.slot)
            .as_ref()
            .filter(|(own, _)| own.is(&code))
            .map(|&(_, slot)| slot);
        let slot = known.map_or_else(|| Slot::of(&code, self.name.bind(frame.py())), Ok)?;
        if known.is_none() {
            let _replaced = lock(&self.slot).replace((code.unbind(), slot));
        }
        Ok(slot.and_then(|slot| slot.read(frame)))
    }

    fn follow<'py>(&self, variable: Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
        self.accesses
            .iter()
            .try_fold(variable, |object, access| match access {
                Access::Attribute(name) => attribute(&object, name.bind(object.py())),
                Access::Key(key) => item(object.cast::<PyDict>().ok()?, key.bind(object.py())),
            })
    }
}

/// A lookup would call the `__eq__` of any other key that has the same hash.
fn item<'py>(dict: &Bound<'py, PyDict>, key: &Bound<PyString>) -> Option<Bound<'py, PyAny>> {
    let is_key = |own: &Bound<PyAny>| {
        own.is(key)
            || own
                .cast_exact::<PyString>()
                .is_ok_and(|own| own.as_any().eq(key).unwrap_or(false))
    };
    dict.iter()
        .take(MOST_KEYS)
        .find(|(own, _)| is_key(own))
        .map(|(_, value)| value)
}

/// A variable of a function's frame, or `None`. It leaves no trace in the frame.
#[pyfunction]
pub fn read_variable<'py>(
    frame: &Bound<'py, PyAny>,
    name: Bound<'py, PyString>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    if frame.get_type().fully_qualified_name()? != "frame" {
        return Ok(None);
    }
    if interpreter::reads_single_variables() {
        return interpreter::variable(frame, &name.unbind());
    }
    Ok(Slot::of(&stack::code(frame), &name)?.and_then(|slot| slot.read(frame)))
}

fn global<'py>(frame: &Bound<'py, PyAny>, name: &Py<PyString>) -> Option<Bound<'py, PyAny>> {
    let globals = frame.getattr(intern!(frame.py(), "f_globals")).ok()?;
    globals.cast::<PyDict>().ok()?.get_item(name).ok()?
}

fn plain(object: &Bound<PyAny>, of_text: impl Fn(&str) -> Value) -> Value {
    let length = |length: usize| Value::Length(length as u64);
    if object.is_none() {
        Value::None
    } else if let Ok(flag) = object.cast::<PyBool>() {
        Value::Bool(flag.is_true())
    } else if object.is_instance_of::<PyInt>() {
        object.extract().map_or(Value::Object, Value::Int)
    } else if let Ok(number) = object.cast::<PyFloat>() {
        Value::Float(number.value().to_bits())
    } else if let Ok(text) = object.cast::<PyString>() {
        // SAFETY: it is a live string.
        let is_short = unsafe { ffi::PyUnicode_GetLength(text.as_ptr()) } <= LONGEST_STRING;
        is_short
            .then(|| text.to_str().ok())
            .flatten()
            .map_or(Value::Object, of_text)
    } else if let Ok(list) = object.cast::<PyList>() {
        length(list.len())
    } else if let Ok(tuple) = object.cast::<PyTuple>() {
        length(tuple.len())
    } else if let Ok(dict) = object.cast::<PyDict>() {
        length(dict.len())
    } else if let Ok(set) = object.cast::<PySet>() {
        length(set.len())
    } else if let Ok(set) = object.cast::<PyFrozenSet>() {
        length(set.len())
    } else {
        Value::Object
    }
}

/// Whether looking an attribute up might call a descriptor, other than one of `__slots__`.
fn is_computed(class: &Bound<PyType>, name: &Bound<PyString>) -> bool {
    interpreter::class_attribute(class, name).is_none_or(|attribute| {
        let kind = attribute.get_type_ptr();
        // SAFETY: it is a live type, and the slot's number is valid.
        let getter = unsafe { ffi::PyType_GetSlot(kind, ffi::Py_tp_descr_get) };
        !getter.is_null() && kind != &raw mut ffi::PyMemberDescr_Type
    })
}

fn attribute<'py>(
    object: &Bound<'py, PyAny>,
    name: &Bound<'py, PyString>,
) -> Option<Bound<'py, PyAny>> {
    if is_computed(&object.get_type(), name) {
        return None;
    }
    // SAFETY: both are live, and the result is a new reference or null with an error set. The
    // generic lookup passes over any `__getattr__` and `__getattribute__`.
    unsafe {
        Bound::from_owned_ptr_or_err(
            object.py(),
            ffi::PyObject_GenericGetAttr(object.as_ptr(), name.as_ptr()),
        )
    }
    .ok()
}

/// An object's own `__dict__`, whatever its class makes of that name. A class has none.
#[pyfunction]
pub fn own_attributes<'py>(object: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
    if object.is_instance_of::<PyType>() {
        return None;
    }
    // SAFETY: it is a live object, and the result is a new reference or null with an error set.
    unsafe {
        Bound::from_owned_ptr_or_err(
            object.py(),
            ffi::PyObject_GenericGetDict(object.as_ptr(), std::ptr::null_mut()),
        )
    }
    .ok()
}
