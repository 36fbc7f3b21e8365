//! What an exception's message says of whose failure it is.

/// A failure of the rank's own GPU, or of its own use of it. NCCL raises these as it does a peer's
/// absence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceError {
    SharedGpu,
    Hardware,
    /// A kernel failed an assertion, or touched memory that is not its own.
    Kernel,
    OutOfMemory,
    SharedMemory,
}

/// In lower case. A message that holds several is about the first.
const DEVICE_ERRORS: [(&str, DeviceError); 15] = [
    ("duplicate gpu detected", DeviceError::SharedGpu),
    (
        "multiple ranks are using the same gpu",
        DeviceError::SharedGpu,
    ),
    ("uncorrectable ecc error", DeviceError::Hardware),
    ("uncorrectable nvlink error", DeviceError::Hardware),
    ("device-side assert triggered", DeviceError::Kernel),
    ("illegal memory access", DeviceError::Kernel),
    ("illegal instruction was encountered", DeviceError::Kernel),
    ("misaligned address", DeviceError::Kernel),
    ("cuda out of memory", DeviceError::OutOfMemory),
    ("hip out of memory", DeviceError::OutOfMemory),
    ("error: out of memory", DeviceError::OutOfMemory),
    ("'out of memory'", DeviceError::OutOfMemory),
    ("failed to cuda calloc", DeviceError::OutOfMemory),
    (
        "error while creating shared memory segment",
        DeviceError::SharedMemory,
    ),
    ("failed to extend /dev/shm", DeviceError::SharedMemory),
];

/// The device error that a message reports, with the line that says so.
pub fn device_error(message: &str) -> Option<(DeviceError, &str)> {
    let lines: Vec<(&str, String)> = message
        .lines()
        .map(|line| (line, line.to_ascii_lowercase()))
        .collect();
    DEVICE_ERRORS.iter().find_map(|&(phrase, error)| {
        lines
            .iter()
            .find(|(_, lowered)| lowered.contains(phrase))
            .map(|(line, _)| (error, line.trim()))
    })
}

/// The line of a message that says why. NCCL's first line gives only a class of error, and its
/// reason comes later.
pub fn reason_line(message: &str) -> &str {
    let after_heading = message
        .split_once("Last error:")
        .or_else(|| message.split_once("Last Error:"))
        .and_then(|(_, rest)| rest.trim_start().lines().next());
    let nccl_reason = after_heading.filter(|line| !line.starts_with("Exception raised from"));
    device_error(message)
        .map(|(_, line)| line)
        .or(nccl_reason.filter(|line| !line.trim().is_empty()))
        .or(message.lines().next())
        .unwrap_or("")
}

/// Whether an exception reports that peers were absent or gone.
pub fn is_communication_error(name: &str, message: &str) -> bool {
    const NAMES: [&str; 6] = [
        "DistNetworkError",
        "DistStoreError",
        "DistBackendError",
        "RendezvousClosedError",
        "RendezvousConnectionError",
        "RendezvousTimeoutError",
    ];
    const PHRASES: [&str; 22] = [
        "Watchdog caught collective",
        "NCCL Last Error",
        "NCCL error",
        "NCCL Error",
        "is setting up NCCL communicator",
        "client socket has",
        "connect() timed out",
        "Timed out waiting",
        "Connection closed by peer",
        "Connection reset by peer",
        "Application timeout caused pair closure",
        "gloo/transport/",
        "Gloo connectFullMesh failed",
        "monitoredBarrier",
        "NCCL communicator was aborted",
        "NCCL operation timed out",
        "NCCL Async Error",
        "remote process exited",
        "Socket Timeout",
        "Timed out initializing process group",
        "Detected mismatch between collectives",
        // What a rank sees when the GPU of a peer on its NVLink fails.
        "Invalid access of peer GPU memory",
    ];
    // nccl2 has no type of its own for its errors, which all begin `NCCL AllReduce failed` or so.
    let is_from_nccl2 = message.starts_with("NCCL ") && message.contains(" failed");
    let has_phrase = || is_from_nccl2 || PHRASES.iter().any(|phrase| message.contains(phrase));
    let is_of_peers = NAMES.contains(&name)
        || (matches!(name, "RuntimeError" | "AcceleratorError" | "TimeoutError") && has_phrase());
    let is_own = matches!(
        torch_error(message),
        Some(TorchError::PortInUse | TorchError::SizesDiffer)
    );
    is_of_peers && !is_own && device_error(message).is_none() && !is_own_backend_error(message)
}

/// NCCL or CUDA refused something for a reason that names no other process. The rank that reports
/// it need not be the only one that has it.
pub fn is_own_backend_error(message: &str) -> bool {
    const OWN: [&str; 6] = [
        "invalid usage",
        "invalid argument",
        "unhandled cuda error",
        "cuda error:",
        "cuda failure",
        "hip error:",
    ];
    const OF_PEERS: [&str; 9] = [
        "peer",
        "remote",
        "connect",
        "socket",
        "net/ib",
        "timed out",
        "timeout",
        "aborted",
        "truncated",
    ];
    let (whole, reason) = (
        message.to_ascii_lowercase(),
        reason_line(message).to_ascii_lowercase(),
    );
    // Without a reason, these two are also what a lost peer looks like.
    let is_explained = !whole.starts_with(&reason)
        && (whole.contains("system error") || whole.contains("internal error"));
    (is_explained || OWN.iter().any(|phrase| whole.contains(phrase)))
        && !OF_PEERS.iter().any(|phrase| reason.contains(phrase))
}

/// An error of torch's whose cause is well known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TorchError {
    /// DDP compares each rank's model with rank 0's, so if that is the odd one, it is the others
    /// that raise.
    ModelUnlikeRankZeros,
    ModelsDiffer,
    UnusedParameters,
    MarkedReadyTwice,
    NoBackend,
    /// gloo got more bytes than it expected. It aborts the rank with the smaller tensor.
    SizesDiffer,
    PortInUse,
}

pub fn torch_error(message: &str) -> Option<TorchError> {
    const PHRASES: [(&str, TorchError); 8] = [
        (
            "mark a variable ready only once",
            TorchError::MarkedReadyTwice,
        ),
        ("op.preamble.length <= op.nbytes", TorchError::SizesDiffer),
        ("EADDRINUSE", TorchError::PortInUse),
        ("ddress already in use", TorchError::PortInUse),
        ("No backend type associated", TorchError::NoBackend),
        (
            "of the same param in process 0",
            TorchError::ModelUnlikeRankZeros,
        ),
        ("DDP expects same model", TorchError::ModelsDiffer),
        (
            "Expected to have finished reduction",
            TorchError::UnusedParameters,
        ),
    ];
    PHRASES
        .iter()
        .find(|(phrase, _)| message.contains(phrase))
        .map(|&(_, error)| error)
}

/// DDP names the parameters at fault on a late line of its message.
pub fn line_naming_parameters(message: &str) -> Option<&str> {
    let mut later = message.lines().skip(1).map(str::trim);
    later.find(|line| line.starts_with("Parameter ") || line.starts_with("Parameters "))
}

/// Whether a communication error says that the backend gave up waiting, rather than that it lost a
/// connection.
pub fn is_timeout(message: &str) -> bool {
    // A call's description always has its limit.
    let message = message.to_ascii_lowercase().replace("timeout(ms)", "");
    ["timed out", "timeout", "failed to pass"]
        .iter()
        .any(|phrase| message.contains(phrase))
}
