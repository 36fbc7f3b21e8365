//! The journal, as the Python recorder sees it. Once recording has stopped, every method does
//! nothing.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tracediff_core::journal::{EncodedSite, MarkKind, Site, UserCode, Writer};
use tracediff_core::read::shows_unfinished_calls;
use tracediff_core::{Op, Signature, Tensor};

use super::capture::{Capture, Captured, Replayed};
use super::graph::Graph;
use super::sink::Sink;
use super::stack::{self, Code, Files, SavedStack, Stack, site};
use super::tap::Answers;
use super::{lock, sentinel, signals};

#[pyclass(frozen, module = "tracediff._core")]
pub struct Journal {
    pub sink: Arc<Sink>,
    pub files: Arc<Files>,
    pub answers: Mutex<Answers>,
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

fn nowhere() -> EncodedSite {
    EncodedSite::from(&Site::default())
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
    ) -> PyResult<Self> {
        let user_code = UserCode::new(std::env::current_dir()?, standard_library, user_packages);
        let sink = Arc::new(Sink::create(path, max_bytes)?);
        Ok(Self {
            files: Arc::new(Files::new(sink.clone(), user_code, keep_source)),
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

    fn fact(&self, json: &str, pinned: bool) {
        self.sink.with(|writer| writer.fact(json, pinned));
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
            let id = writer.define_group(name, description, backend, generation, &ranks);
            writer.resume_numbering(id, issued);
            Ok(id)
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
            .with(|writer| writer.call(group, &signature, &site, None));
        Ok(())
    }

    fn created(&self, group: u32) {
        self.sink.with(|writer| writer.created(group));
    }

    /// A name may now stand for another group.
    fn forget_routes(&self) {
        let _forgotten = lock(&self.answers).take_routes();
    }

    /// `token` is equal for equal sets of passes.
    fn set_backward_passes(&self, token: i64) {
        lock(&self.answers).backward_passes = token;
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
            nowhere().into()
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
    /// of device, and `inputs` are dtypes and shapes.
    fn call(
        &self,
        py: Python,
        group: u32,
        op: &str,
        place: (String, String),
        inputs: Vec<(String, Vec<u64>)>,
        capture: Option<&Capture>,
    ) -> PyResult<()> {
        let tensor = |(dtype, shape): (String, _)| Tensor::new(&dtype, shape);
        let signature = Signature {
            op: Op::parse(op),
            backend: place.0,
            device: place.1,
            inputs: inputs.into_iter().map(tensor).collect(),
            exact: true,
            ..Signature::default()
        };
        let site = self.here(py)?;
        match capture {
            Some(capture) => capture.push(Captured::Call {
                group,
                signature: signature.into(),
                purpose: String::new(),
                module: String::new(),
                autograd_node: String::new(),
            }),
            None => {
                _ = self
                    .sink
                    .with(|writer| writer.call(group, &signature, &site, None))
            }
        }
        Ok(())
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

    /// On a network filesystem, other hosts see the records only after this.
    fn sync(&self, py: Python) {
        py.detach(|| {
            self.sink
                .with(|writer| writer.handle())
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

    /// Whether a signal is waiting to kill the process.
    fn is_dying(&self) -> bool {
        signals::fatal().is_some()
    }

    fn fail(&self, reason: &str) {
        self.sink.fail(reason);
    }

    /// Lets a signal that was put off have its way.
    fn close(&self) {
        self.sink.close();
        signals::unhook();
        signals::fatal().into_iter().for_each(signals::die);
    }

    /// In a forked child, to which the journal is already closed.
    fn disown(&self) {
        signals::forget();
    }
}
