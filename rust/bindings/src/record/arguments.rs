//! Reads a collective's arguments.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use tracediff_core::{Op, Signature, Tensor, split_elements};

use super::repeats::END_OF_ARGUMENT;

/// Native functions, of which each is given the result of the one before.
pub type Steps = Vec<Py<PyAny>>;

pub fn apply<'py>(steps: &Steps, start: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    steps.iter().try_fold(start.clone(), |value, step| {
        step.bind(start.py()).call1((value,))
    })
}

/// The attributes of `tracediff._record.torch_versions.Readers`.
#[derive(FromPyObject)]
pub struct Readers {
    pub without_torch_function: Py<PyAny>,
    shape_of: Py<PyAny>,
    dtype_of: Py<PyAny>,
    pub device_of: Py<PyAny>,
    dtype_names: Py<PyDict>,
    reduce_op_number: Steps,
    reduce_op_names: Py<PyDict>,
    pub unbox_group: Py<PyAny>,
    pub current_autograd_node: Py<PyAny>,
    pub keys_number: Steps,
    pub keys_after_ours: Py<PyAny>,
    pub meta_key: Py<PyAny>,
    /// The keys at which a backend has a kernel that the native one may call.
    pub device_keys: Py<PyDict>,
}

/// Where one op's schema keeps each argument.
#[derive(Clone, Copy)]
pub struct Layout {
    pub op: Op,
    pub group: usize,
    inputs: Option<usize>,
    outputs: Option<usize>,
    reduce_op: Option<usize>,
    root: Option<usize>,
    tag: Option<usize>,
    asynchronous: Option<usize>,
    splits: Option<(usize, usize)>,
    /// It is an all-to-all of lists, whose parts are its splits.
    has_parts: bool,
}

/// A call's input and output tensors.
pub type Tensors<'py> = [Vec<Bound<'py, PyAny>>; 2];

impl Layout {
    /// `None` for an op that has no group.
    pub fn new(name: &str, parameters: &[String]) -> Option<Self> {
        let find = |names: &[&str]| {
            parameters
                .iter()
                .position(|parameter| names.contains(&parameter.as_str()))
        };
        Some(Self {
            op: Op::parse(name),
            group: find(&["process_group"])?,
            inputs: find(&[
                "input",
                "inputs",
                "input_tensor",
                "input_tensors",
                "input_list",
                "tensors",
                "tensor",
            ]),
            outputs: find(&[
                "output",
                "outputs",
                "output_tensor",
                "output_tensors",
                "output_lists",
            ]),
            reduce_op: find(&["reduce_op"]),
            root: find(&["root_rank", "dst", "src"]),
            tag: find(&["tag"]),
            asynchronous: find(&["async_op"]),
            splits: find(&["input_split_sizes"]).zip(find(&["output_split_sizes"])),
            has_parts: name == "alltoall_",
        })
    }

    pub fn is_barrier(&self) -> bool {
        matches!(self.op, Op::Barrier | Op::MonitoredBarrier)
    }

    pub fn tensors<'py>(&self, arguments: &Bound<'py, PyTuple>) -> PyResult<Tensors<'py>> {
        let mut found = [Vec::new(), Vec::new()];
        for (index, tensors) in [self.inputs, self.outputs].into_iter().zip(&mut found) {
            if let Some(index) = index {
                flatten(arguments.get_item(index)?, tensors);
            }
        }
        Ok(found)
    }

    /// `base` has the backend and the device.
    pub fn signature(
        &self,
        readers: &Readers,
        arguments: &Bound<PyTuple>,
        [inputs, outputs]: &Tensors,
        base: Signature,
        group_size: usize,
    ) -> PyResult<Signature> {
        let number = |index: Option<usize>| {
            index
                .map(|index| arguments.get_item(index)?.extract::<i64>())
                .transpose()
        };
        let describe = |tensors: &[Bound<PyAny>]| {
            tensors
                .iter()
                .map(|tensor| readers.tensor(tensor))
                .collect::<PyResult<Vec<_>>>()
        };
        // A barrier's tensor is a dummy.
        let inputs = if self.is_barrier() {
            Vec::new()
        } else {
            describe(inputs)?
        };
        let outputs = describe(outputs)?;
        let list = |index| arguments.get_item(index)?.extract::<Vec<i64>>();
        let rows = self
            .splits
            .map(|(sent, expected)| Ok::<_, PyErr>((list(sent)?, list(expected)?)));
        let (send_splits, recv_splits) =
            self.splits(rows.transpose()?, &inputs, &outputs, group_size);
        let reduce_op = self
            .reduce_op
            .map(|index| readers.reduce_op(&arguments.get_item(index)?));
        Ok(Signature {
            op: self.op,
            reduce_op: reduce_op.transpose()?.unwrap_or_default(),
            root: number(self.root)?.and_then(|root| u32::try_from(root).ok()),
            // Only gloo matches by tag.
            tag: number(self.tag)?
                .filter(|_| base.backend == "gloo")
                .unwrap_or(0),
            inputs,
            outputs,
            send_splits,
            recv_splits,
            exact: true,
            ..base
        })
    }

    /// The elements that an all-to-all sends to each member, and expects from each.
    fn splits(
        &self,
        rows: Option<(Vec<i64>, Vec<i64>)>,
        inputs: &[Tensor],
        outputs: &[Tensor],
        group_size: usize,
    ) -> (Vec<u64>, Vec<u64>) {
        let sizes = |parts: &[Tensor]| {
            parts
                .iter()
                .map(|part| part.elements().cast_signed())
                .collect()
        };
        let rows = rows.or_else(|| self.has_parts.then(|| (sizes(inputs), sizes(outputs))));
        let elements = |(sent, expected): (Vec<i64>, Vec<i64>)| {
            (
                split_elements(&sent, inputs, group_size),
                split_elements(&expected, outputs, group_size),
            )
        };
        rows.map(elements).unwrap_or_default()
    }

    /// Gives a signature the sizes that the native kernel has read from a like call.
    pub fn resize(
        &self,
        signature: &mut Signature,
        mut sizes: &[i64],
        group_size: usize,
    ) -> Option<()> {
        let (mut argument, mut tensor, mut rows) = (0, 0, (Vec::new(), Vec::new()));
        while let Some((&length, rest)) = sizes.split_first() {
            if length == END_OF_ARGUMENT {
                (argument, tensor, sizes) = (argument + 1, 0, rest);
                continue;
            }
            let own;
            (own, sizes) = rest.split_at_checked(length as usize)?;
            let shape = || own.iter().map(|size| size.cast_unsigned()).collect();
            match self.splits {
                _ if self.inputs == Some(argument) && !self.is_barrier() => {
                    signature.inputs.get_mut(tensor)?.shape = shape();
                }
                _ if self.outputs == Some(argument) => {
                    signature.outputs.get_mut(tensor)?.shape = shape();
                }
                Some((sent, _)) if sent == argument => rows.0 = own.to_vec(),
                Some((_, expected)) if expected == argument => rows.1 = own.to_vec(),
                _ => {}
            }
            tensor += 1;
        }
        (signature.send_splits, signature.recv_splits) = self.splits(
            self.splits.map(|_| rows),
            &signature.inputs,
            &signature.outputs,
            group_size,
        );
        Some(())
    }

    /// `None` where torch does not say. It leaves out the arguments at the end that have their default.
    pub fn is_asynchronous(&self, arguments: &Bound<PyTuple>) -> Option<bool> {
        let given = arguments.get_item(self.asynchronous?).ok();
        given.map_or(Some(true), |flag| flag.extract().ok())
    }
}

/// An argument is a tensor, a list of them, or a list of such lists.
fn flatten<'py>(argument: Bound<'py, PyAny>, tensors: &mut Vec<Bound<'py, PyAny>>) {
    match argument.cast_exact::<PyList>() {
        Ok(list) => list.iter().for_each(|item| flatten(item, tensors)),
        Err(_) => tensors.push(argument),
    }
}

impl Readers {
    fn tensor(&self, tensor: &Bound<PyAny>) -> PyResult<Tensor> {
        let py = tensor.py();
        let dtype = self
            .dtype_names
            .bind(py)
            .get_item(self.dtype_of.bind(py).call1((tensor,))?)?;
        let shape = self
            .shape_of
            .bind(py)
            .call1((tensor,))?
            .cast_into::<PyTuple>()?;
        let shape = shape
            .iter()
            .map(|size| size.extract())
            .collect::<PyResult<_>>()?;
        Ok(Tensor::new(
            dtype
                .as_ref()
                .map_or(Ok("unknown"), PyAnyMethods::extract)?,
            shape,
        ))
    }

    /// Empty where this version of torch does not tell.
    fn reduce_op(&self, boxed: &Bound<PyAny>) -> PyResult<String> {
        if self.reduce_op_number.is_empty() {
            return Ok(String::new());
        }
        let name = self
            .reduce_op_names
            .bind(boxed.py())
            .get_item(apply(&self.reduce_op_number, boxed)?)?;
        name.map_or(Ok(String::new()), |name| name.extract())
    }
}
