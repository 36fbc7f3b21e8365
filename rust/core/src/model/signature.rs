//! What a call asks of the backend.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The backend of a call that `tracediff.collective` recorded.
pub const EXTERNAL_BACKEND: &str = "external";

/// The kind of a call. Variants of one collective that a backend pairs with each other share a
/// kind.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
)]
#[strum(serialize_all = "snake_case")]
#[expect(missing_docs, reason = "each is the torch function of that name")]
pub enum Op {
    #[default]
    #[strum(serialize = "collective")]
    Other,
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
    Barrier,
    MonitoredBarrier,
    Send,
    Recv,
    /// Calls that were launched as one, as by `batch_isend_irecv`. Only a log has it.
    #[strum(serialize = "a batch of coalesced calls")]
    Batch,
    #[strum(serialize = "init_process_group")]
    Init,
    NewGroup,
    /// The making of a group from a parent, in which every member of the parent takes part.
    #[strum(serialize = "new_group")]
    Split,
}

impl Op {
    /// Accepts every spelling that torch has: `c10d::_allgather_base_`, `all_gather`, `ALLGATHER`,
    /// `send 0->1`.
    pub fn parse(name: &str) -> Self {
        const WORDS: [(&str, Op); 15] = [
            ("initprocessgroup", Op::Init),
            ("newgroup", Op::NewGroup),
            ("splitgroup", Op::Split),
            ("monitoredbarrier", Op::MonitoredBarrier),
            ("barrier", Op::Barrier),
            ("allreduce", Op::AllReduce),
            ("reducescatter", Op::ReduceScatter),
            ("allgather", Op::AllGather),
            ("alltoall", Op::AllToAll),
            ("broadcast", Op::Broadcast),
            ("reduce", Op::Reduce),
            ("gather", Op::Gather),
            ("scatter", Op::Scatter),
            ("send", Op::Send),
            ("recv", Op::Recv),
        ];
        let plain = name.to_ascii_lowercase().replace('_', "");
        WORDS
            .iter()
            .find(|(word, _)| plain.contains(word))
            .map_or(Op::Other, |&(_, op)| op)
    }

    /// The name that reports use.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// It is between two ranks, and no collective.
    pub fn is_transfer(self) -> bool {
        matches!(self, Op::Send | Op::Recv)
    }

    /// Making a group is that group's call number 0.
    pub fn is_creation(self) -> bool {
        matches!(self, Op::Init | Op::NewGroup | Op::Split)
    }

    /// Whether one member finishing it proves that every member took part.
    pub fn needs_everyone(self) -> bool {
        matches!(
            self,
            Op::AllReduce | Op::AllGather | Op::ReduceScatter | Op::AllToAll | Op::Barrier
        )
    }
}

/// A tensor's type and shape, never its contents. An empty dtype is an unknown one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tensor {
    /// Python's name for it, such as `float32`.
    pub dtype: String,
    /// The size of each axis.
    pub shape: Vec<u64>,
}

/// Python's name, bytes an element, and how dumps and profiler traces spell it.
const DTYPES: [(&str, u64, &[&str]); 13] = [
    ("float32", 4, &["float"]),
    ("float64", 8, &["double"]),
    ("float16", 2, &["half"]),
    ("bfloat16", 2, &[]),
    ("int64", 8, &["long", "long int", "long long"]),
    ("int32", 4, &["int"]),
    ("int16", 2, &["short", "short int"]),
    ("int8", 1, &["char", "signed char"]),
    ("uint8", 1, &["byte", "unsigned char"]),
    ("bool", 1, &[]),
    ("complex64", 8, &["complexfloat", "complex<float>"]),
    ("complex128", 16, &["complexdouble", "complex<double>"]),
    ("float8_e4m3fn", 1, &[]),
];

impl Tensor {
    /// Accepts every spelling of a dtype that torch has.
    pub fn new(dtype: &str, shape: Vec<u64>) -> Self {
        let plain = dtype
            .trim_start_matches("torch.")
            .trim_start_matches("c10::")
            .to_ascii_lowercase();
        let known = DTYPES
            .iter()
            .find(|(_, _, spellings)| spellings.contains(&plain.as_str()));
        Self {
            dtype: known.map_or(plain, |(name, ..)| (*name).to_owned()),
            shape,
        }
    }

    /// The product of its sizes.
    pub fn elements(&self) -> u64 {
        self.shape
            .iter()
            .fold(1, |product, &size| product.saturating_mul(size))
    }

    /// `None` for an unknown dtype.
    pub fn bytes(&self) -> Option<u64> {
        let width = DTYPES
            .iter()
            .find(|(name, ..)| *name == self.dtype)
            .map(|&(_, width, _)| width);
        width
            .or(self.dtype.starts_with("float8").then_some(1))
            .map(|width| width.saturating_mul(self.elements()))
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}{:?}", self.dtype, self.shape)
    }
}

/// What a call asks of the backend. Empty and `None` fields are unknown, and agree with anything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Signature {
    /// Its kind.
    pub op: Op,
    /// Such as `nccl`.
    pub backend: String,
    /// The type of device that its tensors are on, such as `cuda`.
    pub device: String,
    /// The tensors that it reads.
    pub inputs: Vec<Tensor>,
    /// The tensors that it fills.
    pub outputs: Vec<Tensor>,
    /// Such as `SUM`.
    pub reduce_op: String,
    /// The group rank of the root, or of the peer of a transfer. A receive from any source has
    /// none.
    pub root: Option<u32>,
    /// The tag of a transfer.
    pub tag: i64,
    /// Elements that an all-to-all sends to each member.
    pub send_splits: Vec<u64>,
    /// Elements that an all-to-all expects from each member.
    pub recv_splits: Vec<u64>,
    /// The tensors are the caller's own arguments, and not a backend's flattened or partial view of
    /// them.
    pub exact: bool,
}

impl Signature {
    /// The tensors that say most about this call.
    pub fn payload(&self) -> &[Tensor] {
        let receives = self.inputs.is_empty() || (self.op == Op::Scatter && self.exact);
        if receives {
            &self.outputs
        } else {
            &self.inputs
        }
    }

    /// The backend runs the call on the CPU, and a rank that waits for it blocks there.
    pub fn blocks_host(&self) -> bool {
        self.backend == "gloo" || (self.backend == EXTERNAL_BACKEND && self.device == "cpu")
    }

    /// The call is queued on a device, so its rank goes on whether or not it finishes.
    pub fn is_queued(&self) -> bool {
        !self.blocks_host() && !self.op.is_creation()
    }

    /// The dtype of its payload.
    pub fn dtype(&self) -> &str {
        self.payload().first().map_or("", |tensor| &tensor.dtype)
    }

    /// The size of its payload, if known.
    pub fn bytes(&self) -> Option<u64> {
        if self.payload().is_empty() {
            return matches!(self.op, Op::Barrier | Op::MonitoredBarrier).then_some(0);
        }
        self.payload().iter().try_fold(0u64, |sum, tensor| {
            Some(sum.saturating_add(tensor.bytes()?))
        })
    }
}

pub fn total_elements(tensors: &[Tensor]) -> u64 {
    tensors
        .iter()
        .fold(0, |sum, tensor| sum.saturating_add(tensor.elements()))
}

/// Turns an all-to-all's splits, which count rows, into elements. No splits mean equal ones.
pub fn split_elements(rows: &[i64], tensors: &[Tensor], group_size: usize) -> Vec<u64> {
    let elements = total_elements(tensors);
    if tensors.is_empty() || (rows.is_empty() && group_size == 0) {
        return Vec::new();
    }
    if rows.is_empty() {
        return vec![elements / group_size as u64; group_size];
    }
    let all_rows = rows
        .iter()
        .fold(0u64, |sum, &count| sum.saturating_add(count as u64));
    rows.iter()
        .map(|&count| (count as u64).saturating_mul(elements / all_rows.max(1)))
        .collect()
}
