//! The journal, as the Python recorder sees it. Once recording has stopped, every method does
//! nothing.

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tracediff_core::journal::{
    EncodedSignature, EncodedSite, MarkKind, Purpose, Site, UserCode, Writer,
};
use tracediff_core::privacy::{Author, redact_message};
use tracediff_core::read::shows_unfinished_calls;
use tracediff_core::{Op, Signature, Tensor};

use super::capture::{Capture, Captured, Replayed};
use super::graph::Graph;
use super::private::frames;
use super::repeats::Repeats;
use super::shared_memory::{SharedMemory, duplicate};
use super::sink::Sink;
use super::stack::{self, Code, Files, SavedStack, Stack, site};
use super::tap::Answers;
use super::{lock, sentinel, signals};

#[pyclass(frozen, module = "tracediff._core")]
pub struct Journal {
    pub sink: Arc<Sink>,
    pub files: Arc<Files>,
    pub answers: Mutex<Answers>,
    pub repeats: &'static Repeats,
}

/// Code and line, innermost first.
type Places<'py> = Vec<(Bound<'py, PyAny>, u32)>;

impl Journal {
    fn here(&self, py: Python) -> PyResult<Arc<EncodedSite>> {
        Ok(self.files.current_stack(py)?.encoded.clone())
    }

    fn site_of(&self, places: &Places) -> PyResult<EncodedSite> {
        let frames = places
            .iter()
            .take(stack::MAX_DEPTH)
            .filter_map(|(code, line)| self.files.frame(code, *line).transpose());
        Ok(EncodedSite::from(&site(
            &frames.collect::<PyResult<Stack>>()?,
        )))
    }
}

fn nowhere() -> Arc<EncodedSite> {
    static NOWHERE: LazyLock<Arc<EncodedSite>> =
        LazyLock::new(|| EncodedSite::from(&Site::default()).into());
    NOWHERE.clone()
}

#[pymethods]
impl Journal {
    #[new]
    fn new(
        path: PathBuf,
        max_bytes: u64,
        standard_library: PathBuf,
        user_packages: Vec<String>,
        keep_source: bool,
        py: Python,
    ) -> PyResult<Self> {
        frames::set_up(py)?;
        let user_code = UserCode::new(std::env::current_dir()?, standard_library, user_packages);
        let sink = Arc::new(Sink::create(path, max_bytes)?);
        Ok(Self {
            files: Arc::new(Files::new(sink.clone(), user_code, keep_source)),
            repeats: Repeats::new(sink.clone()),
            sink,
            answers: Mutex::default(),
        })
    }

    #[getter]
    fn is_open(&self) -> bool {
        self.sink.is_open()
    }

    /// The number of calls and marks so far.
    fn event_count(&self) -> u64 {
        self.sink
            .with(|writer| Ok(writer.event_count()))
            .unwrap_or(0)
    }

    /// A number that grows with each sign of progress, and the seconds since the last.
    fn progress(&self) -> (u64, f64) {
        self.sink
            .with(|writer| Ok((writer.progress_count(), writer.quiet().as_secs_f64())))
            .unwrap_or_default()
    }

    /// Writes one of the facts of `journal::wire::facts`. A name or a key that the format does not
    /// have stops the recording, with a warning.
    #[pyo3(signature = (fact, /, **values))]
    fn note<'py>(
        &self,
        py: Python<'py>,
        fact: &str,
        values: Option<Bound<'py, PyDict>>,
    ) -> PyResult<()> {
        let values = values.unwrap_or_else(|| PyDict::new(py));
        values.set_item("fact", fact)?;
        let json: serde_json::Value = pythonize::depythonize(&values)?;
        self.sink.with(|writer| writer.fact(&json.to_string()));
        Ok(())
    }

    /// Makes this the journal that the native kernel and the waits write to.
    fn make_current(&self) {
        self.repeats.make_current();
    }

    /// `memory` is the descriptor of a file that the keeper has too.
    fn share_backlog(&self, memory: i32) -> PyResult<()> {
        let memory = Box::new(SharedMemory::map(&duplicate(memory)?)?);
        self.sink.with(|writer| writer.set_backlog(Some(memory)));
        Ok(())
    }

    fn unshare_backlog(&self) {
        self.sink.with(|writer| writer.set_backlog(None));
    }

    /// How many calls were recorded without Python.
    fn native_call_count(&self) -> u64 {
        self.repeats.count.load(Relaxed)
    }

    fn group(
        &self,
        name: &str,
        description: &str,
        backend: &str,
        generation: u32,
        ranks: Vec<u32>,
        issued: u32,
    ) -> u32 {
        let id = self.sink.with(|writer| {
            Ok(writer.define_group(name, description, backend, generation, &ranks, issued))
        });
        id.unwrap_or(0)
    }

    /// Before a group is made.
    fn creating(&self, py: Python, group: u32, op: &str) -> PyResult<()> {
        let (signature, site) = (
            Signature {
                op: Op::parse(op),
                ..Signature::default()
            },
            self.here(py)?,
        );
        self.sink
            .with(|writer| writer.call(group, &(&signature).into(), &site, None));
        Ok(())
    }

    fn created(&self, group: u32) {
        self.sink.with(|writer| writer.created(group));
    }

    /// A name or an address may now stand for another group or FSDP unit. It can serve as the
    /// callback of a weak reference.
    #[pyo3(signature = (_reference = None, /))]
    fn forget_calls(&self, _reference: Option<Bound<PyAny>>) {
        if self.sink.is_open() {
            let _forgotten = lock(&self.answers).take_routes();
            self.repeats.forget();
        }
    }

    /// `token` is equal for equal sets of passes.
    fn set_backward_passes(&self, token: i64) {
        self.repeats
            .backward_passes
            .store(token.cast_unsigned(), Relaxed);
    }

    fn set_capturing(&self, is_capturing: bool) {
        self.repeats.is_capturing.store(is_capturing, Relaxed);
    }

    /// For the DDP model with this id, or for all.
    fn restart_buckets(&self, model: Option<usize>) {
        self.repeats.restart_buckets(model);
    }

    fn reject(&self, group: u32, reason: &str) {
        self.sink.with(|writer| writer.reject(group, reason));
    }

    fn stack(&self, py: Python) -> PyResult<SavedStack> {
        self.files.current_stack(py).map(SavedStack)
    }

    fn mark(&self, py: Python, kind: &str, detail: u64, capture: Option<&Capture>) -> PyResult<()> {
        let kind: MarkKind = kind
            .parse()
            .map_err(|_| PyValueError::new_err("no such mark"))?;
        let needs_stack = matches!(kind, MarkKind::Batch | MarkKind::Forward | MarkKind::Step);
        let site = if needs_stack {
            self.here(py)?
        } else {
            nowhere()
        };
        match capture {
            Some(capture) => capture.push(Captured::Mark { kind, site, detail }),
            None => _ = self.sink.with(|writer| writer.mark(kind, &site, detail)),
        }
        Ok(())
    }

    fn backward(&self, stack: &SavedStack, graph: &Graph, capture: Option<&Capture>) {
        let (site, graph) = (stack.0.encoded.clone(), graph.0.clone());
        match capture {
            Some(capture) => capture.push(Captured::Backward { site, graph }),
            None => _ = self.sink.with(|writer| writer.backward(&site, &graph)),
        }
    }

    /// The pass that is ending had another graph than was written for it.
    fn correct_graph(&self, graph: &Graph) {
        self.sink.with(|writer| writer.correct_graph(&graph.0));
    }

    /// Without a capture, the graph was made before recording began.
    fn replay(&self, py: Python, capture: Option<&Capture>) -> PyResult<Replayed> {
        let stack = self.files.current_stack(py)?;
        let replayed = self.sink.with(|writer| {
            writer.in_batches(|writer| {
                writer.mark(MarkKind::Replay, &nowhere(), capture.is_some().into())?;
                capture.map_or(Ok(Replayed::default()), |capture| {
                    capture.replay(writer, &stack.site())
                })
            })
        });
        Ok(replayed.unwrap_or_default())
    }

    /// A collective that is none of `torch.distributed`'s ops. `place` is its backend and its type
    /// of device, and `inputs` are dtypes and shapes. Returns its `seq`, unless it is captured.
    fn call(
        &self,
        py: Python,
        group: u32,
        name: &str,
        place: (String, String),
        inputs: Vec<(String, Vec<u64>)>,
        capture: Option<&Capture>,
    ) -> PyResult<Option<u32>> {
        let tensor = |(dtype, shape): (String, _)| Tensor::new(&dtype, shape);
        let op = if super::is_collective(name) {
            Op::parse(name)
        } else {
            Op::Other
        };
        let signature = EncodedSignature::from(&Signature {
            op,
            backend: place.0,
            device: place.1,
            inputs: inputs.into_iter().map(tensor).collect(),
            exact: true,
            ..Signature::default()
        });
        let purpose = (op == Op::Other).then(|| Purpose::Named { name: name.into() });
        if let Some(capture) = capture {
            let (module, autograd_node) = Default::default();
            capture.push(Captured::Call {
                group,
                signature,
                purpose,
                module,
                autograd_node,
            });
            return Ok(None);
        }
        let stack = self.files.current_stack(py)?;
        let site = EncodedSite::from(&Site {
            purpose,
            ..stack.site()
        });
        Ok(self
            .sink
            .with(|writer| writer.call(group, &signature, &site, None)))
    }

    /// The call with this group and `seq` has returned.
    fn waited(&self, call: (u32, u32), seconds: f64) {
        let time = Duration::try_from_secs_f64(seconds).unwrap_or_default();
        self.sink.with(|writer| writer.waited(time, Some(call)));
    }

    /// `places` are the frames that the exception has left, and `author` is `torch`, `native` or
    /// `python`. `names` are those of the job's parameters.
    fn redact(&self, message: &str, author: &str, places: Places, names: &str) -> PyResult<String> {
        let author = match author {
            "torch" => Author::Torch,
            "native" => Author::NativeCode,
            _ => Author::PythonCode,
        };
        let mut vocabulary = self.files.vocabulary(places.iter().map(|(code, _)| code))?;
        vocabulary.add(names);
        Ok(redact_message(message, author, &vocabulary))
    }

    /// Progress that is no event.
    fn working(&self) {
        self.sink.with(Writer::working);
    }

    fn begin_pass(
        &self,
        py: Python,
        id: u32,
        ordinal: u32,
        dataset_length: Option<u64>,
        sampler: &str,
    ) -> PyResult<()> {
        let site = self.here(py)?;
        self.sink
            .with(|writer| writer.begin_pass(id, &site, ordinal, dataset_length, sampler));
        Ok(())
    }

    /// Returns false if there are too many to keep.
    fn samples(&self, pass: u32, indices: Vec<u64>) -> bool {
        self.sink
            .with(|writer| writer.samples(pass, indices))
            .unwrap_or(false)
    }

    fn end_pass(&self, pass: u32) {
        self.sink.with(|writer| writer.end_pass(pass));
    }

    fn handling(&self, name: &str, message: &str) {
        self.sink.with(|writer| writer.handling(name, message));
    }

    fn snapshot(&self, places: Places, waiting: bool) -> PyResult<()> {
        let site = self.site_of(&places)?;
        self.sink.with(|writer| writer.snapshot(&site, waiting));
        Ok(())
    }

    fn raised(&self, places: Places, name: &str, message: &str) -> PyResult<()> {
        let site = self.site_of(&places)?;
        self.sink.with(|writer| writer.raised(&site, name, message));
        Ok(())
    }

    /// Returns whether the dump shows a call that has not finished.
    fn flight(&self, bytes: &[u8]) -> bool {
        self.sink.with(|writer| writer.flight(bytes));
        shows_unfinished_calls(bytes)
    }

    /// The innermost frames of the calling thread that run the user's code.
    fn user_frames<'py>(&self, py: Python<'py>, most: usize) -> Vec<Bound<'py, PyAny>> {
        stack::frames(py)
            .filter(|frame| {
                self.files
                    .classify(&stack::code(frame))
                    .is_ok_and(|code| code != Code::Library)
            })
            .take(most)
            .collect()
    }

    /// The file's id and the line of the first of those frames.
    fn user_line(&self, py: Python) -> PyResult<Option<(u32, u32)>> {
        let Some(frame) = self.user_frames(py, 1).pop() else {
            return Ok(None);
        };
        let file = self.files.id(&stack::code(&frame))?;
        Ok(file.map(|file| (file, stack::line(&frame))))
    }

    fn flush(&self) {
        self.sink.with(Writer::flush);
    }

    /// On a network filesystem, other hosts see the records only after this.
    fn sync(&self, py: Python) {
        py.detach(|| {
            self.sink
                .with(|writer| writer.flush().and_then(|()| writer.handle()))
                .map(|file| file.sync_data())
        });
    }

    fn start_sentinel(&self) -> PyResult<()> {
        Ok(sentinel::start(self.sink.clone())?)
    }

    fn hook_signal(&self, signal: i32, python_handles: bool) {
        if self.sink.is_open() {
            signals::hook(signal, python_handles);
        }
    }

    fn unhook_signals(&self) {
        signals::unhook();
    }

    /// Whether a signal is waiting to kill the process.
    fn is_dying(&self) -> bool {
        signals::fatal().is_some()
    }

    fn fail(&self, reason: &str) {
        self.sink.fail(reason);
    }

    /// Lets a signal that was put off have its way.
    fn close(&self) {
        self.forget_calls(None);
        self.sink.close();
        signals::unhook();
        signals::fatal().into_iter().for_each(signals::die);
    }

    /// In a forked child, to which the journal is already closed.
    fn disown(&self) {
        signals::forget();
    }
}
