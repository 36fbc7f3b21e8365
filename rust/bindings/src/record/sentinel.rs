//! A thread that never needs the GIL: it shows that a quiet process is alive, and sees that a
//! signal still kills it.

use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use pyo3::Python;
use tracediff_core::journal::Writer;

use super::signals;
use super::sink::Sink;

const TICK: Duration = Duration::from_millis(100);
/// How long Python's watchdog may take over the stack and the profile before a fatal signal has its
/// way.
const GRACE: Duration = Duration::from_secs(3);

pub fn start(sink: Arc<Sink>) -> std::io::Result<()> {
    std::thread::Builder::new()
        .name("tracediff".into())
        .spawn(move || watch(&sink))
        .map(drop)
}

/// Never returns once a fatal signal has come: the thread would be dead by now, but for the
/// evidence.
pub fn hold_if_dying(py: Python) {
    if let Some(signal) = signals::fatal() {
        py.detach(|| die_after_grace(signal));
    }
}

fn die_after_grace(signal: i32) {
    sleep(GRACE);
    signals::die(signal);
}

fn watch(sink: &Sink) {
    let (mut progress, mut next_beat) = (0, Duration::ZERO);
    for tick in 0u64.. {
        sleep(TICK);
        if let Some(signal) = signals::fatal() {
            sink.with(Writer::flush);
            return die_after_grace(signal);
        }
        let open = sink.with(|writer| {
            if progress != writer.progress_count() {
                (progress, next_beat) = (writer.progress_count(), Duration::from_secs(1));
            }
            let quiet = writer.quiet();
            if quiet >= next_beat {
                next_beat =
                    quiet + (quiet / 8).clamp(Duration::from_millis(500), Duration::from_secs(5));
                writer.alive()?;
            }
            writer.flush()
        });
        if tick % 100 == 10 {
            sink.check_file();
        }
        if open.is_none() {
            // Recording failed, so deliver the delayed signal.
            if sink.has_failed() {
                signals::unhook();
                signals::fatal().into_iter().for_each(signals::die);
            }
            return;
        }
    }
}
