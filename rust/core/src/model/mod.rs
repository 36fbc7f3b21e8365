//! What every reader produces and everything after it consumes. Nothing here knows a file format.

mod call;
mod ending;
mod errors;
mod event_log;
mod facts;
mod frames;
mod ids;
mod job;
mod job_facts;
mod numbers;
mod pairing;
mod problem;
mod ranks;
mod signals;
mod signature;
mod site;
mod source;
mod steps;
mod summary;
mod timeout;
mod trace;
mod value;
mod watch;

pub use call::{Call, CallView, State, Stream, UNKNOWN, known};
pub use ending::{Ending, Snapshot};
pub use errors::{
    DeviceError, TorchError, device_error, is_communication_error, is_own_backend_error,
    is_timeout, line_naming_parameters, reason_line, torch_error,
};
pub use event_log::{
    Edge, Event, EventLog, EventTime, Exception, Graph, Handling, LoaderPass, Mark, MarkKind,
    OUTSIDE, TimeWaited,
};
pub use facts::{Gpu, Kill, Launch, Request, Setting, Setup, Stall};
pub use frames::{
    Role, is_blocking_transfer, is_in_backward, is_in_torch, is_loading_data, is_users_file,
    is_within, waits_for_ranks,
};
pub use ids::{
    CallId, EdgeId, ExceptionId, GraphId, GroupId, Interner, LocalGroupId, MarkId, SignatureId,
    SiteId, TraceId, ValueId, ValuesId, WaitId,
};
pub use job::{CallRef, InTrace, Job, Point, points, traces};
pub use job_facts::{Cancellation, JobFacts, NetworkError, NetworkErrorKind, RankNaming, Unranked};
pub use numbers::{
    Declaration, Fingerprint, Holders, Layout, Loss, NotFinite, Numbers, Round, Shuffle, Size,
    TensorRole, When,
};
pub use pairing::{Difference, difference, transfer_difference};
pub use problem::{FileProblem, Gap};
pub use ranks::{MAX_WORLD, Members, Rank, RankRange, plausible_rank, sorted};
pub use signals::{
    SIGABRT, SIGHUP, SIGINT, SIGKILL, SIGTERM, is_crash, signal_description, signal_name,
    signal_number,
};
pub use signature::{EXTERNAL_BACKEND, Op, Signature, Tensor, split_elements, total_elements};
pub use site::{Frame, Line, LoopKey, Purpose, Site, Text};
pub use source::{Shows, Source};
pub use steps::{Entry, Flag, RankNumbers, Row, Stage, SummarisedStep};
pub use summary::{SUMMARY_LENGTH, Summary};
pub use timeout::{Pause, Timeout};
pub use trace::{
    AutogradEvent, Counters, DEFAULT_GROUP, GroupView, Identity, Kernel, Limits, Timing, Trace,
    UNNAMED_GROUP,
};
pub use value::{Value, Values};
pub use watch::{Movement, Watch, Witness};
