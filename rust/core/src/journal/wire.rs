//! The journal's own types, and their conversions from and to the model's.
//!
//! These types are the file format. Records are encoded with postcard, so the order of variants and
//! fields is part of it, and facts are JSON, so their names are. A change here needs a new version;
//! a change to the model does not.

pub mod facts;
pub mod numbers;
pub mod version2;

use serde::{Deserialize, Serialize};

use crate::model;

/// Times (`at`) are microseconds since the process's `started_ns`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Record<'a> {
    Edge(u32),
    Call {
        at: u64,
        group: u32,
        signature: u32,
        site: u32,
        seq: u32,
        backend_seq: u32,
    },
    Mark {
        at: u64,
        kind: MarkKind,
        site: u32,
        detail: u64,
    },
    Alive {
        at: u64,
    },
    /// Gives a slot its meaning, until the slot is defined again.
    Define {
        slot: u32,
        kind: Definition,
        bytes: &'a [u8],
    },
    DefineFile {
        id: u32,
        path: &'a str,
        user: bool,
        source: &'a str,
    },
    DefineEdge {
        id: u32,
        file: u32,
        from: u32,
        to: u32,
    },
    DefineGroup {
        id: u32,
        name: &'a str,
        description: &'a str,
        backend: &'a str,
        generation: u32,
        members: Vec<RankRange>,
    },
    Muted {
        file: u32,
        line: u32,
    },
    Exception {
        file: u32,
        line: u32,
        name: &'a str,
        communication: bool,
    },
    Created {
        at: u64,
        group: u32,
    },
    /// The group's latest call never reached the backend.
    Rejected {
        group: u32,
        reason: &'a str,
    },
    Pass {
        id: u32,
        site: u32,
        ordinal: u32,
        dataset_length: Option<u64>,
        sampler: &'a str,
    },
    Samples {
        pass: u32,
        indices: Vec<u64>,
    },
    PassEnd {
        pass: u32,
    },
    Snapshot {
        at: u64,
        site: u32,
        waiting: bool,
    },
    Raised {
        at: u64,
        site: u32,
        name: &'a str,
        message: &'a str,
    },
    Signal {
        at: u64,
        signal: i32,
    },
    /// A Flight Recorder dump, as torch returned it.
    Flight {
        bytes: &'a [u8],
    },
    /// A [`facts::Fact`] as JSON, so that keys can be added without a new format.
    Fact {
        at: u64,
        json: &'a str,
    },
    /// Opens a lap with the counts that the dropped records held.
    Progress {
        at: u64,
        optimizer_steps: u32,
        collectives: Vec<(u32, u32)>,
    },
    /// The writer failed or moved to the other half: the records stop here, but the process did
    /// not.
    Continues,
    /// The process is at work, though it has made no call or mark. Since version 2.
    Working {
        at: u64,
    },
    /// Names what the statement at a line tests. Since version 2, as are the rest.
    DefineTest {
        id: u32,
        file: u32,
        line: u32,
        names: Vec<&'a str>,
    },
    /// It is written only when the values have changed, and once in each lap.
    Values {
        test: u32,
        values: Vec<Value>,
    },
    /// The next call or snapshot is made while this exception is being handled.
    Handling {
        name: &'a str,
        message: &'a str,
    },
    /// Opens a lap with the first edges, values and exceptions of the process.
    StartUp {
        records: &'a [u8],
    },
    /// Replaces the graph of the backward pass that is running.
    CorrectedGraph {
        graph: u32,
    },
    /// A thread has waited for a call, until `at`. Since version 3, as are the rest.
    Waited {
        at: u64,
        microseconds: u64,
        /// The group and the `seq`, if it is known which call that was.
        call: Option<(u32, u32)>,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Value {
    Unknown,
    None,
    Bool(bool),
    Int(i64),
    Float(u64),
    Length(u64),
    Text(u16),
    Object,
    KeyedText { key: u16, hash: u16 },
}

/// Converts between two enums of [`Value`]'s shape.
macro_rules! convert_value {
    ($from:ty => $to:ty) => {
        impl From<$from> for $to {
            fn from(value: $from) -> Self {
                type From = $from;
                match value {
                    From::Unknown => Self::Unknown,
                    From::None => Self::None,
                    From::Bool(value) => Self::Bool(value),
                    From::Int(value) => Self::Int(value),
                    From::Float(bits) => Self::Float(bits),
                    From::Length(length) => Self::Length(length),
                    From::Text(hash) => Self::Text(hash),
                    From::KeyedText { key, hash } => Self::KeyedText { key, hash },
                    From::Object => Self::Object,
                }
            }
        }
    };
}

convert_value!(Value => model::Value);
convert_value!(model::Value => Value);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Definition {
    Signature,
    /// Up to version 2.
    TextSite,
    Graph,
    Site,
}

/// An event of training that is no call. A mark also has a number, its detail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum MarkKind {
    /// A data loader handed out a batch.
    Batch,
    /// A forward pass through DDP or FSDP began.
    Forward,
    /// The detail is the number of autograd nodes that the pass made.
    ForwardEnd,
    /// The detail is the slot of the pass's graph.
    Backward,
    /// A backward pass ended.
    BackwardEnd,
    /// The detail is the number of DDP-replicated elements that the optimizer holds.
    Step,
    /// A CUDA graph ran. The detail is 1 if what it holds follows, and 0 if that is unknown.
    Replay,
    /// The default group is being destroyed.
    Destroy,
}

/// Where a call or a mark came from, with files as ids.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Site<'a> {
    /// File, line and function, innermost first.
    #[serde(borrow)]
    pub stack: Vec<(u32, u32, &'a str)>,
    /// The part of a model that a wrapper made the call for.
    pub purpose: Option<Purpose>,
    /// The module whose parameters it is for.
    pub module: &'a str,
    /// The autograd node that was running.
    pub autograd_node: &'a str,
    /// The file, line, variable and value of the loop around it.
    pub key: Option<(u32, u32, &'a str, &'a str)>,
    /// The caller did not wait for the call. `None` if torch does not say.
    pub asynchronous: Option<bool>,
}

/// What a call is for. Several DDP models on one group are numbered from 1.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "`model::Purpose` explains them")]
pub enum Purpose {
    DdpBucket { index: u32, model: u32 },
    DdpUsedParameters { model: u32 },
    FsdpUnit { name: String },
    Named { name: String },
}

impl From<Purpose> for model::Purpose {
    fn from(purpose: Purpose) -> Self {
        match purpose {
            Purpose::DdpBucket { index, model } => Self::DdpBucket { index, model },
            Purpose::DdpUsedParameters { model } => Self::DdpUsedParameters { model },
            Purpose::FsdpUnit { name } => Self::FsdpUnit { name },
            Purpose::Named { name } => Self::Named { name },
        }
    }
}

/// Declares a type of the format with the fields of a model type, and converts between the two.
macro_rules! mirror {
    ($(#[$meta:meta])* enum $name:ident { $($variant:ident),* $(,)? }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Serialize, Deserialize)]
        pub enum $name { $($variant),* }

        impl From<model::$name> for $name {
            fn from(value: model::$name) -> Self {
                match value { $(model::$name::$variant => Self::$variant),* }
            }
        }

        impl From<$name> for model::$name {
            fn from(value: $name) -> Self {
                match value { $($name::$variant => Self::$variant),* }
            }
        }
    };
    (
        $(#[$meta:meta])* struct $name:ident { $($field:ident: $kind:ty),* $(,)? }
        $(without $($later:ident),*)?
    ) => {
        #[derive(Debug, Default, Serialize, Deserialize)]
        $(#[$meta])*
        pub struct $name { $(pub $field: $kind),* }

        impl From<$name> for model::$name {
            fn from(value: $name) -> Self {
                Self { $($field: value.$field,)* $($($later: Default::default(),)*)? }
            }
        }
    };
}

use mirror;

mirror!(
    enum Op {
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
        Init,
        NewGroup,
        Split,
        Batch,
    }
);
mirror!(
    struct RankRange {
        start: u32,
        step: u32,
        len: u32,
    }
);
mirror!(
    struct Graph {
        parameters: Vec<String>,
        nodes: Vec<(String, u32)>,
        replicated: bool,
    }
);

impl From<model::RankRange> for RankRange {
    fn from(range: model::RankRange) -> Self {
        Self {
            start: range.start,
            step: range.step,
            len: range.len,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Signature<'a> {
    op: Op,
    backend: &'a str,
    device: &'a str,
    /// Each tensor's dtype and shape.
    inputs: Vec<(&'a str, Vec<u64>)>,
    outputs: Vec<(&'a str, Vec<u64>)>,
    reduce_op: &'a str,
    root: Option<u32>,
    tag: i64,
    send_splits: Vec<u64>,
    recv_splits: Vec<u64>,
    exact: bool,
}

impl<'a> From<&'a model::Signature> for Signature<'a> {
    fn from(signature: &'a model::Signature) -> Self {
        let tensors = |tensors: &'a [model::Tensor]| {
            tensors
                .iter()
                .map(|tensor| (&*tensor.dtype, tensor.shape.clone()))
                .collect()
        };
        Self {
            op: signature.op.into(),
            backend: &signature.backend,
            device: &signature.device,
            inputs: tensors(&signature.inputs),
            outputs: tensors(&signature.outputs),
            reduce_op: &signature.reduce_op,
            root: signature.root,
            tag: signature.tag,
            send_splits: signature.send_splits.clone(),
            recv_splits: signature.recv_splits.clone(),
            exact: signature.exact,
        }
    }
}

impl From<Signature<'_>> for model::Signature {
    fn from(signature: Signature) -> Self {
        let tensors = |tensors: Vec<(&str, Vec<u64>)>| {
            tensors
                .into_iter()
                .map(|(dtype, shape)| model::Tensor {
                    dtype: dtype.into(),
                    shape,
                })
                .collect()
        };
        Self {
            op: signature.op.into(),
            backend: signature.backend.into(),
            device: signature.device.into(),
            inputs: tensors(signature.inputs),
            outputs: tensors(signature.outputs),
            reduce_op: signature.reduce_op.into(),
            root: signature.root,
            tag: signature.tag,
            send_splits: signature.send_splits,
            recv_splits: signature.recv_splits,
            exact: signature.exact,
        }
    }
}
