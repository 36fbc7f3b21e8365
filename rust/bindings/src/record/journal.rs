//! The journal, as the Python recorder sees it. Once recording has stopped, every method does nothing.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread::{ThreadId, current};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tracediff_core::journal::{Definition, Record, SiteRecord, UserCode, encode};
use tracediff_core::model::{Graph, MarkKind, Op, Signature, Tensor, split_elements};
use tracediff_core::read::shows_unfinished_calls;

use super::sink::Sink;
use super::stack::{self, Files, Stack};
use super::{lock, sentinel, signals};

#[pyclass(frozen, module = "tracediff._core")]
pub struct Journal {
    pub sink: Arc<Sink>,
    pub files: Arc<Files>,
    /// Where backward was called. On a GPU its collectives come from another thread, which has no stack.
    backward: Mutex<Option<(ThreadId, Stack)>>,
}

/// The fields of `tracediff._record.tap.Call`, in order.
#[derive(FromPyObject)]
struct Call(String, String, String, Tensors, Tensors, String, Option<u32>, i64, Option<(Vec<i64>, Vec<i64>, usize)>);
type Tensors = Vec<(String, Vec<u64>)>;

/// The fields of `tracediff._record.context.Context`: purpose, module, autograd node, and a loop's key.
#[derive(FromPyObject)]
struct Context<'py>(String, String, String, Option<(Bound<'py, PyAny>, u32, String, String)>);

/// Code and line, innermost first.
type Places<'py> = Vec<(Bound<'py, PyAny>, u32)>;

fn site(stack: &Stack) -> SiteRecord<'_> {
    SiteRecord {
        stack: stack.iter().map(|(file, line, function)| (*file, *line, function.as_str())).collect(),
        ..SiteRecord::default()
    }
}

impl Journal {
    fn here(&self, py: Python) -> PyResult<Vec<u8>> {
        Ok(encode(&site(&self.files.current_stack(py)?)))
    }

    fn write_at<'a>(&self, places: &Places, record: impl FnOnce(u64, u32) -> Record<'a>) -> PyResult<()> {
        let frames = places.iter().filter_map(|(code, line)| self.files.frame(code, *line).transpose());
        let site = encode(&site(&frames.collect::<PyResult<Stack>>()?));
        self.sink.with(|writer| {
            let [site] = writer.define([(Definition::Site, &site)])?;
            writer.write(&record(writer.now(), site))
        });
        Ok(())
    }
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
        Ok(Self { files: Arc::new(Files::new(sink.clone(), user_code, keep_source)), sink, backward: Mutex::default() })
    }

    #[getter]
    fn is_open(&self) -> bool {
        self.sink.is_open()
    }

    /// The number of calls and marks so far, and the seconds since the last.
    fn progress(&self) -> (u64, f64) {
        self.sink.with(|writer| Ok((writer.progress_count(), writer.quiet().as_secs_f64()))).unwrap_or_default()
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
            let id = writer.define_group(name, description, backend, generation, ranks.into_iter().collect());
            writer.resume_numbering(id, issued);
            Ok(id)
        });
        id.unwrap_or(0)
    }

    /// Before a group is made.
    fn creating(&self, py: Python, group: u32, op: &str) -> PyResult<()> {
        let (signature, site) = (Signature { op: Op::parse(op), ..Signature::default() }, self.here(py)?);
        self.sink.with(|writer| writer.call(group, &signature, &site, None));
        Ok(())
    }

    fn created(&self, group: u32) {
        self.sink.with(|writer| writer.created(group));
    }

    fn call(&self, py: Python, group: u32, call: Call, context: Context, backend_seq: Option<u32>) -> PyResult<()> {
        let Call(op, backend, device, inputs, outputs, reduce_op, root, tag, splits) = call;
        let tensors =
            |tensors: Tensors| tensors.into_iter().map(|(dtype, shape)| Tensor::new(&dtype, shape)).collect::<Vec<_>>();
        let (op, inputs, outputs) = (Op::parse(&op), tensors(inputs), tensors(outputs));
        let (send_splits, recv_splits) = splits
            .map(|(send, recv, size)| (split_elements(&send, &inputs, size), split_elements(&recv, &outputs, size)))
            .unwrap_or_default();
        let signature = Signature {
            op,
            backend,
            device,
            inputs,
            outputs,
            reduce_op,
            root,
            tag,
            send_splits,
            recv_splits,
            exact: true,
        };

        let Context(purpose, module, autograd_node, key) = &context;
        let mut stack = self.files.current_stack(py)?;
        if let Some((_, outer)) =
            lock(&self.backward).as_ref().filter(|(thread, _)| !autograd_node.is_empty() && *thread != current().id())
        {
            stack.extend_from_slice(outer);
        }
        let key = key.as_ref().map(|(code, line, variable, value)| {
            PyResult::Ok((self.files.id(code)?.unwrap_or(0), *line, &**variable, &**value))
        });
        let site = encode(&SiteRecord { purpose, module, autograd_node, key: key.transpose()?, ..site(&stack) });
        self.sink.with(|writer| writer.call(group, &signature, &site, backend_seq));
        Ok(())
    }

    fn reject(&self, group: u32, reason: &str) {
        self.sink.with(|writer| writer.reject(group, reason));
    }

    #[pyo3(signature = (kind, detail = 0))]
    fn mark(&self, py: Python, kind: &str, detail: u64) -> PyResult<()> {
        let (kind, with_stack) = match kind {
            "batch" => (MarkKind::Batch, true),
            "forward" => (MarkKind::Forward, true),
            "forward_end" => (MarkKind::ForwardEnd, false),
            "backward_end" => (MarkKind::BackwardEnd, false),
            "step" => (MarkKind::Step, true),
            "replay" => (MarkKind::Replay, false),
            "destroy" => (MarkKind::Destroy, false),
            _ => return Err(PyValueError::new_err("no such mark")),
        };
        let site = if with_stack { self.here(py)? } else { encode(&SiteRecord::default()) };
        self.sink.with(|writer| writer.mark(kind, &site, detail));
        Ok(())
    }

    fn backward(
        &self,
        py: Python,
        mut parameters: Vec<String>,
        mut nodes: Vec<(String, u32)>,
        replicated: bool,
        nested: bool,
    ) -> PyResult<()> {
        parameters.sort_unstable();
        nodes.sort_unstable();
        let stack = self.files.current_stack(py)?;
        let (site, graph) = (encode(&site(&stack)), encode(&Graph { parameters, nodes, replicated }));
        self.sink.with(|writer| writer.backward(&site, &graph));
        if !nested {
            *lock(&self.backward) = Some((current().id(), stack));
        }
        Ok(())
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
        self.sink.with(|writer| {
            let [site] = writer.define([(Definition::Site, &site)])?;
            writer.write(&Record::Pass { id, site, ordinal, dataset_length, sampler })
        });
        Ok(())
    }

    /// Returns false if there are too many to keep.
    fn samples(&self, pass: u32, indices: Vec<u64>) -> bool {
        self.sink.with(|writer| writer.write_if_small(&Record::Samples { pass, indices })).unwrap_or(false)
    }

    fn end_pass(&self, pass: u32) {
        self.sink.with(|writer| writer.write(&Record::PassEnd { pass }));
    }

    fn snapshot(&self, places: Places, waiting: bool) -> PyResult<()> {
        self.write_at(&places, |at, site| Record::Snapshot { at, site, waiting })
    }

    fn raised(&self, places: Places, name: &str, message: &str) -> PyResult<()> {
        self.write_at(&places, |at, site| Record::Raised { at, site, name, message })
    }

    /// Returns whether the dump shows a call that has not finished.
    fn flight(&self, bytes: &[u8]) -> bool {
        self.sink.with(|writer| writer.write_if_small(&Record::Flight { bytes }));
        shows_unfinished_calls(bytes)
    }

    /// The innermost frames of the calling thread that run the user's code.
    fn user_frames<'py>(&self, py: Python<'py>, most: usize) -> Vec<Bound<'py, PyAny>> {
        stack::frames(py).filter(|frame| self.files.is_users(&stack::code(frame)).unwrap_or(false)).take(most).collect()
    }

    /// On a network filesystem, other hosts see the records only after this.
    fn sync(&self, py: Python) {
        py.detach(|| self.sink.with(|writer| writer.handle()).map(|file| file.sync_data()));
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
