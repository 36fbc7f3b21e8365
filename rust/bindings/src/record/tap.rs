//! The kernel that sees each collective before it can block, through Python's objects.
//!
//! It asks Python where a group's calls go, and what a call is for. Where the native kernel is in
//! use, it gets only the calls that are new to that one, and teaches it.

use std::hash::BuildHasher;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use pyo3::{ffi, intern};
use rustc_hash::{FxBuildHasher, FxHashMap};
use tracediff_core::journal::EncodedSite;
use tracediff_core::{Op, Signature};

use super::arguments::{Layout, Readers, Tensors, apply};
use super::capture::Captured;
use super::context::Context;
use super::journal::Journal;
use super::repeats::{Answer, DependsOn, RawCall, Repeats};
use super::route::Route;
use super::stack::KnownStack;
use super::{lock, this_thread, waits};

const MOST_SITES: usize = 1 << 14;

/// The attributes of `tracediff._record.probes.collectives.Callbacks`.
#[derive(FromPyObject)]
struct Callbacks {
    current_journal: Py<PyAny>,
    route: Py<PyAny>,
    describe: Py<PyAny>,
    failed: Py<PyAny>,
    own_message: Py<PyAny>,
}

/// All that decides a context which does not vary. Names are given by their hashes.
#[derive(PartialEq, Eq, Hash)]
struct Place {
    stack: u64,
    op: Op,
    thread: usize,
    autograd_node: u64,
    backward_passes: u64,
    asynchronous: Option<bool>,
}

/// What Python has answered during one recording.
#[derive(Default)]
pub struct Answers {
    /// By the group's name, the dispatch keys, and whether the call is a barrier.
    routes: FxHashMap<(u64, u64, bool), Arc<Route>>,
    sites: FxHashMap<Place, Arc<EncodedSite>>,
}

impl Answers {
    /// The caller drops the result once it has let go of its lock.
    pub fn take_routes(&mut self) -> impl Sized + use<> {
        std::mem::take(&mut self.routes)
    }
}

/// What follows from one set of dispatch keys.
struct Keys {
    number: u64,
    later: Py<PyAny>,
    /// Fake and meta tensors pass through while a compiler traces, and nothing is sent.
    sends_nothing: bool,
    /// The key of the backend's kernel, if that comes next.
    device_key: Option<u16>,
}

/// A call that is in the journal.
struct Recorded {
    group: u32,
    /// For the native kernel, once the backend has accepted the call.
    lesson: Option<Lesson>,
}

struct Lesson {
    repeats: &'static Repeats,
    call: RawCall,
    key: (DependsOn, Option<u64>),
    answer: Answer,
}

/// Where a call came from, and what else decides that.
struct Origin {
    site: Arc<EncodedSite>,
    depends_on: DependsOn,
    key: Option<u64>,
    bucket_of: Option<usize>,
}

/// One call, as far as it has been read.
struct Reading<'a, 'py> {
    journal: &'a Journal,
    route: &'a Route,
    signature: &'a Signature,
    stack: &'a KnownStack,
    first_tensor: &'a Bound<'py, PyAny>,
    asynchronous: Option<bool>,
    raw: Option<&'a RawCall>,
}

#[pyclass(frozen, module = "tracediff._core")]
pub struct Tap {
    name: String,
    layout: Layout,
    redispatch: Py<PyAny>,
    readers: Readers,
    callbacks: Callbacks,
    keys: Mutex<Vec<Arc<Keys>>>,
}

#[pymethods]
impl Tap {
    #[new]
    fn new(
        name: String,
        parameters: Vec<String>,
        redispatch: Py<PyAny>,
        readers: Readers,
        callbacks: Callbacks,
    ) -> PyResult<Self> {
        let layout = Layout::new(&name, &parameters)
            .ok_or_else(|| PyValueError::new_err("the op has no group"))?;
        Ok(Self {
            name,
            layout,
            redispatch,
            readers,
            callbacks,
            keys: Mutex::default(),
        })
    }

    #[pyo3(signature = (keys, /, *arguments, **keywords))]
    fn __call__<'py>(
        &self,
        keys: &Bound<'py, PyAny>,
        arguments: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (raw, py, keys) = (Repeats::take_open_call(), keys.py(), self.keys(keys)?);
        let recorded = if keys.sends_nothing {
            None
        } else {
            self.record_safely(&keys, arguments, raw)?
        };
        let all: Vec<_> = [keys.later.bind(py).clone()]
            .into_iter()
            .chain(arguments)
            .collect();
        let result = self
            .redispatch
            .bind(py)
            .call(PyTuple::new(py, all)?, keywords);
        match (recorded, &result) {
            (Some(Recorded { group, .. }), Err(error))
                if error.is_instance_of::<PyException>(py) =>
            {
                self.callbacks
                    .failed
                    .call1(py, (group, error.clone_ref(py)))?;
            }
            (
                Some(Recorded {
                    lesson: Some(own), ..
                }),
                Ok(_),
            ) => own.repeats.learn(own.call, own.key, own.answer),
            _ => {}
        }
        result
    }
}

impl Tap {
    fn keys(&self, keys: &Bound<PyAny>) -> PyResult<Arc<Keys>> {
        let number: u64 = apply(&self.readers.keys_number, keys)?.extract()?;
        if let Some(known) = lock(&self.keys).iter().find(|known| known.number == number) {
            return Ok(known.clone());
        }
        let later = keys.bitand(&self.readers.keys_after_ours)?;
        let next = self
            .readers
            .device_keys
            .bind(keys.py())
            .get_item(later.call_method0("highestPriorityTypeId")?)?;
        let new = Arc::new(Keys {
            number,
            device_key: next.map(|key| key.extract()).transpose()?,
            later: later.unbind(),
            sends_nothing: keys
                .call_method1("has", (&self.readers.meta_key,))?
                .extract()?,
        });
        lock(&self.keys).push(new.clone());
        Ok(new)
    }

    fn record_safely(
        &self,
        keys: &Keys,
        arguments: &Bound<PyTuple>,
        raw: Option<RawCall>,
    ) -> PyResult<Option<Recorded>> {
        let current = self
            .callbacks
            .current_journal
            .bind(arguments.py())
            .call0()?;
        let Some(journal) = current
            .cast::<Journal>()
            .ok()
            .map(Bound::get)
            .filter(|journal| journal.sink.is_open())
        else {
            return Ok(None);
        };
        let reason = match catch_unwind(AssertUnwindSafe(|| {
            self.record(journal, keys, arguments, raw)
        })) {
            Ok(Ok(recorded)) => return Ok(recorded),
            Ok(Err(error)) => self.reraise_if_from_job(arguments.py(), error)?,
            Err(_) => "a fault in reading a collective".into(),
        };
        journal.sink.fail(&reason);
        Ok(None)
    }

    /// Even native code may run a signal handler, whose exception must reach the job. Gives the
    /// message of any other.
    fn reraise_if_from_job(&self, py: Python, error: PyErr) -> PyResult<String> {
        let message = self
            .callbacks
            .own_message
            .call1(py, (error.clone_ref(py),))?;
        message.extract::<Option<String>>(py)?.ok_or(error)
    }

    fn record(
        &self,
        journal: &Journal,
        keys: &Keys,
        arguments: &Bound<PyTuple>,
        raw: Option<RawCall>,
    ) -> PyResult<Option<Recorded>> {
        let (py, tensors) = (arguments.py(), self.layout.tensors(arguments)?);
        let group = self
            .readers
            .unbox_group
            .bind(py)
            .call1((arguments.get_item(self.layout.group)?,))?;
        let (Some(route), Some(first_tensor)) = (
            self.route(journal, keys.number, &group, &tensors)?,
            tensors.iter().flatten().next(),
        ) else {
            return Ok(None);
        };
        let base = Signature {
            backend: route.backend.clone(),
            device: route.device.clone(),
            ..Signature::default()
        };
        let signature = self.unseen(py, || {
            self.layout
                .signature(&self.readers, arguments, &tensors, base, route.group_size)
        })?;
        let (stack, asynchronous) = (
            journal.files.current_stack(py)?,
            self.layout.is_asynchronous(arguments),
        );
        // A monitored barrier blocks, and only the tap sees why it fails.
        let raw = raw.filter(|raw| {
            raw.group == route.group_address
                && route.is_native()
                && signature.op != Op::MonitoredBarrier
        });
        let reading = Reading {
            journal,
            route: &route,
            signature: &signature,
            stack: &stack,
            first_tensor,
            asynchronous,
            raw: raw.as_ref(),
        };
        let Some(Origin {
            site,
            depends_on,
            key,
            bucket_of,
        }) = self.origin(&reading)?
        else {
            return Ok(None);
        };
        let backend_seq = route
            .backend_seq(signature.op, &group)
            .or_else(|error| self.reraise_if_from_job(py, error).map(|_| None))?;
        let group = route.group_id;
        let seq = journal
            .sink
            .with(|writer| writer.call(group, &(&signature).into(), &site, backend_seq));
        waits::note_call(group, seq, asynchronous);
        let raw = raw.filter(|_| !journal.repeats.is_capturing.load(Relaxed));
        let lesson = raw.zip(keys.device_key).map(|(call, next_key)| Lesson {
            repeats: journal.repeats,
            call,
            key: (depends_on, key),
            answer: Answer {
                route,
                layout: self.layout,
                signature,
                site,
                asynchronous,
                bucket_of,
                next_key,
                stack,
            },
        });
        Ok(Some(Recorded { group, lesson }))
    }

    /// Reads tensors without reaching the `__torch_function__` of a subclass or a mode.
    fn unseen<T>(&self, py: Python, read: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let guard = self.readers.without_torch_function.bind(py).call0()?;
        guard.call_method0(intern!(py, "__enter__"))?;
        let result = read();
        guard.call_method1(intern!(py, "__exit__"), (py.None(), py.None(), py.None()))?;
        result
    }

    fn route(
        &self,
        journal: &Journal,
        keys: u64,
        group: &Bound<PyAny>,
        tensors: &Tensors,
    ) -> PyResult<Option<Arc<Route>>> {
        let (py, is_barrier) = (group.py(), self.layout.is_barrier());
        let Some(first) = tensors.iter().flatten().next() else {
            return Ok(None);
        };
        let key = (
            hash(group.getattr(intern!(py, "group_name"))?.cast()?)?,
            keys,
            is_barrier,
        );
        if let Some(route) = lock(&journal.answers).routes.get(&key) {
            return Ok(Some(route.clone()));
        }
        let device = self.unseen(py, || self.readers.device_of.call1(py, (first,)))?;
        let answer = self
            .callbacks
            .route
            .bind(py)
            .call1((group, device, is_barrier))?;
        let route = answer.extract::<Option<Route>>()?.map(Arc::new);
        lock(&journal.answers)
            .routes
            .extend(route.clone().map(|route| (key, route)));
        Ok(route)
    }

    /// `None` if the call goes into a CUDA graph instead, or recording has stopped.
    fn origin(&self, call: &Reading) -> PyResult<Option<Origin>> {
        let Reading {
            journal,
            route,
            signature,
            stack,
            asynchronous,
            ..
        } = *call;
        let (py, repeats) = (call.first_tensor.py(), journal.repeats);
        let node = self.readers.current_autograd_node.bind(py).call0()?;
        let place = Place {
            stack: stack.id,
            op: self.layout.op,
            thread: this_thread(),
            autograd_node: hash(&node.get_type().name()?)?,
            backward_passes: repeats.backward_passes.load(Relaxed),
            asynchronous,
        };
        let key_for = |depends_on| repeats.key_for(call.raw?, depends_on);
        let is_routine = !repeats.is_capturing.load(Relaxed) && !is_handling_an_exception(py);
        let known = lock(&journal.answers).sites.get(&place).cloned();
        if let Some(site) = known.filter(|_| is_routine) {
            let depends_on = DependsOn::Nothing;
            return Ok(Some(Origin {
                site,
                depends_on,
                key: key_for(depends_on),
                bucket_of: None,
            }));
        }
        let dtype = signature.inputs.first().map_or("", |tensor| &tensor.dtype);
        let answer = self.callbacks.describe.bind(py).call1((
            &self.name,
            dtype,
            &route.device,
            call.first_tensor,
        ))?;
        let Some(context) = answer.extract::<Option<Context>>()? else {
            return Ok(None);
        };
        let depends_on = if is_routine {
            context.depends_on(&route.device)?
        } else {
            DependsOn::Unknown
        };
        let (key, purpose) = (key_for(depends_on), context.purpose(repeats));
        if let Some(capture) = context.capture {
            capture.get().push(Captured::Call {
                group: route.group_id,
                signature: signature.into(),
                purpose,
                module: context.module,
                autograd_node: context.autograd_node,
            });
            return Ok(None);
        }
        let site = Arc::new(context.encode(journal, stack, purpose, asynchronous)?);
        if depends_on == DependsOn::Nothing {
            let sites = &mut lock(&journal.answers).sites;
            if sites.len() == MOST_SITES {
                sites.clear();
            }
            sites.insert(place, site.clone());
        }
        let bucket_of = context.bucket_of.map(|(id, _)| id);
        Ok(Some(Origin {
            site,
            depends_on,
            key,
            bucket_of,
        }))
    }
}

fn hash(text: &Bound<PyString>) -> PyResult<u64> {
    Ok(FxBuildHasher.hash_one(text.to_str()?))
}

fn is_handling_an_exception(py: Python) -> bool {
    let mut parts = [null_mut(); 3];
    let [kind, value, traceback] = &mut parts;
    // SAFETY: the thread is attached, and each part is set to a new reference or to null.
    let [_, value, _] = unsafe {
        ffi::PyErr_GetExcInfo(kind, value, traceback);
        parts.map(|part| Bound::from_owned_ptr_or_opt(py, part))
    };
    value.is_some_and(|value| !value.is_none())
}
