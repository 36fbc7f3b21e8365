//! Reading and analysing, off the GIL and open to Ctrl-C.

use std::mem::take;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tracediff_core::read::{self, Depth, Progress, StreamPool};
use tracediff_core::{Attempt, Error, Options, transport, views};

use crate::TracediffError;
use crate::arrow::Table;

fn raise(error: Error) -> PyErr {
    TracediffError::new_err(error.to_string())
}

pub fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("reports hold only plain data")
}

/// Runs `work` on `threads` threads of its own, so that this one can see signals and report
/// progress.
pub fn supervised<T: Send + 'static>(
    py: Python,
    threads: Option<usize>,
    report: Option<&Bound<PyAny>>,
    work: impl FnOnce(&Progress) -> Result<T, Error> + Send + 'static,
) -> PyResult<T> {
    let progress = Arc::new(Progress::default());
    let (sender, receiver) = channel();
    let (shared, receiver) = (progress.clone(), Mutex::new(receiver));
    std::thread::Builder::new().spawn(move || {
        sender
            .send(tracediff_core::with_threads(threads, || work(&shared)))
            .ok()
    })?;
    loop {
        match py.detach(|| {
            receiver
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .recv_timeout(Duration::from_millis(50))
        }) {
            Ok(result) => return result.map_err(raise),
            Err(RecvTimeoutError::Disconnected) => {
                return Err(TracediffError::new_err(
                    "internal error; please report it, with the input",
                ));
            }
            Err(RecvTimeoutError::Timeout) => {}
        }
        let counts = (
            progress.files_read.load(Ordering::Relaxed),
            progress.files.load(Ordering::Relaxed),
        );
        let answer = py
            .check_signals()
            .and_then(|()| report.map(|report| report.call1(counts)).transpose());
        answer.inspect_err(|_| progress.cancel())?;
    }
}

#[pyfunction]
pub fn discover(py: Python, paths: Vec<PathBuf>) -> PyResult<Vec<std::ffi::OsString>> {
    let files = supervised(py, Some(1), None, move |_| read::discover(&paths))?;
    Ok(files.into_iter().map(PathBuf::into_os_string).collect())
}

#[pyfunction]
pub fn ranges(ranks: Vec<u32>) -> String {
    tracediff_core::ranges(&ranks)
}

#[pyfunction]
pub fn is_users_file(path: &str) -> bool {
    tracediff_core::is_users_file(path)
}

/// The page of every kind of finding, as JSON.
#[pyfunction]
pub fn manual() -> String {
    json(&tracediff_core::PAGES)
}

/// What some files held. Analysing it uses it up.
#[pyclass(module = "tracediff._core")]
#[derive(Default)]
pub struct ReadResult {
    inner: read::ReadResult,
    pool: StreamPool,
}

#[pymethods]
impl ReadResult {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    #[pyo3(signature = (folder, files, *, tables, threads, progress))]
    fn read(
        &mut self,
        py: Python,
        folder: PathBuf,
        files: Vec<PathBuf>,
        tables: bool,
        threads: Option<usize>,
        progress: Option<Bound<PyAny>>,
    ) -> PyResult<()> {
        let depth = if tables {
            Depth::Tables
        } else {
            Depth::Verdict
        };
        self.inner.extend(supervised(
            py,
            threads,
            progress.as_ref(),
            move |progress| read::read_files(&folder, &files, depth, progress),
        )?);
        Ok(())
    }

    fn pack<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &py.detach(|| transport::pack(&self.inner)))
    }

    fn unpack(&mut self, py: Python, packed: &[u8]) -> PyResult<()> {
        let found = py
            .detach(|| transport::unpack(packed, &self.pool))
            .map_err(raise)?;
        self.inner.extend(found);
        Ok(())
    }

    /// Every run, oldest first; or else only the named one, or the newest.
    #[pyo3(signature = (looked_in, *, every_run, run, attempt, expect_ranks, rank_pattern, threads))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords in Python")]
    fn analyze(
        &mut self,
        py: Python,
        looked_in: String,
        every_run: bool,
        run: Option<String>,
        attempt: Option<&str>,
        expect_ranks: Option<u32>,
        rank_pattern: Option<String>,
        threads: Option<usize>,
    ) -> PyResult<Vec<Analysis>> {
        let (found, options) = (
            take(&mut self.inner),
            Options {
                expect_ranks,
                rank_pattern,
                attempt: attempt
                    .map_or(Ok(Attempt::default()), str::parse)
                    .map_err(raise)?,
            },
        );
        let analyses = supervised(py, threads, None, move |_| {
            let runs = tracediff_core::find_runs(found, &options, &looked_in)?;
            if every_run {
                runs.into_iter()
                    .map(|run| tracediff_core::Analysis::of(run, &options))
                    .collect()
            } else {
                Ok(vec![tracediff_core::pick(runs, run.as_deref(), &options)?])
            }
        })?;
        Ok(analyses
            .into_iter()
            .map(|analysis| Analysis(Arc::new(analysis)))
            .collect())
    }
}

/// One run's verdict. Reports and views cross as JSON, and tables as Arrow.
#[pyclass(frozen, module = "tracediff._core")]
pub struct Analysis(Arc<tracediff_core::Analysis>);

impl Analysis {
    fn view<T: Send + 'static>(
        &self,
        py: Python,
        build: impl FnOnce(&tracediff_core::Analysis) -> Result<T, Error> + Send + 'static,
    ) -> PyResult<T> {
        let analysis = self.0.clone();
        supervised(py, Some(1), None, move |_| build(&analysis))
    }
}

#[pymethods]
impl Analysis {
    fn report(&self) -> String {
        json(&self.0.report)
    }

    fn report_against(&self, py: Python, baseline: &Analysis) -> PyResult<String> {
        let baseline = baseline.0.clone();
        self.view(py, move |analysis| {
            Ok(json(&analysis.report_against(&baseline)?))
        })
    }

    fn draws_on(&self, path: &str) -> bool {
        self.0.draws_on(path)
    }

    fn problems_of(&self, path: &str) -> Vec<String> {
        self.0.problems_of(path)
    }

    fn scope(&self) -> String {
        json(&self.0.scope())
    }

    fn source_lines(&self, file: &str) -> Vec<&str> {
        self.0.source_lines(file)
    }

    fn table(&self, py: Python, name: String) -> PyResult<Table> {
        let table = self.view(py, move |analysis| {
            Ok(views::table(analysis, &name).map(Table::new))
        })?;
        table.ok_or_else(|| TracediffError::new_err("no such table"))
    }

    fn picture(&self, py: Python) -> PyResult<String> {
        self.view(py, |analysis| Ok(json(&views::picture(analysis))))
    }

    fn waiting(&self, py: Python) -> PyResult<String> {
        self.view(py, |analysis| Ok(json(&views::waiting(analysis))))
    }

    fn perfetto(&self, py: Python) -> PyResult<String> {
        self.view(py, |analysis| Ok(views::perfetto(analysis)))
    }

    fn mesh(&self, py: Python) -> PyResult<String> {
        self.view(py, |analysis| Ok(json(&views::mesh(analysis))))
    }

    fn timeline(&self, py: Python, first: Vec<u32>) -> PyResult<String> {
        self.view(py, move |analysis| {
            Ok(json(&views::timeline(analysis, &first)))
        })
    }

    fn syncs(&self, py: Python) -> PyResult<String> {
        self.view(py, |analysis| Ok(json(&views::syncs(analysis))))
    }

    fn step_times(&self, py: Python) -> PyResult<String> {
        self.view(py, |analysis| Ok(json(&views::step_times(analysis))))
    }

    fn passes(&self, py: Python) -> PyResult<String> {
        self.view(py, |analysis| Ok(json(&views::passes(analysis))))
    }

    fn changes_since(&self, py: Python, baseline: &Analysis) -> PyResult<String> {
        let baseline = baseline.0.clone();
        self.view(py, move |analysis| {
            Ok(json(&views::changes(&baseline, analysis)?))
        })
    }
}

#[pyclass(module = "tracediff._core")]
pub struct Watcher(tracediff_core::watch::Watcher);

#[pymethods]
impl Watcher {
    #[new]
    fn new(folders: Vec<PathBuf>) -> Self {
        let mut watcher = tracediff_core::watch::Watcher::default();
        for folder in folders {
            watcher.add(folder);
        }
        Self(watcher)
    }

    fn add(&mut self, folder: PathBuf) {
        self.0.add(folder);
    }

    fn has_news(&mut self, py: Python, folder: PathBuf) -> bool {
        py.detach(move || self.0.has_news(&folder))
    }

    fn processes(&self) -> Vec<(String, u32)> {
        self.0.processes()
    }

    fn silent_processes(&mut self, py: Python) -> Vec<(u32, Option<i32>)> {
        py.detach(|| self.0.silent_processes())
    }

    fn poll(&mut self, py: Python) -> u64 {
        py.detach(|| self.0.poll())
    }

    /// On one thread: the cores belong to the job.
    fn status(&self, py: Python) -> PyResult<String> {
        py.detach(|| tracediff_core::with_threads(Some(1), || Ok(json(&self.0.status()))))
            .map_err(raise)
    }
}

/// The address and the pid of each process in an answer of NCCL's RAS service, and whether it is
/// behind its peers.
#[pyfunction]
pub fn ras_processes(answer: &str) -> tracediff_core::read::ras::Processes {
    tracediff_core::read::ras::processes(answer)
}
